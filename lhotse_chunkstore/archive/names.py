"""The names of archives, and of the extractor's settings beside them."""

import os
import re

from ..storage.locations import StrPath, locate
from .format import SUFFIX

#: The number of hex digits after the "x" in the id of some settings. Their file and their archives have that id in
#: their names.
SETTINGS_ID_DIGITS = 10
_SETTINGS_ID = f"x[0-9a-f]{{{SETTINGS_ID_DIGITS}}}"
_LAST_SETTINGS_ID = re.compile(rf".*-({_SETTINGS_ID})[-.][^/]*")
#: The most bytes that a file of settings may have. Those of ``Fbank`` take under 500.
LARGEST_SETTINGS_FILE = 1 << 16


def archive_path(storage_path: StrPath) -> str:
    """Returns the path that a writer uses. It gets the suffix once, before a URL's query, and keeps any dotted part."""
    path, query = _split_query(os.fspath(storage_path))
    path = path.rstrip("/") or path
    if os.path.basename(path) in ("", ".", ".."):
        path = os.path.abspath(path)
    return (path if path.endswith(SUFFIX) else path + SUFFIX) + query


def existing_archive(storage_path: StrPath) -> str:
    """Returns the path with the suffix that a writer would have added, unless it is plainly meant as given."""
    path = os.fspath(storage_path)
    suffixed = archive_path(path)
    if locate(path).is_file() or locate(suffixed).is_file() is False:
        return path
    return suffixed


def sibling_path(archive: str, label: str) -> str:
    """Returns the path of ``NAME-LABEL.lcs``, beside the archive ``NAME.lcs``."""
    path, query = _split_query(archive)
    return f"{path.removesuffix(SUFFIX)}-{label}{SUFFIX}{query}"


def settings_file_name(settings_id: str) -> str:
    return f"extractor-{settings_id}.yaml"


def settings_id_in(path: str) -> str:
    """Returns the id in the name of an archive that ``extract`` wrote, or of its file of settings.

    It is empty for any other path.
    """
    found = _LAST_SETTINGS_ID.fullmatch(path)
    return found[1] if found else ""


def is_settings_file(path: str) -> bool:
    return os.path.basename(path) == settings_file_name(settings_id_in(path))


def _split_query(path: str) -> tuple[str, str]:
    """Returns the path before its query, and the query.

    Outside HTTP, a name that ends in the suffix is whole: a question mark can be a part of it.
    """
    if path.endswith(SUFFIX) and not re.search("https?://", path):
        return path, ""
    return locate(path).split_query()
