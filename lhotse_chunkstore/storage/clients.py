"""The fsspec clients of object stores. One pooled client serves a whole bucket."""

import re
import threading

from ..errors import UnsupportedFormatError
from ..redaction import safe_cause
from .interfaces import MOST_IN_FLIGHT
from .oserrors import restate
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
