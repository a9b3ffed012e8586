"""The formats of manifests: the one that a file's name promises, and the errors for a file that is not in it."""

import os
import re
from pathlib import PurePath

from ..errors import ManifestError

#: The format for each ending of a name, which ".gz" may follow.
_FORMATS = {".jsonl": "jsonl", ".json": "json", ".yaml": "yaml", ".yml": "yaml"}


def format_of(path: str) -> str | None:
    """Returns "jsonl", "json" or "yaml", by the file's name, or None if that is not a manifest's."""
    return _FORMATS.get(PurePath(path.lower().removesuffix(".gz")).suffix)


def checked_format(path: str) -> str:
    """Returns the format of a manifest. Raises ManifestError for another file's name, or a URL."""
    found = format_of(path)
    if found is None:
        raise ManifestError(f"{path}: a manifest's name must end in .jsonl, .json or .yaml, with or without .gz.")
    if "://" in path:
        raise ManifestError(f"{path}: a manifest must be a local file. Copy it to this machine.")
    return found


def without_ending(manifest: str) -> str:
    """Returns a manifest's path without its format's ending and ".gz"."""
    return os.path.splitext(re.sub(r"(?i)\.gz$", "", manifest))[0]


class NotAList(ManifestError):
    """The error for a JSON or YAML file that holds something other than a list, such as settings."""


class CutOff(ManifestError):
    """The error for a file that ends inside its gzip stream or a character. The items read before it are whole."""


class NotUtf8(ManifestError):
    """The error for a file that is not UTF-8 text. Nothing can be said of what it holds."""
