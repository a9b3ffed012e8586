"""Lhotse's writers."""

import contextlib
import inspect
import os
import secrets
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from lhotse.features.io import FeaturesWriter

from .. import storage_types
from ..archive.keys import parse_key
from ..archive.paths import StrPath, archive_path, is_remote, names_folder, sibling_path
from ..archive.reading import read_array
from ..archive.writing import ArchiveWriter, refuse_remote_append
from ..codec.encoding import encode_array, rows_of
from ..codec.layout import LOSSLESS, Array, check_tick_power, plan
from ..errors import ChunkStoreError, MissingArchiveError, UnsupportedArrayError
from ..storage.handles import PathSource
from .advice import Advisor, advisor_for_copies
from .copies import PROCESS_ARCHIVES


class ChunkStoreWriter(FeaturesWriter):
    """Stores float32 and float64 within half of ``2 ** tick_power``, and other numbers exactly.

    ``storage_path`` is a local path or an fsspec URL, and gets the suffix ``.lcs``. ``mode="a"``
    adds to the archive, also after a crash. ``mode="w"`` empties it at the first write, unless the path
    is a folder's, or that write comes from Lhotse's ``copy_feats``, whose source the archive may be.
    """

    name = storage_types.LOSSY
    _lossless = False

    def __init__(
        self, storage_path: StrPath, tick_power: int = -5, mode: str = "w", *args: object, **kwargs: object
    ) -> None:
        if mode not in ("w", "wb", "a", "ab"):
            raise ValueError(f"{storage_path}: mode must be 'w' or 'a', not {mode!r}.")
        self.tick_power = check_tick_power(tick_power)
        self._original_path = archive_path(storage_path)
        self._reset()
        self._advisor = Advisor(self._original_path, self.tick_power)
        if mode[0] == "a":
            refuse_remote_append(self._original_path)
        self._archive: ArchiveWriter | None = ArchiveWriter(self._original_path)
        # Lhotse's default backend lets extractions share a folder, so its users expect to add to one.
        if mode[0] == "a" or names_folder(storage_path) or not (self._archive.size or is_remote(self._original_path)):
            try:
                self._archive.begin(keep=True, expect_repeat=mode[0] == "w")
            except BaseException:
                self._archive.close()
                raise

    def _reset(self) -> None:
        self._archive, self._pid, self._closed = None, os.getpid(), False
        self._advisor = advisor_for_copies(self._original_path, self.tick_power)
        self._unseen_failure: Exception | None = None
        self._opening_thread = threading.get_ident()
        self._last_upload = self._original_path

    def __getstate__(self) -> dict[str, Any]:
        transient = ("_archive", "_advisor", "_unseen_failure")
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._reset()

    @property
    def storage_path(self) -> str:
        """The archive that ``write`` stores in. A pickled or forked copy has one of its own."""
        if self._own_archive():
            return self._original_path
        if is_remote(self._original_path):
            return self._last_upload
        return PROCESS_ARCHIVES.path_for(self._original_path)

    def write(self, key: str | bytes, value: Any) -> str:
        """Stores an array or a tensor, and returns its storage key. ``key`` is only a label."""
        name = "" if isinstance(key, (bytes, bytearray, memoryview)) else str(key)
        self._own_archive()
        if self._closed:
            raise ValueError(f"{self.storage_path}: this writer is closed. Open another with mode='a'.")
        try:
            return self._write(name, value)
        except Exception as error:
            # Before 1.33 Lhotse drops the errors of its writing thread, so close() repeats them.
            if isinstance(error, OSError) or threading.get_ident() != self._opening_thread:
                self._unseen_failure = self._unseen_failure or error
            raise

    def store_array(self, *args: Any, **kwargs: Any) -> Any:
        """Lhotse's own, with a warning if time is not on axis 0."""
        manifest = super().store_array(*args, **kwargs)
        if hasattr(manifest, "temporal_dim"):
            self._advisor.check_time_axis(manifest.temporal_dim, manifest.shape)
        return manifest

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
        archive = self._own_archive()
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

    def _own_archive(self) -> ArchiveWriter | None:
        if self._pid != os.getpid():
            self._reset()
        return self._archive

    def _write(self, name: str, value: Any) -> str:
        try:
            array = _as_array(value)
            layout = plan(array.dtype, array.shape, None if self._lossless else self.tick_power)
        except (TypeError, ValueError) as error:
            raise UnsupportedArrayError(f"{self.storage_path}: array {name[:80]!r}: {error}") from None
        if layout.codec != LOSSLESS:
            self._advisor.check_precision(array)
        with self._open_archive() as archive:
            if parse_key(name) and _holds(archive.path, name, array):
                return name  # copied onto itself; encoding it again would only add error
            return archive.append(name, layout, encode_array(layout, rows_of(array), self._advisor.check_finite))

    @contextlib.contextmanager
    def _open_archive(self) -> Iterator[ArchiveWriter]:
        if self._archive is not None:
            if not self._archive.begun:
                copying = _called_by_copy_feats()
                if copying and is_remote(self._original_path):
                    with contextlib.suppress(MissingArchiveError):
                        PathSource(self._original_path).size()
                        refuse_remote_append(self._original_path)
                self._archive.begin(keep=copying, expect_repeat=copying)
            yield self._archive
        elif is_remote(self._original_path):
            # Nobody closes a copy, and an object exists only once closed: each array gets its own.
            self._last_upload = sibling_path(self._original_path, secrets.token_hex(8))
            with ArchiveWriter(self._last_upload) as archive:
                archive.begin(keep=True)
                yield archive
        else:
            with PROCESS_ARCHIVES.lock:
                yield PROCESS_ARCHIVES.open(self._original_path)


class LosslessChunkStoreWriter(ChunkStoreWriter):
    """Stores every array exactly, compressed. ``tick_power`` has no effect."""

    name = storage_types.LOSSLESS
    _lossless = True


def _as_array(value: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()  # NumPy has no bfloat16
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a mask cannot be stored. Pass array.filled(value), or store the mask by itself.")
    return np.asarray(value)


def _holds(path: str, key: str, array: Array) -> bool:
    if is_remote(path):
        return False
    try:
        stored = read_array(path, key)
    except ChunkStoreError:
        return False
    return stored.dtype == array.dtype and stored.shape == array.shape and stored.tobytes() == array.tobytes()


def _called_by_copy_feats() -> bool:
    """Nothing in the arguments tells a copy from a new extraction.

    Nor is it enough to look at the array being copied: `lhotse copy-feats` numbers its outputs
    afresh, so one process's output can be another's source.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "copy_feats" and frame.f_globals.get("__name__", "").startswith("lhotse."):
            return True
        frame = frame.f_back
    return False
