"""The fsspec clients of object stores. One pooled client serves a whole bucket.

An object in a store as a ``Source``, which retries what may pass.

An upload to an object store as a ``Sink``.
"""

import contextlib
import errno
import re
import sys
import threading
import time
import urllib.parse
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..errors import ArchiveIOError, MissingArchiveError, UnsupportedFormatError
from ..redaction import safe_cause
from .files import MOST_IN_FLIGHT, Buffer, ReadableFile, restate
from .outages import current_budget
from .pool import POOL, Handle

#: What a forked child inherited. Their finalisers would close or commit the parent's connections.
INHERITED: list[object] = []


class Client(Handle):
    def __init__(self, url: str, single_try: bool) -> None:
        #: A transaction belongs to the whole client, so threads take turns to open one.
        self.transaction_lock = threading.Lock()
        try:
            import fsspec

            _forget_dead_loop()
            options: dict[str, object] = {"skip_instance_cache": True, "use_listings_cache": False}
            if is_http(url):  # or yarl would spell a signed query in its own way
                options[without_wrappers(url).partition(":")[0]] = {"encoded": True}
            self.filesystem = fsspec.core.url_to_fs(url, **options)[0]
        except (ImportError, ValueError) as error:
            raise UnsupportedFormatError(
                f"{url}: cannot use this URL ({error}). Install lhotse-chunkstore[s3] for S3, or "
                "lhotse-chunkstore[remote] and the store's fsspec package."
            ) from error
        except Exception as error:
            raise restate(error, "connect", url) from safe_cause(error)
        if single_try:
            # s3fs retries, and so does botocore beneath it. The session is not made until the first request.
            self.filesystem.retries = 1
            self.filesystem.config_kwargs = {
                "max_pool_connections": MOST_IN_FLIGHT,  # botocore's own default is 10
                **self.filesystem.config_kwargs,
                "retries": {"total_max_attempts": 1},
            }

    def close(self) -> None:
        self.filesystem = None  # fsspec closes a client's connections when it is collected

    def abandon(self) -> None:
        INHERITED.append(self.filesystem)


def borrow_client(url: str, reading: bool) -> Client:
    """Give it back with ``POOL.release``. We retry reads ourselves, and the store's client retries uploads."""
    single_try = reading and is_s3(url)
    name = bucket_of(url) + (" single try" if single_try else "")
    client = POOL.borrow(name, identity=None)
    if isinstance(client, Client):
        return client
    limit = POOL.make_room()
    return POOL.adopt(name, Client(url, single_try), limit)


def bucket_of(url: str) -> str:
    return re.sub(r"(://[^/]*).*", r"\1", url)


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def is_http(url: str) -> bool:
    return without_wrappers(url).startswith(("http://", "https://"))


def without_wrappers(url: str) -> str:
    """Drops what stands in front of the URL, such as ``simplecache::``."""
    return re.sub(r"^(\w+::)*", "", url)


def _forget_dead_loop() -> None:
    """Before 2025.3.2, fsspec hands a forked child its parent's event loop, whose thread does not exist there.

    The extras ask for a later one, but torch installs fsspec too, and takes any.
    """
    from fsspec import asyn

    thread = asyn.iothread[0]
    if thread is not None and not thread.is_alive():
        INHERITED.append(asyn.loop[0])
        asyn.reset_lock()


_T = TypeVar("_T")

#: Seconds to wait before each retry: a dropped connection is mended at once, and throttling within seconds.
RETRY_DELAYS = (0.2, 1.0, 4.0)
#: A request has this long, and as much more as its bytes take on a very slow link.
REQUEST_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 100_000

#: With letters and digits, these are sent as they are spelt, since a signature covers the URL's own bytes.
_ALLOWED_IN_A_URL = "%/:?#[]@!$&'()*+,;="

#: Failures that no retry would mend.
_FINAL = (FileNotFoundError, PermissionError, IsADirectoryError)


class _RemoteFile:
    def __init__(self, url: str, filesystem: Any) -> None:
        self.path = url
        self._name = without_wrappers(url)
        self._is_wrapped = self._name != url
        if is_http(url):
            self._name = urllib.parse.quote(self._name, _ALLOWED_IN_A_URL)
        self._filesystem = filesystem

    def size(self) -> int:
        return self._retrying(self._size, "find its size")

    def read(self, offset: int, count: int) -> bytes:
        if not count:
            return b""
        return self._retrying(lambda: self._range(offset, count), f"read at byte {offset}")

    def _retrying(self, request: Callable[[], _T], action: str) -> _T:
        patience = current_budget()
        bucket = bucket_of(self.path)
        delays = iter(RETRY_DELAYS)
        while not (failure := patience.earlier_failure(bucket, self.path)):
            started = time.monotonic()
            try:
                return request()
            except _FINAL as error:
                raise restate(error, action, self.path) from safe_cause(error)
            except Exception as error:  # every store's client has exceptions of its own
                delay = next(delays, None)
                if delay is None:
                    patience.give_up(self.path, error)
                patience.lose(bucket, started, time.monotonic() + (delay or 0), error)
            if delay and not patience.earlier_failure(bucket, self.path):
                time.sleep(delay)
        raise restate(failure, action, self.path) from safe_cause(failure)

    def _size(self) -> int:
        size = self._ask("size", 0)
        if size is None:
            raise OSError(errno.EIO, "the server does not give the object's size")
        return int(size)

    def _range(self, offset: int, count: int) -> bytes:
        try:
            data = bytes(self._ask("cat_file", count, start=offset, end=offset + count))
        except Exception as error:
            # Stores refuse a range after the end, each in its own words.
            refused = getattr(error, "status", None) == 416 or "range" in str(error).lower()
            if refused and not isinstance(error, _FINAL) and offset >= self._size():
                return b""
            raise
        if len(data) > count or (len(data) < count and offset + len(data) < self._size()):
            raise OSError(errno.EIO, f"the store sent {len(data)} bytes for a range of {count}")
        return data

    def _ask(self, method: str, count: int, **options: Any) -> Any:
        """One request, for ``count`` bytes. A caching wrapper may fetch the whole object, so it has no deadline."""
        if not self._is_wrapped and self._filesystem.async_impl:
            options["timeout"] = REQUEST_SECONDS + count / _SLOWEST_BYTES_PER_SECOND
        try:
            return getattr(self._filesystem, method)(self._name, **options)
        except Exception as error:
            real_failure = _http_failure(error) if is_http(self.path) else error
            if real_failure is not error:
                raise real_failure from None
            raise


def _http_failure(error: Exception) -> BaseException:
    """fsspec calls every failure of ``size`` a missing file, and keeps the real one as its cause."""
    failure = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    status = getattr(failure, "status", None)
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, f"HTTP status {status}")
    if status in (401, 403):
        return PermissionError(errno.EACCES, f"HTTP status {status}")
    return failure


@contextlib.contextmanager
def open_remote(url: str) -> Iterator[ReadableFile]:
    client = borrow_client(url, reading=True)
    try:
        yield _RemoteFile(url, client.filesystem)
    finally:
        POOL.release(client)


#: S3 takes 10,000 parts. They are sent in stages, and each stage's are twice the size of the last's.
STAGES = 10
PARTS_PER_STAGE = 1000
#: A part is held in memory.
_LARGEST_PART = 1 << 30
_LARGEST_S3_OBJECT = 5 << 40


class RemoteWritableFile:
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
