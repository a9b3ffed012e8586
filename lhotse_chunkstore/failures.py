"""Why an array, or a line of a manifest, cannot be used.

``Failure`` is the one enum for that. The loader's causes and the kinds of ``verify``'s findings are tables over it.
"""

import importlib.util
from enum import Enum, auto
from typing import NamedTuple

from .errors import ArchiveIOError, ChunkStoreError, UnsupportedFormatError, UpgradeNeededError, own_words
from .redaction import redact


class Failure(Enum):
    """The kinds of thing that can stand between a cut and its array."""

    #: There is no such file.
    MISSING = auto()
    #: The system failed to read it, or it cannot be used for a reason that has no kind of its own.
    UNREADABLE = auto()
    #: The file ends before the array does.
    TRUNCATED = auto()
    #: The file does not hold the key.
    STALE = auto()
    #: The file is not one of its backend's.
    UNSUPPORTED = auto()
    #: Its bytes have changed, or it has values that its type cannot have.
    CORRUPT = auto()
    #: It has another shape than the manifest declares, or the cut lies outside it.
    MISMATCHED = auto()
    #: The manifest's line cannot be parsed, or is over a limit.
    BAD_LINE = auto()
    #: The line parses, but to something that is not a cut, such as a number.
    NOT_A_CUT = auto()
    #: The line's storage fields cannot be followed.
    BAD_REFERENCE = auto()


class Problem(NamedTuple):
    """A failure of one array or one line, which leaves the others usable."""

    failure: Failure
    #: The cause and the remedy, with no full stop.
    text: str

    def __str__(self) -> str:
        return redact(self.text)


class Damage(Exception):
    """Carries the ``problem`` that ``check`` found out of a read that is under way."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.problem = problem


def failure_of(error: Exception) -> Failure:
    """Returns what an error in reading says of the array. One that says nothing against the data is raised."""
    raise_unless_about_the_data(error)
    if isinstance(error, Damage):
        return error.problem.failure
    if isinstance(error, FileNotFoundError):
        return Failure.MISSING
    if isinstance(error, EOFError):
        return Failure.TRUNCATED
    if isinstance(error, KeyError):
        return Failure.STALE
    if isinstance(error, UnsupportedFormatError):
        return Failure.UNSUPPORTED
    # An OSError with no errno is a library's verdict on the bytes, as from HDF5, and not the system's.
    from_system = isinstance(error, ArchiveIOError) or (isinstance(error, OSError) and error.errno)
    return Failure.UNREADABLE if from_system else Failure.CORRUPT


def raise_unless_about_the_data(error: Exception) -> None:
    """Raises for a missing package, a wrong setting, a lack of memory, or a record that needs a later release."""
    if isinstance(error, (MemoryError, UpgradeNeededError)) or type(error) is ChunkStoreError:
        raise error
    if isinstance(error, ChunkStoreError):
        if isinstance(error.__cause__, ImportError):
            raise error
    elif isinstance(error, ImportError) or "Please install torchaudio" in own_words(error):  # Lhotse's RuntimeError
        raise ChunkStoreError(f"A package is missing: {own_words(error).strip().rstrip('.')}. Install it.") from error
    # Lhotse gives this advice for any failure at a URL, and it holds only if the package really is missing.
    elif "pip install smart_open" in str(error) and not importlib.util.find_spec("smart_open"):
        raise ChunkStoreError(
            "A package is missing: Lhotse reads URLs with it. Run `pip install smart_open`."
        ) from None
