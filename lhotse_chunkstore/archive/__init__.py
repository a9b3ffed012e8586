"""The archive file: its format, and reading, writing and scanning it. No Lhotse, no torch."""
