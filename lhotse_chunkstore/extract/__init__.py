"""The job that computes features from audio, and stores them in archives.

``api`` chooses a ``recipe`` and a way of ``storing``, and runs ``job``. That reads cuts through ``inputs``, and finds
their ``targets``: the cuts and tracks that get features. On a worker, ``maker`` has ``computing`` make each array.
"""
