"""Picks who does the codec's work: a C kernel, or the ``lilcom`` package."""

import os
import warnings
from typing import TYPE_CHECKING

from ..errors import ChunkStoreWarning

if TYPE_CHECKING:
    from . import _native as _backend

FALLBACK = "lilcom"
_VARIABLE = "LHOTSE_CHUNKSTORE_KERNEL"
_name = FALLBACK


def available_kernels() -> list[str]:
    """Fastest first."""
    try:
        from . import _native
    except ImportError:
        return [FALLBACK]
    return [*_native.kernels(), FALLBACK]


def use_kernel(name: str) -> None:
    global _name
    if name == FALLBACK:
        from . import fallback as backend
    else:
        from . import _native as backend  # type: ignore[no-redef]

        backend.use_kernel(name)  # type: ignore[attr-defined]
    globals().update({function: getattr(backend, function) for function in _FUNCTIONS})
    _name = name


def kernel_name() -> str:
    if _FUNCTIONS[0] not in globals():
        _choose()
    return _name


def _choose() -> None:
    kernels, wanted = available_kernels(), os.environ.get(_VARIABLE)
    use_kernel(wanted if wanted and wanted in kernels else kernels[0])
    if wanted and wanted not in kernels:
        message = f"{_VARIABLE}={wanted!r} is not one of {', '.join(kernels)}. Using {_name}."
        warnings.warn(message, ChunkStoreWarning, stacklevel=2)
    elif kernels == [FALLBACK] and not wanted:
        warnings.warn(
            "lhotse-chunkstore was installed without its C codec, and is much slower through the lilcom "
            "package. Install a C compiler and Python's headers, then reinstall it.",
            ChunkStoreWarning,
            stacklevel=2,
        )


_FUNCTIONS = ("crc32c", "check", "seal", "decode", "encode", "restart_table")

if TYPE_CHECKING:
    crc32c, check, seal = _backend.crc32c, _backend.check, _backend.seal
    decode, encode, restart_table = _backend.decode, _backend.encode, _backend.restart_table
else:

    def __getattr__(name: str) -> object:
        # Chosen on first use, so that a program that only imports Lhotse hears no warning.
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        _choose()
        return globals()[name]
