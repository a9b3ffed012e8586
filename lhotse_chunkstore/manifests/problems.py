"""Why a line of a manifest, or a whole manifest, cannot be used."""

import re
from enum import Enum, auto
from typing import NamedTuple

from ..errors import ManifestError
from ..redaction import redact

NOT_UTF8 = "it is not UTF-8 text. Convert the file, with iconv for example"
#: What ``errors="surrogateescape"`` turns bytes into.
_UNDECODED = re.compile("[\udc80-\udcff]")


class Fault(Enum):
    """What stands between one line of a manifest and its arrays."""

    #: The line cannot be parsed, or is over a limit.
    BAD_LINE = auto()
    #: It parses, but to something with no fields, such as a number.
    NOT_A_CUT = auto()
    #: Its storage fields cannot be followed.
    BAD_REFERENCE = auto()
    #: They lead to a file that does not exist.
    SOURCE_GONE = auto()
    #: They lead to something that cannot be read or used, for any other reason.
    SOURCE_UNREADABLE = auto()


class Problem(NamedTuple):
    """It concerns one line, and the others can still be used. ``text`` gives cause and remedy, with no full stop."""

    fault: Fault
    text: str

    def __str__(self) -> str:
        return redact(self.text)


def bad_line(text: str) -> Problem:
    return Problem(Fault.BAD_LINE, text)


class NotAList(ManifestError):
    """A JSON or YAML file that holds something else, such as settings."""


class CutOff(ManifestError):
    """A gzip file that ends too early. What was read before this is whole."""


def name_line(path: str, line: int, label: str = "") -> str:
    """How a message starts when it is about one line of a manifest."""
    return f"{path}, line {line}" + (f", cut {label!r}" if label else "")


def first_undecoded(text: str) -> int | None:
    """Where the text has a byte that was not UTF-8."""
    found = None if text.isascii() else _UNDECODED.search(text)
    return found.start() if found else None
