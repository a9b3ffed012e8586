"""``kaldiio``. A path is a *location* such as ``feats.ark:12[0:9]``, or a script file that gives one for each key."""

import os
import re
import threading
from collections.abc import Generator

import numpy as np

from ..errors import ChunkStoreError
from ..manifests.references import Address
from ..storage.disk_table import DiskTable
from .base import Format, Values, is_command, is_lookable
from .files import FileState, LookAt, OpenFile, look_at

STORAGE_TYPE = "kaldiio"

_LOCATION = re.compile(r"(?P<file>.*?)(?::(?P<offset>\d+))?(\[[\d:,]*\])?", re.DOTALL)
#: How a binary compressed matrix starts. "CM2" has two bytes per value, and "CM" and "CM3" have one.
_COMPRESSED, _TWO_BYTES_PER_VALUE = b"\0BCM", b"\0BCM2"


class Kaldi(Format):
    def open(self, path: str, key: str, open_file: OpenFile) -> Values:
        """``path`` is a location. ``Scripts`` finds the one that a script file gives."""
        try:
            import kaldi_native_io
        except ImportError:
            raise ChunkStoreError("Kaldi archives need `pip install kaldi_native_io`.") from None
        file, offset = _split(path)
        if is_lookable(path):
            os.stat(file)  # Kaldi has one error for a missing file and a damaged one
        matrix = kaldi_native_io.FloatMatrix.read(path)  # kept while its memory is copied
        values = Values.of(np.array(matrix.numpy()))
        if os.path.isfile(file):
            with open(file, "rb") as stream:
                start = os.pread(stream.fileno(), len(_TWO_BYTES_PER_VALUE), offset)
            if start.startswith(_COMPRESSED):
                shrinkage = 2 if start == _TWO_BYTES_PER_VALUE else 4
                return values._replace(size=values.size // shrinkage, compressed=True)
        return values

    def file_of(self, path: str, key: str) -> str:
        return _split(path)[0]

    def canonical_path(self, path: str) -> str:
        if is_command(path):
            return path
        if path.endswith(".scp") and is_lookable(path):
            return os.path.abspath(path)  # a link's name decides how Lhotse reads it
        return super().canonical_path(path)

    def state(self, path: str, key: str, look_at: LookAt) -> FileState:
        """The stamp includes the location, since a script can point a key elsewhere in the same file."""
        state = super().state(path, key, look_at)
        return state._replace(stamp=f"{state.stamp} {path}") if state.stamp else state


def is_script(address: Address) -> bool:
    return address.storage_type == STORAGE_TYPE and address.path.endswith(".scp")


def script_lines(script: str) -> Generator[list[str], None, None]:
    """Each line's key and location, or as many of the two as it has."""
    with open(script, encoding="utf-8", errors="replace") as lines:
        yield from (line.strip().split(maxsplit=1) for line in lines)


class Scripts:
    """Looks keys up in script files, on any thread. Lhotse's reader of a script is safe in neither threads nor forks.

    A script can have a line for each cut of a corpus. So it is read once, into a temporary file.
    """

    def __init__(self, look_at: LookAt = look_at) -> None:
        self._look_at = look_at
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._table: DiskTable | None = None

    def location(self, script: str, key: str) -> str | None:
        """Returns what the first line with this key says. Raises OSError if the script cannot be read."""
        with self._lock:
            self._table = table = self._table or DiskTable()
            locations = table.values(self._prefix_of(script, table) + key.encode(errors="surrogatepass"))
        return locations[0].decode() if locations else None

    def _prefix_of(self, script: str, table: DiskTable) -> bytes:
        """Returns what stands before the script's keys in the table. A script that is new or has changed is read."""
        version = os.fsencode(f"{os.path.abspath(script)} {self._look_at(script).stamp}")
        if known := table.values(version):
            return known[0]
        prefix = b"%x " % table.size  # a new one each time, so a reading that fails leaves nothing to be found
        for fields in script_lines(script):
            if len(fields) == 2:
                table.add(prefix + fields[0].encode(), fields[1].encode())
        table.add(version, prefix)
        return prefix


_PROCESS_SCRIPTS = Scripts()
os.register_at_fork(after_in_child=_PROCESS_SCRIPTS.reset)


def location_of(path: str, key: str) -> str:
    """Returns where a manifest's path and key lead. Raises KeyError if a script lacks the key."""
    location = _PROCESS_SCRIPTS.location(path, key) if path.endswith(".scp") else path
    if location is None:
        raise KeyError(f"it has no key {key[:80]!r}")
    return location


def _split(location: str) -> tuple[str, int]:
    match = _LOCATION.fullmatch(location)
    assert match  # the file's part takes any text
    return match["file"], int(match["offset"] or 0)
