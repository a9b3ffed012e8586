"""The memory of a batch, and of the tracks of its mixes."""

import math

import numpy as np

from ..codec.layout import Array

#: The bytes of a cache line, and of the widest vector.
_ALIGNMENT = 64


def empty_features(*shape: int) -> Array:
    """Returns an aligned float32 array, for a batch or for a track of a mix.

    NumPy asks for huge pages, and torch's small ones cost a large batch half its time.
    """
    size = math.prod(shape) * np.float32().itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.float32, memory, -memory.ctypes.data % _ALIGNMENT)
