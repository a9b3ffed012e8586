"""The memory of a batch, and of the tracks of its mixes."""

import math

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.data import get_worker_info

from ..codec.layout import Array

#: The bytes of a cache line, and of the widest vector.
_ALIGNMENT = 64
_FLOAT_BYTES = np.dtype(np.float32).itemsize


def empty_batch(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Returns an aligned array. A large one takes no memory until it is written to.

    NumPy asks for huge pages, and torch's small ones cost a large batch half its time.
    """
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def empty_features(*shape: int) -> Array:
    """Returns such an array of float32, for a batch of features or for a track of a mix."""
    return empty_batch(shape, np.float32)


def empty_tensor(*shape: int) -> torch.Tensor:
    """Returns such an array of float32 as a tensor."""
    return torch.from_numpy(empty_features(*shape))


def empty_result(*shape: int) -> torch.Tensor:
    """Returns a tensor for a dataset to return. In a DataLoader worker, it is in the shared memory that it is sent in.

    Torch has no public way to allocate there without copying. This is the one that its ``default_collate`` takes.
    """
    if get_worker_info() is None or not math.prod(shape):
        return empty_tensor(*shape)
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * _FLOAT_BYTES)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=torch.float32, device="cpu").set_(storage).view(shape)
