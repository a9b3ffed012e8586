"""The kernel that does the codecs' work, and its choice: one in C, or the ``lilcom`` package and NumPy."""

import os
import warnings
from collections.abc import Sequence
from types import NotImplementedType
from typing import TYPE_CHECKING, Protocol

from ..errors import ChunkStoreWarning
from .chunks import ByteRange, Bytes
from .filter_bank import FilterBank
from .layout import Allocator, Array, ExactDecoder
from .lilcom_stream import LooseStream
from .powers import Term

#: The name of the kernel that needs no compiler.
NUMPY_KERNEL = "lilcom"
_VARIABLE = "LHOTSE_CHUNKSTORE_KERNEL"


class Kernel(Protocol):
    """The functions that ``_native`` and ``numpy_kernel`` both provide.

    ``data``, ``offsets``, ``tag`` and ``first`` are the fields of a ``ChunkRun``. A bad chunk raises
    ``ValueError(number, fault)``, where the fault is the value of a ``ChunkFault``.
    """

    def crc32c(self, data: Bytes, /) -> int: ...

    def check(self, data: Bytes, offsets: Bytes, tag: int, first: int, /) -> None:
        """Checks a run's checksums."""

    def seal(self, data: bytearray, offsets: Bytes, tag: int, first: int, /) -> None:
        """Fills in a run's checksums."""

    def decode(
        self,
        data: Bytes,
        offsets: Bytes,
        tag: int,
        first: int,
        rows: int,
        cols: int,
        chunk_rows: int,
        start: int,
        stop: int,
        out: Array,
        /,
    ) -> list[int]:
        """Checks a run of ``rows`` x ``cols`` values, and decodes rows [start, stop) into float32 ``out``.

        Returns the positions of the chunks that are not lilcom, whose rows it leaves alone.
        """

    def encode(
        self, values: Array, itemsize: int, rows: int, cols: int, chunk_rows: int, tick_power: int, /
    ) -> tuple[bytearray, list[int]]:
        """Returns unsealed lilcom chunks and their sizes. A chunk that lilcom cannot hold has size 0."""

    def restart_table(self, stream: Bytes, rows: int, cols: int, /) -> bytes:
        """Returns the table for a lilcom stream. It is empty if there is none to give, as for an invalid stream."""

    def rice_decode(
        self,
        data: Bytes,
        offsets: Bytes,
        tag: int,
        first: int,
        rows: int,
        cols: int,
        chunk_rows: int,
        start: int,
        stop: int,
        out: Array,
        itemsize: int,
        tick_power: int,
        /,
    ) -> list[int]:
        """Does what ``decode`` does, for Rice chunks.

        ``out`` gets floats of ``itemsize`` bytes, in this machine's byte order.
        """

    def rice_encode(
        self, values: Array, itemsize: int, rows: int, cols: int, chunk_rows: int, tick_power: int, /
    ) -> tuple[bytearray, list[int]]:
        """Does what ``encode`` does, for Rice chunks."""

    def peak(self, values: Array, /) -> float:
        """Returns the largest magnitude among float32 values, which is NaN if any value is."""

    def next_range(
        self, key: object, start: int | None, stop: int | None, fetched: dict[ByteRange, bytes], /
    ) -> ByteRange | NotImplementedType | None:
        """Returns the range of the archive that reading ``array[start:stop]`` needs next, after those in ``fetched``.

        Returns None if it needs no more, and NotImplemented if it is for Python to say. It decodes nothing.
        """

    def read_step(
        self,
        key: object,
        start: int | None,
        stop: int | None,
        fetched: dict[ByteRange, bytes],
        allocate: Allocator,
        decode_exact: ExactDecoder,
        /,
    ) -> ByteRange | Array | None:
        """Takes a read of ``array[start:stop]`` as far as the ranges of the archive in ``fetched`` allow.

        Returns the range that it needs next, or the array. Returns None, and leaves the read to Python, unless the
        record is intact, little-endian, and has time on axis 0. Its chunks must all be for the kernel's decoders, or
        if it is lossless, for ``decode_exact``.
        """

    def stream_header(self, stream: Bytes, /) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """Returns the fields of a lilcom stream's ``StreamHeader``. Raises ValueError if it has none."""

    def decode_streams(self, streams: Sequence[LooseStream], cols: int, fused: bool, /) -> list[float | None]:
        """Decodes each lilcom stream whole, and writes its window.

        Returns the largest magnitude in each, which is NaN if any value is, or None for a stream that is invalid.
        """

    def exponentiate(self, values: Array, /) -> float:
        """Replaces float32 values by their exponentials, and returns the sum of those."""

    def log_of_sum(self, terms: Sequence[Term], least: float, out: Array, /) -> None:
        """Fills float32 ``out`` with the logarithm of the terms' sum, which is raised to ``least`` after the second.

        What a term has past the end is left out. ``out`` may be the powers of a term whose offset is 0.
        """

    def stretch(self, values: Array, cols: int, out: Array, /) -> None:
        """Resamples float32 rows of ``cols`` values to fill the rows of ``out``, which is other memory."""

    def fbank(self, samples: Array, bank: FilterBank, frames: int, out: Array, /) -> bool:
        """Fills float32 ``out`` with the first ``frames`` frames of log-mel features for float32 ``samples``.

        Returns False, and leaves the work to Lhotse, if the kernel is not in C.
        """


def available_kernels() -> list[str]:
    """Returns the names of the kernels that can run here, fastest first."""
    try:
        from . import _native
    except ImportError:
        return [NUMPY_KERNEL]
    return [*_native.kernels(), NUMPY_KERNEL]


class _Engine:
    """The holder of the process's kernel.

    That is chosen at first use, so a program that only imports Lhotse hears no warning.
    """

    kernel: Kernel
    _name: str | None = None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Kernel:
            """Chooses ``kernel`` at its first use.

            Before Python 3.12, cached_property has a lock that a fork can catch.
            """
            if name != "kernel":
                raise AttributeError(name)
            self._choose()
            return self.kernel

    @property
    def kernel_name(self) -> str:
        return self._name or self._choose()

    def use_kernel(self, name: str) -> None:
        """Makes the whole process use the kernel of this name."""
        if name == NUMPY_KERNEL:
            from . import numpy_kernel

            self.kernel = numpy_kernel
        else:
            from . import _native

            _native.use_kernel(name)
            self.kernel = _native
        self._name = name

    def _choose(self) -> str:
        """Starts to use the kernel that the user asked for, or else the fastest. Returns its name."""
        kernels = available_kernels()
        asked_for = os.environ.get(_VARIABLE)
        name = asked_for if asked_for and asked_for in kernels else kernels[0]
        self.use_kernel(name)
        if asked_for and asked_for != name:
            message = f"{_VARIABLE}={asked_for!r} is not one of {', '.join(kernels)}. Using {name}."
            warnings.warn(message, ChunkStoreWarning, stacklevel=2)
        elif name == NUMPY_KERNEL and not asked_for:
            warnings.warn(
                "lhotse-chunkstore was installed without its C codec, and is much slower through NumPy and the lilcom "
                "package. Install a C compiler and Python's headers, then reinstall it.",
                ChunkStoreWarning,
                stacklevel=2,
            )
        return name


ENGINE = _Engine()
