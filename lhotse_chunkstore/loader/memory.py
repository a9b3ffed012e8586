"""The memory of a batch, and of the tracks of its mixes."""

import math

import numpy as np
from numpy.typing import DTypeLike

from ..codec.layout import Array

#: The bytes of a cache line, and of the widest vector.
_ALIGNMENT = 64


def empty_batch(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Returns an aligned array. A large one takes no memory until it is written to.

    NumPy asks for huge pages, and torch's small ones cost a large batch half its time.
    """
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def empty_features(*shape: int) -> Array:
    """Returns such an array of float32, for a batch of features or for a track of a mix."""
    return empty_batch(shape, np.float32)
