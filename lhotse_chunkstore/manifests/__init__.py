"""Lhotse manifests as plain data, so that fields that Lhotse does not know survive a rewrite."""
