"""Which format a manifest's name promises.

What a manifest may hold. Each limit is far above what Lhotse writes, and bounds the memory that one cut takes.

Why a line of a manifest, or a whole manifest, cannot be used.
"""

import os
import re
from pathlib import PurePath
from typing import Any

from ..errors import ManifestError
from ..failures import Failure, Problem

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


#: Characters in one cut. Ten hours with word and phone alignments have about half as many.
LONGEST_ITEM = 1 << 26
#: Lists and objects in one cut, each of which takes 100 bytes or more. Those ten hours have half a million.
MOST_CONTAINERS = 2_000_000
#: A mix inside a mix adds three levels. Python's own parsers fail near 1,000.
DEEPEST_NESTING = 200
#: Bytes of a file that is one document, after gunzip. Lhotse needs ten times that in memory, or a hundred for YAML.
LARGEST_FILE = {"json": 1 << 31, "yaml": 1 << 28}
#: How many times larger aliases may make a YAML file.
LARGEST_EXPANSION = 100

TOO_LONG = (
    f"it is over the limit of {LONGEST_ITEM:,} characters for one cut. Check that the file is a manifest, and that "
    "each line of a .jsonl holds one cut"
)
TOO_MANY = f"it is over the limit of {MOST_CONTAINERS:,} lists and objects for one cut. Split the cut"
TOO_DEEP = f"it is nested over the limit of {DEEPEST_NESTING} levels. Flatten its custom fields"
NO_MEMORY = "there is not enough memory to read it. Allow the job more, or split the cut"


def is_too_deep(item: Any) -> bool:
    level = [item]
    for _ in range(DEEPEST_NESTING + 1):
        level = [node for node in level if type(node) in (dict, list)]
        if not level:
            return False
        level = [child for node in level for child in (node.values() if type(node) is dict else node)]
    return True


NOT_UTF8 = "it is not UTF-8 text. Convert the file, with iconv for example"
#: What ``errors="surrogateescape"`` turns bytes into.
_UNDECODED = re.compile("[\udc80-\udcff]")


def bad_line(text: str) -> Problem:
    return Problem(Failure.BAD_LINE, text)


class NotAList(ManifestError):
    """A JSON or YAML file that holds something else, such as settings."""


class CutOff(ManifestError):
    """A gzip file that ends too early. What was read before this is whole."""


def first_undecoded(text: str) -> int | None:
    """Where the text has a byte that was not UTF-8."""
    found = None if text.isascii() else _UNDECODED.search(text)
    return found.start() if found else None
