"""Which format a manifest's name promises."""

import os
import re
from pathlib import PurePath

from ..errors import ManifestError

_FORMATS = {".jsonl": "jsonl", ".json": "json", ".yaml": "yaml", ".yml": "yaml"}


def format_of(path: str) -> str | None:
    return _FORMATS.get(PurePath(path.lower().removesuffix(".gz")).suffix)


def without_ending(manifest: str) -> str:
    return os.path.splitext(re.sub(r"(?i)\.gz$", "", manifest))[0]


def checked_format(path: str) -> str:
    found = format_of(path)
    if found is None:
        raise ManifestError(f"{path}: a manifest's name must end in .jsonl, .json or .yaml, with or without .gz.")
    if "://" in path:
        raise ManifestError(f"{path}: a manifest must be a local file. Copy it to this machine.")
    return found
