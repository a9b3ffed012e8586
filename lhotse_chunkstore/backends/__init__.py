"""The one door to a stored array, in any of Lhotse's storage types or ours.

``base.py`` says what a backend can do, ``table.py`` lists the backends, and ``check.py`` says what damage is.
"""
