"""Storage paths, which are local paths or fsspec URLs."""

import os
import re

from .format import SUFFIX

StrPath = str | os.PathLike[str]

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")


def is_remote(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None and not path.startswith("file://")


def local_path(path: str) -> str:
    return path.removeprefix("file://")


def archive_path(storage_path: StrPath) -> str:
    """Appends the suffix once, before a URL's query, and keeps any dotted part of the name."""
    path, query = _split_query(os.fspath(storage_path))
    path = path.rstrip("/") or path
    if os.path.basename(path) in ("", ".", ".."):
        path = os.path.abspath(path)
    return (path if path.endswith(SUFFIX) else path + SUFFIX) + query


def sibling_path(archive: str, label: str) -> str:
    path, query = _split_query(archive)
    return f"{path.removesuffix(SUFFIX)}-{label}{SUFFIX}{query}"


def names_folder(storage_path: StrPath) -> bool:
    path = os.fspath(storage_path)
    return not is_remote(path) and (path.endswith("/") or os.path.isdir(local_path(path)))


def _split_query(path: str) -> tuple[str, str]:
    """Outside HTTP, a name that ends in the suffix is whole: a question mark can be a part of it."""
    if not is_remote(path) or (path.endswith(SUFFIX) and not re.search("https?://", path)):
        return path, ""
    name, mark, query = path.partition("?")
    return name, mark + query
