"""The job that copies the arrays of a manifest, from any backend, into archives."""
