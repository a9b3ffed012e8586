"""Copies the arrays of a manifest, from any backend, into archives."""
