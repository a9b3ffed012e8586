"""An object in a store as a ``Source``, which retries what may pass."""

import contextlib
import errno
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..redaction import safe_cause
from .clients import borrow_client, bucket_of, is_http, without_wrappers
from .interfaces import Source
from .oserrors import restate
from .patience import current_patience
from .pool import POOL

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
        patience = current_patience()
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
def open_remote(url: str) -> Iterator[Source]:
    client = borrow_client(url, reading=True)
    try:
        yield _RemoteFile(url, client.filesystem)
    finally:
        POOL.release(client)
