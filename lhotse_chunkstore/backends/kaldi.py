"""``kaldiio``. A path is a *location* such as ``feats.ark:12[0:9]``, or a script file that gives one for each key."""

import contextlib
import errno
import functools
import importlib.util
import os
import re
import struct
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from ..codec.encoding import rows_of
from ..errors import ChunkStoreError, ExportError
from ..failures import Failure, Problem
from ..storage.disk_table import DiskTable
from . import file_state
from .arrays import OpenArray, PlainArray
from .base import ArrayReader, Backend, SourceArray
from .file_state import FileState, LookAt, is_command, is_local_path
from .outputs import Encoding, FlatOutputFile

_LOCATION = re.compile(r"(?P<file>.*?)(?::(?P<offset>\d+))?(\[[\d:,]*\])?", re.DOTALL)
#: How a binary compressed matrix starts. "CM2" has two bytes per value, and "CM" and "CM3" have one.
_COMPRESSED, _TWO_BYTES_PER_VALUE = b"\0BCM", b"\0BCM2"
#: What a folder's name may not hold. Kaldi takes a bracket for a range of rows, and a script has a path on each line.
_NOT_IN_A_PATH = re.compile(r"[\[\]\x00-\x1f\x7f\ud800-\udfff]")
_NO_PACKAGE = "Kaldi archives need `pip install kaldi_native_io`."


class _ArkOutput(FlatOutputFile):
    """Uncompressed matrices of float32. A manifest names each by its location, as after ``lhotse kaldi import``."""

    suffix = ".ark"

    def write(self, name: str, array: OpenArray, parts: Iterator[bytes]) -> str:
        rows, columns = array.shape
        with self.appending() as file:
            file.write(f"{name} ".encode())
            offset = file.tell()
            file.write(b"\0BFM " + struct.pack("<bibi", 4, rows, 4, columns))  # each number follows its size
            file.writelines(parts)
        return f"{offset} {name}"

    @staticmethod
    def path_and_key(path: str, place: str) -> tuple[str, str]:
        offset, name = place.split(" ", 1)
        return f"{path}:{offset}", name


class Kaldi(Backend):
    is_lhotses = True
    output = _ArkOutput
    has_script = True

    def __init__(self, storage_type: str) -> None:
        super().__init__(storage_type)
        self._scripts = _ScriptIndex()
        self._first_location = functools.lru_cache(64)(_first_location)

    def __reduce__(self) -> tuple[Any, ...]:
        """Becomes the one instance of the receiving process, which so reads a script once for all its tasks."""
        return _instance_of_this_process, (self.storage_type,)

    def state(self, path: str, key: str, look_at: LookAt) -> FileState:
        """Follows a script. The stamp includes the location, since a script can point a key elsewhere in a file."""
        state = super().state(path, key, look_at)
        if _is_script(path) and not state.problem:
            try:
                path = self.canonical_path(self.location(path, key, look_at))
            except OSError as error:
                text = f"{path}: {error.strerror}. Restore it, or extract the cut again"
                return FileState(problem=Problem(Failure.UNREADABLE, text))
            except KeyError:
                text = f"{path}: it has no key {key[:80]!r}. Restore it, or extract the cut again"
                return FileState(problem=Problem(Failure.STALE, text))
            state = super().state(path, key, look_at)
        return state._replace(stamp=f"{state.stamp} {path}") if state.stamp else state

    def look_for(self, path: str, key: str, look_at: LookAt) -> Problem | None:
        """Looks for the file, and for that of a script's first line, since the paths in a script have to move too."""
        problem = super().state(path, key, look_at).problem
        if problem or not _is_script(path):
            return problem
        location = self._first_location(path)
        if super().state(location, "", look_at).problem:
            return Problem(
                Failure.MISSING, f"{path} points at {location}, which is not there. Edit the paths in it too"
            )
        return None

    def file_of(self, path: str, key: str) -> str:
        return _file_and_offset(path)[0]

    def canonical_path(self, path: str) -> str:
        if is_command(path):
            return path
        if _is_script(path) and is_local_path(path):
            return os.path.abspath(path)  # a link's name decides how Lhotse reads it
        return super().canonical_path(path)

    def is_script(self, path: str) -> bool:
        return _is_script(path)

    def location(self, path: str, key: str, look_at: LookAt) -> str:
        """Looks the key up if the path is a script. Raises OSError if that cannot be read, or KeyError."""
        if not _is_script(path):
            return path
        location = self._scripts.location(path, key, look_at)
        if location is None:
            raise KeyError(f"it has no key {key[:80]!r}")
        return location

    def open(self, source: SourceArray, reader: ArrayReader) -> PlainArray:
        location = self.location(source.path, source.key, file_state.look_at)
        try:
            import kaldi_native_io
        except ImportError:
            raise ChunkStoreError(_NO_PACKAGE) from None
        file, offset = _file_and_offset(location)
        if is_local_path(location):
            os.stat(file)  # Kaldi has one error for a missing file and a damaged one
        matrix = kaldi_native_io.FloatMatrix.read(location)  # kept while its memory is copied
        values = np.array(matrix.numpy())

        value_size = _compressed_value_size(file, offset)
        array = PlainArray(values.dtype, values.shape, rows_of(values), values.size * (value_size or values.itemsize))
        array.grows_when_copied = value_size is not None
        return array

    def check_export_folder(self, folder: str) -> None:
        if not importlib.util.find_spec("kaldi_native_io"):
            raise ExportError(_NO_PACKAGE)
        if found := _NOT_IN_A_PATH.search(folder):
            raise ExportError(f"{folder!r}: an export could not be read from a path with {found[0]!r}. Name another.")

    def encodings(
        self, array: OpenArray, tick_power: int | None, choose_tick: Callable[[], int | None]
    ) -> Iterator[Encoding]:
        if array.dtype == np.float32 and len(array.shape) == 2 and 0 not in array.shape:
            yield Encoding(array)


@functools.cache
def _instance_of_this_process(storage_type: str) -> Kaldi:
    return Kaldi(storage_type)


class _ScriptIndex:
    """Looks keys up in script files, on any thread. Lhotse's reader of a script is safe in neither threads nor forks.

    A script can have a line for each cut of a corpus. So it is read once, into a temporary file.
    """

    def __init__(self) -> None:
        self.reset()
        _INDEXES.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._table: DiskTable | None = None

    def location(self, script: str, key: str, look_at: LookAt) -> str | None:
        """Returns what the first line with this key says. Raises OSError if the script cannot be read."""
        state = look_at(script)
        if state.problem and not state.is_gone:  # such as a named pipe, which reading would wait on for ever
            raise OSError(errno.EIO, state.problem.text)
        with self._lock:
            self._table = table = self._table or DiskTable()
            prefix = _prefix_of(script, state.stamp, table)
            locations = table.values(prefix + key.encode(errors="surrogatepass"))
        return locations[0].decode() if locations else None


def _prefix_of(script: str, stamp: str, table: DiskTable) -> bytes:
    """Returns what stands before the script's keys in the table. A script that is new or has changed is read."""
    version = os.fsencode(f"{os.path.abspath(script)} {stamp}")
    if known := table.values(version):
        return known[0]
    prefix = b"%x " % table.size  # a new one each time, so a reading that fails leaves nothing to be found
    for fields in _script_lines(script):
        if len(fields) == 2:
            table.add(prefix + fields[0].encode(), fields[1].encode())
    table.add(version, prefix)
    return prefix


def _is_script(path: str) -> bool:
    return path.endswith(".scp")


def _script_lines(script: str) -> Generator[list[str], None, None]:
    """Yields each line's key and location, or as many of the two as it has."""
    with open(script, encoding="utf-8", errors="replace") as lines:
        yield from (line.strip().split(maxsplit=1) for line in lines)


def _first_location(script: str) -> str:
    with contextlib.closing(_script_lines(script)) as lines:
        fields = next(lines, [])
    return fields[1] if len(fields) == 2 else ""


def _file_and_offset(location: str) -> tuple[str, int]:
    match = _LOCATION.fullmatch(location)
    assert match  # the file's part takes any text
    return match["file"], int(match["offset"] or 0)


def _compressed_value_size(file: str, offset: int) -> int | None:
    """Returns the bytes of each value of a compressed matrix, or None for any other."""
    if not os.path.isfile(file):
        return None
    with open(file, "rb") as stream:
        start = os.pread(stream.fileno(), len(_TWO_BYTES_PER_VALUE), offset)
    if not start.startswith(_COMPRESSED):
        return None
    return 2 if start == _TWO_BYTES_PER_VALUE else 1


#: The indexes that a forked child must start afresh, since their files and their locks are its parent's.
_INDEXES: "weakref.WeakSet[_ScriptIndex]" = weakref.WeakSet()


def _reset_indexes() -> None:
    for index in list(_INDEXES):
        index.reset()


os.register_at_fork(after_in_child=_reset_indexes)
