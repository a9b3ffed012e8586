"""An array that comes in blocks along one axis, and is read along another."""

import math
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..codec.layout import Array, move_axis
from ..errors import ChunkStoreError
from ..plurals import counted

#: The bytes that are held in memory. A larger array goes to an unnamed temporary file.
_MEMORY_LIMIT = 1 << 23


class Transposed:
    """Takes all the ``blocks`` once, and then gives any rows along the user's ``new_axis``.

    The blocks have the user's ``old_axis`` first. Each is kept with the new one first, so that its share of any rows is
    one range of bytes.
    """

    def __init__(
        self, dtype: np.dtype[Any], users_shape: tuple[int, ...], blocks: Iterable[Array], old_axis: int, new_axis: int
    ) -> None:
        self._dtype, self._shape = dtype, move_axis(users_shape, new_axis, 0)
        #: Where the old axis is now.
        self._split_axis = old_axis + (old_axis < new_axis)
        self._block_lengths: list[int] = []
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_LIMIT)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for block in blocks:
            moved = np.moveaxis(block, (0, new_axis + (new_axis < old_axis)), (self._split_axis, 0))
            self._keep(moved.tobytes())
            self._block_lengths.append(len(block))

    def rows(self, start: int, stop: int) -> Array:
        """Returns rows [start, stop). Both must be within the array."""
        out = np.empty((stop - start, *self._shape[1:]), self._dtype)
        offset = 0
        for share in np.split(out, np.cumsum(self._block_lengths, dtype=int), self._split_axis)[:-1]:
            row_size = math.prod(share.shape[1:]) * out.itemsize
            self._file.seek(offset + start * row_size)
            share[...] = np.frombuffer(self._file.read(share.nbytes), self._dtype).reshape(share.shape)
            offset += self._shape[0] * row_size
        return out

    def _keep(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:  # as an OSError, it would count against the array
            raise ChunkStoreError(
                f"{tempfile.gettempdir()}: cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder "
                f"with room for an array of {self._dtype} with {counted(math.prod(self._shape), 'value[s]')}."
            ) from error
