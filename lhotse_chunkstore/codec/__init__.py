"""Arrays to chunk bytes and back. No I/O."""
