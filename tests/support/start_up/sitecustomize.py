"""Runs first in each Python process that a test starts, because conftest.py puts this folder on ``PYTHONPATH``."""

import gc
import sys


def freeze_what_torch_creates(phase, info):
    """Hides the objects of torch's import from the garbage collector, which treats later ones as usual.

    They live until the process ends, and scanning them takes a third of the time of a short process.
    """
    if "torch" in sys.modules:
        gc.freeze()
    if "lhotse.cut" in sys.modules:  # torch is loaded by then
        gc.callbacks.remove(freeze_what_torch_creates)


gc.callbacks.append(freeze_what_torch_creates)
