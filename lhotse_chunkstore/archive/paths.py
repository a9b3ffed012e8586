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
    """Appends the suffix once, and keeps any dotted part of the name."""
    path = os.fspath(storage_path)
    path = path.rstrip("/") or path
    if os.path.basename(path) in ("", ".", ".."):
        path = os.path.abspath(path)
    return path if path.endswith(SUFFIX) else path + SUFFIX
