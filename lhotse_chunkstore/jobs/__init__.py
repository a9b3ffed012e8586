"""Runs a job that makes arrays for manifests: once each, on any workers, resumably, in flat memory.

``runner.py`` is where to start reading. ``job.py`` has what a job supplies, and ``arrays.py`` what is passed around.
"""
