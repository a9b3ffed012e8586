"""The job that copies the arrays of a manifest into one of Lhotse's own backends."""
