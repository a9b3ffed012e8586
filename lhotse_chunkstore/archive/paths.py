"""The names of archives."""

import os
import re

from ..storage.locations import StrPath, locate
from .format import SUFFIX


def archive_path(storage_path: StrPath) -> str:
    """Appends the suffix once, before a URL's query, and keeps any dotted part of the name."""
    path, query = _split_query(os.fspath(storage_path))
    path = path.rstrip("/") or path
    if os.path.basename(path) in ("", ".", ".."):
        path = os.path.abspath(path)
    return (path if path.endswith(SUFFIX) else path + SUFFIX) + query


def existing_archive(storage_path: StrPath) -> str:
    """The path with the suffix that a writer would have added, unless it is plain that it is meant as given."""
    path = os.fspath(storage_path)
    suffixed = archive_path(path)
    if locate(path).is_file() or locate(suffixed).is_file() is False:
        return path
    return suffixed


def sibling_path(archive: str, label: str) -> str:
    path, query = _split_query(archive)
    return f"{path.removesuffix(SUFFIX)}-{label}{SUFFIX}{query}"


def _split_query(path: str) -> tuple[str, str]:
    """Outside HTTP, a name that ends in the suffix is whole: a question mark can be a part of it."""
    if path.endswith(SUFFIX) and not re.search("https?://", path):
        return path, ""
    return locate(path).split_query()
