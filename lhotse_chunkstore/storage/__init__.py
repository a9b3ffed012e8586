"""Bytes at offsets, in local files and object stores, with the pool of handles and the locks. No Lhotse, no torch."""
