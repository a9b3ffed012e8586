"""Objects in stores, through fsspec: reads that retry what may pass, and uploads that appear whole.

One pooled client serves a whole bucket.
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
from ..plurals import counted
from ..redaction import safe_cause
from .files import MOST_IN_FLIGHT, Buffer, ReadableFile, restate
from .outages import current_budget
from .pool import POOL, Handle

#: The oldest fsspec that works. Earlier ones hand a forked child its parent's event loop, on which it waits for ever.
_OLDEST_FSSPEC = (2025, 3, 2)

#: The seconds to wait before each retry: a dropped connection is mended at once, and throttling within seconds.
RETRY_DELAYS = (0.2, 1.0, 4.0)
#: The time that a request has, besides as much as its bytes take on a very slow link.
REQUEST_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 100_000
#: Failures that no retry would mend.
_FINAL = (FileNotFoundError, PermissionError, IsADirectoryError)
#: The characters that are sent as they are spelt, with letters and digits. A signature covers the URL's own bytes.
_ALLOWED_IN_A_URL = "%/:?#[]@!$&'()*+,;="

#: The stages of an upload to S3, which takes 10,000 parts. Each stage's parts are twice the size of the last's.
STAGES = 10
PARTS_PER_STAGE = 1000
#: The size that parts may grow to, since a part is held in memory.
_LARGEST_PART = 1 << 30
_LARGEST_S3_OBJECT = 5 << 40

#: The bytes at an object's start that tell it from another writer's. They reach past an archive's first tag.
_START_SIZE = 256

#: The clients and uploads that a forked child inherited. It keeps them, since their finalisers would close or commit
#: the parent's connections.
_INHERITED: list[object] = []

_T = TypeVar("_T")


@contextlib.contextmanager
def open_remote(url: str) -> Iterator[ReadableFile]:
    """Gives the object as a file, for which it borrows the bucket's client until the block ends."""
    client = _borrow_client(url, reading=True)
    try:
        yield _RemoteFile(url, client.filesystem)
    finally:
        POOL.release(client)


class RemoteWritableFile:
    """A ``WritableFile`` that streams a new object, which takes its name only at ``close``.

    The store's client retries its parts.
    """

    scratch_folder: str | None = None

    def __init__(self, url: str) -> None:
        self.path = url
        self.end = 0
        self.capacity = sys.maxsize  # until the first append has shown the size of the store's parts
        client = _borrow_client(url, reading=False)
        self._filesystem, self._transaction_lock = client.filesystem, client.transaction_lock
        POOL.release(client)
        self._upload: Any = None
        self._discard_upload: weakref.finalize[Any, Any] | None = None
        #: Where each stage starts, and the size of its parts.
        self._stages: list[tuple[int, int]] = []
        self._given_up = self._keeps_others = False
        self._start = b""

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

    def keep_others(self) -> None:
        self._keeps_others = True

    def append(self, parts: Sequence[Buffer]) -> None:
        data = b"".join(parts)
        with self._uploading():
            if self._upload is None:
                self._open()
            while self._stages and self._stages[0][0] <= self.end:
                self._upload.blocksize = self._stages.pop(0)[1]
            self._upload.write(data)
        self.end += len(data)
        self._start += data[: _START_SIZE - len(self._start)]

    def truncate(self, size: int) -> None:
        if size != self.end:
            self.discard()

    def write_back(self) -> None:
        """Does nothing, since each part is sent as soon as it is full."""

    def sync(self) -> None:
        """Does nothing, since nothing can be read back."""

    def close(self, failed: bool) -> None:
        if failed:
            self.discard()
            return
        if self._keeps_others and self._is_taken():
            self.discard()
            raise ArchiveIOError(
                f"{self.path}: another writer stored it while this one had it open, so none of this one's arrays is "
                "stored. Give each job a path of its own, and write them again."
            )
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
        _INHERITED.append((self._upload, self._filesystem))
        self._let_go()

    def _is_taken(self) -> bool:
        """Returns whether the store shows another writer's object. One that writes in place shows this one's."""
        with contextlib.suppress(ArchiveIOError), open_remote(self.path) as there:
            return not self._start.startswith(there.read(0, _START_SIZE))
        return False

    def _let_go(self) -> None:
        if self._discard_upload:
            self._discard_upload.detach()
        self._upload = self._filesystem = None

    def _open(self) -> None:
        # Some stores hold a file back when they are in a transaction, and others when it says so itself.
        with self._transaction_lock, self._filesystem.transaction as transaction:
            self._upload = upload = self._filesystem.open(_without_wrappers(self.path), "wb")
            transaction.files.clear()
        if getattr(upload, "autocommit", False):
            upload.autocommit = False
        self._discard_upload = weakref.finalize(self, _discard, upload)  # also if nobody closes the writer
        if _is_s3(self.path):
            self._plan_stages(upload.blocksize, grow=not self._filesystem.fixed_upload_size)

    def _plan_stages(self, part: int, grow: bool) -> None:
        """Sets the stages, and the capacity that they give.

        No part but the last is under its stage's size, so a stage takes PARTS_PER_STAGE of them at most.
        """
        start = 0
        for _ in range(STAGES):
            self._stages.append((start, part))
            start += part * PARTS_PER_STAGE
            if grow and 2 * part <= _LARGEST_PART:
                part *= 2
        self.capacity = min(start, _LARGEST_S3_OBJECT)

    @contextlib.contextmanager
    def _uploading(self) -> Iterator[None]:
        """Gives up the upload if the block fails, and says that its arrays are lost."""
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


class _RemoteFile:
    """An object as a ``ReadableFile``."""

    def __init__(self, url: str, filesystem: Any) -> None:
        self.path = url
        self._name = _without_wrappers(url)
        self._is_wrapped = self._name != url
        if _is_http(url):
            self._name = urllib.parse.quote(self._name, _ALLOWED_IN_A_URL)
        self._filesystem = filesystem

    def size(self) -> int:
        return self._retrying(self._size, "find its size")

    def read(self, offset: int, count: int) -> bytes:
        if not count:
            return b""
        return self._retrying(lambda: self._range(offset, count), f"read at byte {offset}")

    def _retrying(self, request: Callable[[], _T], action: str) -> _T:
        """Makes the request until it succeeds, fails for good, or has used up its retries or the outage budget."""
        budget = current_budget()
        bucket = _bucket_of(self.path)
        delays = iter(RETRY_DELAYS)
        while not (failure := budget.earlier_failure(bucket, self.path)):
            started = time.monotonic()
            try:
                return request()
            except _FINAL as error:
                raise restate(error, action, self.path) from safe_cause(error)
            except Exception as error:  # every store's client has exceptions of its own
                delay = next(delays, None)
                if delay is None:
                    budget.give_up(self.path, error)
                budget.lose(bucket, started, time.monotonic() + (delay or 0), error)
            if delay and not budget.earlier_failure(bucket, self.path):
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
        stops_early = len(data) < count and offset + len(data) < self._size()
        if stops_early or len(data) > count:
            raise OSError(errno.EIO, f"the store sent {counted(len(data), 'byte[s]')} for a range of {count}")
        return data

    def _ask(self, method: str, count: int, **options: Any) -> Any:
        """Makes one request, for ``count`` bytes.

        A caching wrapper may fetch the whole object, so it has no deadline.
        """
        if not self._is_wrapped and self._filesystem.async_impl:
            options["timeout"] = REQUEST_SECONDS + count / _SLOWEST_BYTES_PER_SECOND
        try:
            return getattr(self._filesystem, method)(self._name, **options)
        except Exception as error:
            real_failure = _http_failure(error) if _is_http(self.path) else error
            if real_failure is not error:
                raise real_failure from None
            raise


def _http_failure(error: Exception) -> BaseException:
    """Returns the real failure. fsspec calls every failure of ``size`` a missing file, and keeps that as its cause."""
    failure = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    status = getattr(failure, "status", None)
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, f"HTTP status {status}")
    if status in (401, 403):
        return PermissionError(errno.EACCES, f"HTTP status {status}")
    return failure


class _Client(Handle):
    """The fsspec client of one bucket. With ``single_try``, which is for S3, it retries nothing itself."""

    def __init__(self, url: str, single_try: bool) -> None:
        #: The lock with which threads take turns to open a transaction, since one belongs to the whole client.
        self.transaction_lock = threading.Lock()
        try:
            import fsspec

            _check_fsspec(fsspec.__version__)
            unshared = {"skip_instance_cache": True, "use_listings_cache": False}
            # The store behind a wrapper gets only the options under its scheme. Without ``encoded``, yarl would spell
            # a signed query in its own way.
            scheme = _without_wrappers(url).partition(":")[0]
            of_store = unshared | ({"encoded": True} if _is_http(url) else {})
            self.filesystem = fsspec.core.url_to_fs(url, **unshared, **{scheme: of_store})[0]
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
        _INHERITED.append(self.filesystem)


def _borrow_client(url: str, reading: bool) -> _Client:
    """Returns the bucket's client. Give it back with ``POOL.release``.

    We retry reads ourselves, and the store's client retries uploads.
    """
    single_try = reading and _is_s3(url)
    name = _bucket_of(url) + (" single try" if single_try else "")
    client = POOL.borrow(name, identity=None)
    if isinstance(client, _Client):
        return client
    limit = POOL.make_room()
    return POOL.adopt(name, _Client(url, single_try), limit)


def _check_fsspec(version: str) -> None:
    """Raises ImportError for a version that would hang. The extras ask for a later one, but torch installs any."""
    numbers = tuple(map(int, re.findall(r"\d+", version)))
    if numbers < _OLDEST_FSSPEC:
        oldest = ".".join(map(str, _OLDEST_FSSPEC))
        raise ImportError(f"it needs fsspec {oldest} or later, and {version} is installed")


def _bucket_of(url: str) -> str:
    return re.sub(r"(://[^/]*).*", r"\1", url)


def _is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def _is_http(url: str) -> bool:
    return _without_wrappers(url).startswith(("http://", "https://"))


def _without_wrappers(url: str) -> str:
    """Returns the URL without what stands in front of it, such as ``simplecache::``."""
    return re.sub(r"^(\w+::)*", "", url)
