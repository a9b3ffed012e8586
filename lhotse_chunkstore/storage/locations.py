"""Storage paths: what each stands for, and how it gets another prefix.

This is the one module that tells a local path from an fsspec URL. Prefixes change for ``relocate``, and for reads under
``LHOTSE_CHUNKSTORE_PATH_MAP``.
"""

import functools
import os
import re
from contextlib import AbstractContextManager
from typing import Protocol

from ..errors import ChunkStoreError
from .files import PATH_MAP_VARIABLE, ReadableFile, WritableFile
from .local import LocalWritableFile, open_local, start_reading
from .remote import RemoteWritableFile, open_remote

StrPath = str | os.PathLike[str]

#: A scheme, perhaps behind fsspec's wrappers, as in ``simplecache::s3://``.
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
#: What separates the entries of the path map. A colon does only before an absolute path, since URLs have colons too.
_SEPARATOR = re.compile(r"[,;]|:(?=/[^/])")


class Location(Protocol):
    """The place that a storage path stands for. Only the two ``open`` methods may reach the network."""

    #: The name that the operating system knows it by. None if it is not on a mounted filesystem.
    mounted_path: str | None
    #: Whether a file here can be added to later, and read while it is written. An object appears whole, at its close.
    appendable: bool

    def open_for_reading(self) -> AbstractContextManager[ReadableFile]: ...

    def open_for_writing(self) -> WritableFile: ...

    def expect_read(self, offset: int, count: int) -> None:
        """Hints that the disk may start on these bytes. It promises nothing, and never fails."""

    def canonical(self) -> str:
        """Returns the one spelling of the file's path, which holds in any working directory."""

    def normalised(self) -> str:
        """Returns the path without needless dots and slashes. Links stay, and so does a relative path."""

    def is_relative(self) -> bool: ...

    def is_file(self) -> bool | None:
        """Returns whether a file is there, or None if only a request would tell."""

    def split_query(self) -> tuple[str, str]:
        """Returns the path before its question mark, and the rest. A local path has no query."""


@functools.lru_cache(256)  # every read asks
def locate(path: str) -> Location:
    """Returns the location of a local path or an fsspec URL, without any I/O."""
    is_url = "://" in path and _URL.match(path) and not path.startswith("file://")
    return _Url(path) if is_url else _LocalPath(path)


def open_for_reading(path: str) -> AbstractContextManager[ReadableFile]:
    """Borrows the file's handle from the pool for a ``with`` block, which must not span a ``yield``."""
    return locate(path).open_for_reading()


class FileByPath:
    """A ``ReadableFile`` that borrows a handle for each call, and so can be kept for any length of time."""

    def __init__(self, path: str) -> None:
        self.path = path

    def size(self) -> int:
        with open_for_reading(self.path) as file:
            return file.size()

    def read(self, offset: int, count: int) -> bytes:
        with open_for_reading(self.path) as file:
            return file.read(offset, count)


def path_to_read(path: str) -> str:
    """Returns where the user wants ``path`` read from. Apply it once, and never in code that writes or deletes."""
    setting = os.environ.get(PATH_MAP_VARIABLE)
    return _mapped(path, setting) if setting and path else path


def with_new_prefix(path: str, old: str, new: str) -> str | None:
    """Returns the path with ``new`` in place of its prefix ``old``, or None if it has no such prefix.

    A prefix matches whole parts of the path, and "." matches every relative one.
    """
    is_relative = locate(path).is_relative()
    path, old = locate(path).normalised(), locate(old).normalised()
    if old == ".":
        return os.path.join(new, path) if is_relative else None
    if path == old.rstrip("/"):
        return new
    prefix = old.rstrip("/") + "/"
    return os.path.join(new, path.removeprefix(prefix)) if path.startswith(prefix) else None


class _LocalPath:
    appendable = True

    def __init__(self, path: str) -> None:
        self._given = path
        self._path = path.removeprefix("file://")
        self.mounted_path: str | None = self._path

    def open_for_reading(self) -> AbstractContextManager[ReadableFile]:
        return open_local(self._path)

    def open_for_writing(self) -> WritableFile:
        return LocalWritableFile(self._path)

    def expect_read(self, offset: int, count: int) -> None:
        start_reading(self._path, offset, count)

    def canonical(self) -> str:
        return os.path.realpath(self._path)

    def normalised(self) -> str:
        return os.path.normpath(self._given)

    def is_relative(self) -> bool:
        return not os.path.isabs(self._path)

    def is_file(self) -> bool:
        return os.path.isfile(self._path)

    def split_query(self) -> tuple[str, str]:
        return self._given, ""


class _Url:
    appendable = False
    mounted_path: str | None = None

    def __init__(self, url: str) -> None:
        self._url = url

    def open_for_reading(self) -> AbstractContextManager[ReadableFile]:
        return open_remote(self._url)

    def open_for_writing(self) -> WritableFile:
        return RemoteWritableFile(self._url)

    def expect_read(self, offset: int, count: int) -> None:
        pass

    def canonical(self) -> str:
        return self._url

    def normalised(self) -> str:
        return self._url

    def is_relative(self) -> bool:
        return False

    def is_file(self) -> None:
        return None

    def split_query(self) -> tuple[str, str]:
        name, mark, query = self._url.partition("?")
        return name, mark + query


@functools.lru_cache(256)  # every read asks
def _mapped(path: str, setting: str) -> str:
    if path.rstrip().endswith("|"):  # a command, in Kaldi's notation
        return path
    for old, new in _pairs(setting):
        if mapped := with_new_prefix(_plain(path), _plain(old), new):
            return mapped
    return path


def _plain(path: str) -> str:
    """Returns the path without ``file://``."""
    return locate(path).mounted_path or path


@functools.lru_cache(1)
def _pairs(setting: str) -> list[tuple[str, str]]:
    """Returns the old and the new prefix of each entry of the path map, with the longest old prefix first."""
    pairs = []
    for entry in filter(str.strip, _SEPARATOR.split(setting)):
        prefixes = [prefix.strip() for prefix in entry.split("=")]
        if len(prefixes) != 2 or not all(prefixes):
            raise ChunkStoreError(
                f"{PATH_MAP_VARIABLE} has the entry {entry!r}, which is not OLD=NEW. Give two prefixes with one '=' "
                "between them, and put commas between the entries."
            )
        pairs.append((prefixes[0], prefixes[1]))
    return sorted(pairs, key=lambda pair: len(locate(_plain(pair[0])).normalised()), reverse=True)
