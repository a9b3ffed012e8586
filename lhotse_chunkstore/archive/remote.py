"""Archives in object stores, through fsspec. One pooled client serves a whole bucket."""

import contextlib
import errno
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..codec.frames import Bytes
from ..errors import ArchiveIOError, UnsupportedFormatError
from .oserrors import restate
from .pool import POOL, Handle

_T = TypeVar("_T")

#: Seconds to wait before each retry.
RETRY_DELAYS = (0.1, 0.5, 2.0)

#: What a forked child inherited. Their finalisers would close or commit the parent's connections.
_INHERITED: list[object] = []


class _Client(Handle):
    def __init__(self, url: str) -> None:
        try:
            import fsspec

            self.filesystem = fsspec.core.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:
            raise UnsupportedFormatError(
                f"{url}: cannot use this URL ({error}). Install lhotse-chunkstore[s3] for S3, or "
                "lhotse-chunkstore[remote] and the store's fsspec package."
            ) from error
        except Exception as error:
            raise restate(error, "connect", url) from error

    def close(self) -> None:
        self.filesystem = None  # fsspec closes a client's connections when it is collected

    def abandon(self) -> None:
        _INHERITED.append(self.filesystem)


def _borrow_client(url: str) -> _Client:
    bucket = re.sub(r"(://[^/]*).*", r"\1", url)
    client = POOL.borrow(bucket, None)
    if isinstance(client, _Client):
        return client
    limit = POOL.make_room()
    return POOL.adopt(bucket, _Client(url), limit)


def _plain(url: str) -> str:
    """The URL without the wrappers in front of it, such as ``simplecache::``."""
    return re.sub(r"^(\w+::)*", "", url)


def _retrying(request: Callable[[], _T], action: str, url: str) -> _T:
    delays = iter(RETRY_DELAYS)
    while True:
        try:
            return request()
        except Exception as error:  # every store's client has exceptions of its own
            final = isinstance(error, (FileNotFoundError, PermissionError, IsADirectoryError, ArchiveIOError))
            delay = next(delays, None)
            if final or delay is None:
                raise restate(error, action, url) from error
            time.sleep(delay)


class _RemoteFile:
    def __init__(self, url: str, filesystem: Any) -> None:
        self.path, self._name, self._filesystem = url, _plain(url), filesystem

    def size(self) -> int:
        return _retrying(lambda: int(self._filesystem.size(self._name)), "find its size", self.path)

    def read(self, offset: int, count: int) -> bytes:
        return _retrying(lambda: self._request(offset, count), f"read at byte {offset}", self.path) if count else b""

    def _request(self, offset: int, count: int) -> bytes:
        try:
            data = bytes(self._filesystem.cat_file(self._name, start=offset, end=offset + count))
        except (FileNotFoundError, PermissionError):
            raise
        except Exception:
            if offset >= self._filesystem.size(self._name):  # stores refuse a range after the end
                return b""
            raise
        if len(data) > count or (len(data) < count and offset + len(data) < self._filesystem.size(self._name)):
            raise OSError(errno.EIO, f"the store sent {len(data)} bytes for a range of {count}")
        return data


@contextlib.contextmanager
def open_remote(url: str) -> Iterator[_RemoteFile]:
    client = _borrow_client(url)
    try:
        yield _RemoteFile(url, client.filesystem)
    finally:
        POOL.release(client)


class RemoteSink:
    """Streams a new object, which takes its name only at ``close``. The store's client retries its parts."""

    def __init__(self, url: str) -> None:
        self.path, self.end = url, 0
        client = _borrow_client(url)
        self._filesystem = client.filesystem
        POOL.release(client)
        self._upload: Any = None
        self._given_up = False

    def append(self, parts: Sequence[Bytes]) -> None:
        data = b"".join(parts)
        with self._uploading():
            if self._upload is None:
                self._upload = self._filesystem.open(_plain(self.path), "wb", autocommit=False)
                with contextlib.suppress(AttributeError, ValueError):  # or the client would keep it for ever
                    self._filesystem.transaction.files.remove(self._upload)
            self._upload.write(data)
        self.end += len(data)

    def truncate(self, size: int) -> None:
        if size != self.end:
            self.discard()

    def close(self) -> None:
        with self._uploading():
            self._upload.close()
            if hasattr(self._upload, "commit"):
                self._upload.commit()
        self._upload = self._filesystem = None

    def discard(self) -> None:
        """Gives up the upload, and leaves any earlier object as it was."""
        upload, self._upload, self._given_up = self._upload, None, True
        with contextlib.suppress(Exception):
            upload.discard()
        with contextlib.suppress(Exception):
            upload.closed = True  # or its finaliser would send the rest

    def abandon(self) -> None:
        _INHERITED.append((self._upload, self._filesystem))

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
            raise ArchiveIOError(f"{self.path}: the upload failed ({error!r}). {lost}") from error
