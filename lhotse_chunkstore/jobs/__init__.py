"""Runs a job that makes arrays for manifests: once each, on any workers, resumably, in flat memory.

``job.py`` has what a job supplies, and ``runner.py`` is where to start reading.
"""
