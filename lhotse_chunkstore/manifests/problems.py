"""The ways in which reading a manifest goes wrong."""

import re

from ..errors import ManifestError

NOT_UTF8 = "it is not UTF-8 text. Convert the file, with iconv for example"
NOT_A_CUT = "it is not a cut: no fields"
_UNDECODED = re.compile("[\udc80-\udcff]")


class BadItem(Exception):
    """Stands in for one item, and the rest can still be read. The message says why it cannot."""


class NotAList(ManifestError):
    """A JSON or YAML file that holds something else, such as settings."""


class CutOff(ManifestError):
    """A gzip file that ends too early. What was read before this is whole."""


def place(path: str, line: int, label: str = "") -> str:
    return f"{path}, line {line}" + (f", cut {label!r}" if label else "")


def first_undecoded(text: str) -> int | None:
    """Where the text has a byte that was not UTF-8."""
    found = None if text.isascii() else _UNDECODED.search(text)
    return found.start() if found else None
