"""The files of every backend, one class each, and the one check of whether an array in any of them is damaged."""
