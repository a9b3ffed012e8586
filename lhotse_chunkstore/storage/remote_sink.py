"""An upload to an object store as a ``Sink``."""

import contextlib
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import ArchiveIOError, MissingArchiveError
from ..redaction import safe_cause
from .clients import INHERITED, borrow_client, is_s3, without_wrappers
from .interfaces import Buffer
from .pool import POOL
from .remote_source import open_remote

#: S3 takes 10,000 parts. They are sent in stages, and each stage's are twice the size of the last's.
STAGES = 10
PARTS_PER_STAGE = 1000
#: A part is held in memory.
_LARGEST_PART = 1 << 30
_LARGEST_S3_OBJECT = 5 << 40


class RemoteSink:
    """Streams a new object, which takes its name only at ``close``. The store's client retries its parts."""

    scratch_folder: str | None = None

    def __init__(self, url: str) -> None:
        self.path = url
        self.end = 0
        self.capacity = sys.maxsize  # until the first append has shown the size of the store's parts
        client = borrow_client(url, reading=False)
        self._filesystem, self._transaction_lock = client.filesystem, client.transaction_lock
        POOL.release(client)
        self._upload: Any = None
        self._discard_upload: weakref.finalize[Any, Any] | None = None
        #: Where each stage starts, and the size of its parts.
        self._stages: list[tuple[int, int]] = []
        self._given_up = False

    def earlier_size(self) -> int | None:
        try:
            with open_remote(self.path) as earlier:
                return earlier.size()
        except MissingArchiveError:
            return 0
        except ArchiveIOError:  # such as with leave to write and not to read
            return None

    def read_back(self) -> None:
        return None

    def append(self, parts: Sequence[Buffer]) -> None:
        data = b"".join(parts)
        with self._uploading():
            if self._upload is None:
                self._open()
            while self._stages and self._stages[0][0] <= self.end:
                self._upload.blocksize = self._stages.pop(0)[1]
            self._upload.write(data)
        self.end += len(data)

    def truncate(self, size: int) -> None:
        if size != self.end:
            self.discard()

    def write_back(self) -> None:
        """Each part is sent as soon as it is full."""

    def sync(self) -> None:
        """Nothing can be read back, so nothing is owed."""

    def close(self, failed: bool) -> None:
        if failed:
            self.discard()
            return
        with self._uploading():
            self._upload.close()
            if hasattr(self._upload, "commit"):
                self._upload.commit()
        self._let_go()

    def discard(self) -> None:
        """Gives up the upload, and leaves any earlier object as it was."""
        self._given_up = True
        if self._discard_upload:
            self._discard_upload()
        self._let_go()

    def abandon(self) -> None:
        INHERITED.append((self._upload, self._filesystem))
        self._let_go()

    def _let_go(self) -> None:
        if self._discard_upload:
            self._discard_upload.detach()
        self._upload = self._filesystem = None

    def _open(self) -> None:
        # Some stores hold a file back when they are in a transaction, and others when it says so itself.
        with self._transaction_lock, self._filesystem.transaction as transaction:
            self._upload = upload = self._filesystem.open(without_wrappers(self.path), "wb")
            transaction.files.clear()
        if getattr(upload, "autocommit", False):
            upload.autocommit = False
        self._discard_upload = weakref.finalize(self, _discard, upload)  # also if nobody closes the writer
        if is_s3(self.path):
            self._plan_stages(upload.blocksize, grow=not getattr(self._filesystem, "fixed_upload_size", False))

    def _plan_stages(self, part: int, grow: bool) -> None:
        """No part but the last is under its stage's size, so a stage takes PARTS_PER_STAGE of them at most."""
        start = 0
        for _ in range(STAGES):
            self._stages.append((start, part))
            start += part * PARTS_PER_STAGE
            if grow and 2 * part <= _LARGEST_PART:
                part *= 2
        self.capacity = min(start, _LARGEST_S3_OBJECT)

    @contextlib.contextmanager
    def _uploading(self) -> Iterator[None]:
        lost = "None of its arrays is stored. Check the store and the access to it, then write them again."
        if self._given_up:
            raise ArchiveIOError(f"{self.path}: the upload was given up after a failure. {lost}")
        try:
            yield
        except BaseException as error:
            self.discard()
            if not isinstance(error, Exception):
                raise
            raise ArchiveIOError(f"{self.path}: the upload failed ({error!r}). {lost}") from safe_cause(error)


def _discard(upload: Any) -> None:
    with contextlib.suppress(Exception):
        upload.discard()
    with contextlib.suppress(Exception):
        upload.closed = True  # or its finaliser would send the rest
