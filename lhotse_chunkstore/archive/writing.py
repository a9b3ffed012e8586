"""Appends records to one archive."""

import contextlib
import logging
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

from ..codec.frames import Bytes, Slab
from ..codec.layout import Layout
from ..errors import ArchiveIOError, MissingArchiveError, UnsupportedArrayError, UnsupportedFormatError
from ..storage.handles import PathSource
from ..storage.oserrors import restate
from ..storage.sinks import LocalSink
from ..storage.uploads import RemoteSink
from . import format, scanning
from .keys import MAX_RECORD_SIZE, Key
from .paths import is_remote, local_path
from .reading import is_sound
from .staging import StagedArray

#: How many of the latest arrays are recognised when they come again.
RECENT_ARRAYS = 8192
_WRITE_SIZE = 1 << 20

_log = logging.getLogger("lhotse_chunkstore")


class ArchiveWriter:
    """Takes the archive's lock at once, and changes nothing until ``begin``. Safe across threads."""

    def __init__(self, path: str) -> None:
        self.path, self.begun, self.closed = path, False, False
        self._sink: LocalSink | RemoteSink
        if is_remote(path):
            self._sink, self._folder = RemoteSink(path), None
        else:
            self._sink = LocalSink(local_path(path))
            self._folder = os.path.dirname(os.path.abspath(local_path(path)))
        self._lock = threading.Lock()
        self._recent: OrderedDict[int, str] = OrderedDict()
        self._repeat_at = 0
        self._sound_end = self._sink.end
        _WRITERS.add(self)

    def __enter__(self) -> "ArchiveWriter":
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self.close(failed=kind is not None)

    @property
    def size(self) -> int:
        return self._sound_end

    def earlier_size(self) -> int | None:
        """The size of what the path holds before ``begin``. None if the store does not say."""
        if isinstance(self._sink, LocalSink):
            return self._sink.end
        try:
            return PathSource(self.path).size()
        except MissingArchiveError:
            return 0
        except ArchiveIOError:  # such as with leave to write and not to read
            return None

    def begin(self, keep: bool, expect_repeat: bool = False) -> None:
        """Empties the archive, or with ``keep`` goes on after its last whole record. Only the first call counts.

        With ``expect_repeat``, a job that stores the same arrays in the same order as the one
        before it gets their old keys back.
        """
        with self._lock:
            if self.begun:
                return
            sink = self._sink
            if not keep and (size := self.earlier_size() or 0) > format.FILE_HEADER_SIZE:
                _log.warning(
                    "%s: mode 'w' is replacing its %d bytes of records%s, so manifests that refer to them will stop "
                    "loading. To keep an archive, give each extraction a path of its own, or use mode='a'.",
                    self.path,
                    size,
                    " when the writer closes" if is_remote(self.path) else "",
                )
            if isinstance(sink, LocalSink) and sink.end:
                end = _resume_point(sink) if keep else 0
                if end < sink.end:
                    sink.truncate(end)
                self._sound_end = end
                self._repeat_at = format.FILE_HEADER_SIZE if end and expect_repeat else 0
            if not self._sound_end:
                self._write([format.pack_file_header()])
            self.begun = True

    def append(
        self,
        name: str,
        layout: Layout,
        slabs: Iterable[Slab],
        stored_already: Callable[[int], str | None] | None = None,
    ) -> str:
        """Returns the key once the record is with the OS. After any error the archive is as it was.

        ``stored_already`` is given the array's tag. If it knows a key for that, the array is not stored again.
        """
        with contextlib.closing(StagedArray(layout, self._folder)) as staged:
            for slab in slabs:
                staged.add(slab)
            staged.finish()
            if stored_already and (known := stored_already(staged.tag)):
                return known
            with self._lock:
                if self.closed:
                    raise ValueError(f"{self.path}: this writer is closed. Open another with mode='a'.")
                key = self._recent.pop(staged.digest, None) or self._repeated(staged) or self._store(name, staged)
                self._recent[staged.digest] = key
                if len(self._recent) > RECENT_ARRAYS:
                    self._recent.popitem(last=False)
                return key

    def write_back(self) -> None:
        """Lets the disk work meanwhile, so that ``close`` has less to wait for. It promises nothing."""
        with self._lock:
            if isinstance(self._sink, LocalSink):
                self._sink.write_back()

    def close(self, sync: bool = True, failed: bool = False) -> None:
        """An archive that was never begun stays as it was. So does a remote one, if its job has ``failed``."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self._recent.clear()
            if self.begun and sync and not (failed and is_remote(self.path)):
                self._sink.close()
            else:
                self._sink.discard()

    def _store(self, name: str, staged: StagedArray) -> str:
        descriptor = staged.packed_layout + format.pack_name(name)
        size = format.record_size(len(descriptor), staged.layout.chunks, staged.size)
        key = Key(self._sound_end, size, staged.layout.rows, staged.tag)
        if size > MAX_RECORD_SIZE:
            raise UnsupportedArrayError(f"{self.path}: a record is limited to 64 GiB. Split the array.")
        if key.offset + size > self._sink.capacity:
            raise UnsupportedArrayError(
                f"{self.path}: it is full, since an archive here is limited to {self._sink.capacity:,} bytes. Close "
                "this writer, which keeps its arrays, and start another archive."
            )

        def parts() -> Iterable[Bytes]:
            yield format.pack_header(key.offset, size, key.tag, descriptor) + descriptor + staged.index
            yield from staged.sealed_slabs()
            yield format.pack_footer(size)

        self._write(parts())
        return str(key)

    def _write(self, parts: Iterable[Bytes]) -> None:
        """All or nothing. If even the undoing fails, the next write tries it again first."""
        sink = self._sink
        if sink.end != self._sound_end:
            sink.truncate(self._sound_end)
        try:
            batch: list[Bytes] = []
            for part in parts:
                batch.append(part)
                if sum(map(len, batch)) >= _WRITE_SIZE:
                    sink.append(batch)
                    batch.clear()
            if batch:
                sink.append(batch)
        except BaseException as error:
            # Ctrl-C can land between a write and the count of it.
            if sink.end != self._sound_end or not isinstance(error, Exception):
                with contextlib.suppress(ArchiveIOError):
                    sink.truncate(self._sound_end)
            if isinstance(error, OSError) and not isinstance(error, ArchiveIOError):
                raise restate(error, "read back a temporary file", self.path) from error
            raise
        self._sound_end = sink.end

    def _repeated(self, staged: StagedArray) -> str | None:
        offset, self._repeat_at = self._repeat_at, 0
        if not offset or not isinstance(self._sink, LocalSink):
            return None
        header = format.parse_header(self._sink.read(offset, format.HEADER_SIZE), offset)
        if header is None or header.tag != staged.tag:
            return None
        self._repeat_at = offset + header.size
        key = Key(offset, header.size, staged.layout.rows, header.tag)
        return str(key) if is_sound(self._sink, key) else None


def refuse_remote_append(path: str) -> None:
    if is_remote(path):
        raise UnsupportedFormatError(
            f"{path}: an object in a store cannot be appended to. Write to a new path with mode='w' "
            "(overwrite=True in compute_and_store_features_batch), or to a local archive that you upload."
        )


def _resume_point(sink: LocalSink) -> int:
    """Where appending goes on. Only an unfinished record is dropped: damage may yet be repaired."""
    if scanning.is_unstarted(sink, sink.end):
        return 0
    if not scanning.has_file_header(sink):
        raise scanning.not_an_archive(sink.path)
    if scanning.ends_cleanly(sink, sink.end):
        return sink.end
    (last,) = deque(scanning.scan(sink), maxlen=1)
    if isinstance(last, scanning.Gap) and last.unfinished:
        _log.info("%s: dropping an unfinished record of %d bytes at its end.", sink.path, last.size)
        return last.offset
    return sink.end


_WRITERS: "weakref.WeakSet[ArchiveWriter]" = weakref.WeakSet()


def _close_inherited() -> None:
    for writer in list(_WRITERS):
        writer._lock, writer.closed = threading.Lock(), True
        writer._sink.abandon()


os.register_at_fork(after_in_child=_close_inherited)
