"""The writers that Lhotse stores arrays through, one for each storage type.

Lhotse pickles writers and their classes to its workers, and a process may fork while one is open. So a copy of a writer
stores in an archive of its own process, and the classes that ``with_precision`` makes can be found again in any.
"""

import contextlib
import functools
import operator
import os
import sys
import threading
import warnings
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np
from lhotse.features.io import FeaturesWriter

from ..archive.format import FILE_HEADER_SIZE, parse_key
from ..archive.names import archive_path
from ..archive.per_process import PROCESS_ARCHIVES
from ..archive.writer import ArchiveWriter, check_appendable
from ..codec.encoding import encode_array, rows_of
from ..codec.layout import Array, check_tick_power, is_lossy_dtype
from ..codec.precision import tick_for_array
from ..codec.table import LILCOM, LOSSLESS, RICE, plan
from ..errors import ChunkStoreWarning, UnsupportedArrayError, UnsupportedFormatError
from ..redaction import redact
from ..storage.locations import StrPath, locate
from .lhotse_internals import called_by_batch_extraction, called_by_copy_feats, tick_is_the_commands_default

_Writer = TypeVar("_Writer", bound="ChunkStoreWriter")

#: The shape and the time axis of the array that ``store_array`` is storing. They cannot be arguments of ``write``,
#: which a user's subclass may override.
_BEING_STORED: ContextVar[tuple[tuple[int, ...], int]] = ContextVar("being_stored", default=((), 0))


class _Variants:
    """The attribute of a writer's class through which pickle finds the subclasses that ``with_precision`` makes.

    It has that class's variant for -10 as its own attribute ``"-10"``.
    """

    def __init__(self, base: type = object) -> None:
        self._base = base

    def __get__(self, instance: object, owner: type) -> "_Variants":
        return _Variants(owner)

    def __getattr__(self, name: str) -> type:
        if not name.removeprefix("-").isdecimal():
            raise AttributeError(name)
        return _variant_of(self._base, int(name))


class ChunkStoreWriter(FeaturesWriter):
    """The writer that stores float32 and float64 within half of ``2 ** tick_power``, and other numbers exactly.

    With no ``tick_power``, each array gets the one that its values need, which is -5 for log-mel and MFCC.
    ``storage_path`` is a local path or an fsspec URL, and gets the suffix ``.lcs``.

    With no ``mode``, the archive keeps its records, and an array that it holds already is not stored again.
    ``mode="a"`` adds to it without looking for those. ``mode="w"`` empties it at the first write, unless that write
    comes from Lhotse's ``copy_feats``, whose source the archive may be.
    """

    _codec = LILCOM
    name = _codec.storage_type
    _tick_powers = _Variants()

    def __init__(
        self,
        storage_path: StrPath,
        tick_power: int | None = None,
        mode: str | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        if mode not in (None, "w", "wb", "a", "ab"):
            raise ValueError(f"{redact(str(storage_path))}: mode must be 'w' or 'a', not {mode!r}.")
        is_given = tick_power is not None and not tick_is_the_commands_default()
        self.tick_power = check_tick_power(tick_power) if is_given else None
        self._original_path = archive_path(storage_path)
        self._become_a_copy()
        self._checks = _ArrayChecks(self._original_path)
        self._latest_path = self._original_path
        appending = mode in ("a", "ab")
        replacing = mode in ("w", "wb")
        if appending:
            check_appendable(self._original_path)
        self._archive: ArchiveWriter | None = ArchiveWriter(self._original_path)
        is_new_file = locate(self._original_path).appendable and self._archive.earlier_size() == 0
        try:
            if is_new_file or not replacing:
                self._keep_records(self._archive, find_repeats=not appending or called_by_batch_extraction())
        except BaseException:
            self._archive.close()
            raise

    @classmethod
    def with_precision(cls: type[_Writer], tick_power: int) -> type[_Writer]:
        """Returns a picklable subclass with this ``tick_power`` as its default, for Lhotse's ``storage_type=``."""
        return _variant_of(cast(type, cls), check_tick_power(tick_power))

    def _become_a_copy(self) -> None:
        """Makes this writer store in its process's archive, as a pickled or forked one does, not in the original's."""
        self._archive = None
        self._pid = os.getpid()
        self._closed = False
        self._checks = _checks_for_copies(self._original_path)
        self._unseen_failure: Exception | None = None
        self._opening_thread = threading.get_ident()
        self._latest_path = PROCESS_ARCHIVES.path_for(self._original_path)

    def __getstate__(self) -> dict[str, Any]:
        transient = ("_archive", "_checks", "_unseen_failure")
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._become_a_copy()

    @property
    def storage_path(self) -> str:
        """The archive that ``write`` stores in. A pickled or forked copy has one of its own."""
        self._notice_a_fork()
        return self._latest_path

    def write(self, key: str | bytes, value: Any) -> str:
        """Stores an array or a tensor, and returns its storage key. ``key`` is only a label."""
        name = "" if isinstance(key, (bytes, bytearray, memoryview)) else str(key)
        self._notice_a_fork()
        if self._closed:
            raise ValueError(f"{redact(self.storage_path)}: this writer is closed. Open another with mode='a'.")
        try:
            return self._write(name, value)
        except Exception as error:
            # Before 1.33 Lhotse drops the errors of its writing thread, so close() repeats them.
            if isinstance(error, OSError) or threading.get_ident() != self._opening_thread:
                self._unseen_failure = self._unseen_failure or error
            raise

    def store_array(
        self,
        key: str,
        value: Any,
        frame_shift: float | None = None,
        temporal_dim: int | None = None,
        start: float = 0,
    ) -> Any:
        """Stores an array as Lhotse's own method does, so that a window of it is taken along ``temporal_dim``.

        Returns its manifest. There a negative ``temporal_dim`` is counted from the front, as Lhotse's padding needs.
        """
        shape = tuple(value.shape)
        if temporal_dim is not None:
            if temporal_dim not in range(-len(shape), len(shape)):
                raise UnsupportedArrayError(
                    f"{self.storage_path}: array {str(key)[:80]!r}: its shape {shape} has no axis {temporal_dim!r}. "
                    "Give the axis of time as temporal_dim."
                )
            temporal_dim = operator.index(temporal_dim) % len(shape)
        token = _BEING_STORED.set((shape, temporal_dim or 0))
        try:
            return super().store_array(key, value, frame_shift, temporal_dim, start)
        finally:
            _BEING_STORED.reset(token)

    def flush(self) -> None:
        """Does nothing: ``write`` keeps no buffer."""

    def close(self) -> None:
        """Syncs the archive, and raises the error of any write that may have gone unnoticed."""
        self._close(failed=False)

    def __enter__(self) -> "ChunkStoreWriter":
        return self

    def __exit__(self, kind: object = None, *args: object) -> None:
        self._close(failed=kind is not None)

    def _close(self, failed: bool) -> None:
        self._notice_a_fork()
        archive = self._archive
        failure, self._unseen_failure = self._unseen_failure, None
        if self._closed:
            return
        self._closed = True
        if archive is None:
            PROCESS_ARCHIVES.close(self._original_path)
        elif failed or failure is not None:
            archive.close(failed=True)
        else:
            with archive:
                if not archive.begun and archive.earlier_size() == 0:
                    archive.begin(keep=True)  # a new URL gets an empty archive, as a new path does
        if failure is not None and not failed:
            raise failure

    def _notice_a_fork(self) -> None:
        if self._pid != os.getpid():
            self._become_a_copy()

    def _write(self, name: str, value: Any) -> str:
        try:
            array = _as_array(value)
            shape, time_axis = _BEING_STORED.get()
            if array.shape != shape:  # a subclass's ``write`` may store other arrays too
                time_axis = 0
            layout = plan(array.dtype, array.shape, self._codec, self._tick_for(array), time_axis)
        except (TypeError, ValueError) as error:
            raise UnsupportedArrayError(f"{self.storage_path}: array {name[:80]!r}: {error}") from None
        with self._open_archive() as archive:
            self._latest_path = archive.path
            if _holds(archive, name, array, time_axis):
                return name  # encoding it again would only add error
            time_first = np.moveaxis(array, time_axis, 0) if time_axis else array
            chunks = encode_array(layout, rows_of(time_first), self._checks.check_finite)
            return archive.append(name, layout, chunks)

    def _tick_for(self, array: Array) -> int | None:
        if self.tick_power is None and self._codec.lossy and is_lossy_dtype(array.dtype):
            return tick_for_array(array)
        return self.tick_power

    def _open_archive(self) -> AbstractContextManager[ArchiveWriter]:
        """Gives the archive to store in. With ``mode="w"``, the first call decides whether it is emptied."""
        if self._archive is None:
            # `lhotse feat extract -j 2` pickles its writer for every recording, and never closes the copies.
            return PROCESS_ARCHIVES.borrow(self._original_path)
        if not self._archive.begun:
            if called_by_copy_feats():
                self._keep_records(self._archive, find_repeats=True)
            else:
                self._archive.begin(keep=False)
        return contextlib.nullcontext(self._archive)

    @staticmethod
    def _keep_records(archive: ArchiveWriter, find_repeats: bool) -> None:
        """Begins the archive after the records that it has. An object in a store can only be new, or hold none."""
        if not locate(archive.path).appendable:
            size = archive.earlier_size()
            if size is None or size > FILE_HEADER_SIZE:
                state = "the store does not say whether it exists" if size is None else "it exists"
                raise UnsupportedFormatError(
                    f"{archive.path}: {state}, and an object in a store cannot be appended to. Write to a new path, "
                    "or if no manifest needs this one any more, replace it with mode='w'."
                )
            archive.keep_others()
        archive.begin(keep=True, find_repeats=find_repeats)


class LosslessChunkStoreWriter(ChunkStoreWriter):
    """The writer that stores every array exactly, compressed. ``tick_power`` has no effect."""

    _codec = LOSSLESS
    name = _codec.storage_type


class RiceChunkStoreWriter(ChunkStoreWriter):
    """The writer that stores float32 and float64 as the nearest multiple of ``2 ** tick_power``, and others exactly."""

    _codec = RICE
    name = _codec.storage_type


@functools.cache
def _variant_of(base: type, default_tick_power: int) -> type:
    """Returns the subclass of a writer that has another default tick, named so that pickle can find it again.

    ``base`` has a ``_Variants`` as its ``_tick_powers``.
    """

    class Variant(base):
        __doc__ = base.__doc__

        def __init__(
            self, storage_path: StrPath, tick_power: int = default_tick_power, mode: str | None = None, **kwargs: object
        ) -> None:
            # By name, as a user's subclass may take them in another order.
            super().__init__(storage_path, tick_power=tick_power, mode=mode, **kwargs)

    # A class is pickled as its module and the attributes that lead to it.
    Variant.__module__, Variant.__name__ = base.__module__, base.__name__
    Variant.__qualname__ = f"{base.__qualname__}._tick_powers.{default_tick_power}"
    return Variant


class _ArrayChecks:
    """The check for values that their user may not expect. It warns the first time it fails."""

    def __init__(self, path: str) -> None:
        self._path = redact(path)
        self._said_not_finite = False

    def check_finite(self, chunk: Array) -> None:
        if not self._said_not_finite and not np.isfinite(chunk).all():
            self._said_not_finite = True
            message = (
                f"{self._path}: an array has non-finite values (NaN or infinity). They are stored exactly; check the "
                "audio and the extractor."
            )
            warnings.warn(message, ChunkStoreWarning, stacklevel=3)


#: The checks for each archive's path, which the copies of its writer in a process share. A pickled writer is a new
#: object for each recording, and would otherwise warn for each.
_checks_for_copies = functools.lru_cache(8)(_ArrayChecks)


def _as_array(value: Any) -> Array:
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        if value.dtype == torch.bfloat16:  # NumPy has none
            value = value.float()
        value = value.numpy()
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a mask cannot be stored. Pass array.filled(value), or store the mask by itself.")
    return np.asarray(value)


def _holds(archive: ArchiveWriter, name: str, array: Array, time_axis: int) -> bool:
    """Returns whether ``name`` is the key of this very array in the archive, as when one is copied onto itself."""
    key = parse_key(name)
    stored = archive.read_back(key, time_axis) if key else None
    if stored is None:
        return False
    return stored.dtype == array.dtype and stored.shape == array.shape and stored.tobytes() == array.tobytes()
