"""The files of Lhotse's other backends, read without Lhotse's caches and without decoding lilcom. One class each."""
