"""The package's errors and its warning, and two helpers for errors that are caught.

Lhotse re-raises an error as ``type(e)(message)``, so each takes one string.
"""

from .redaction import redact


class ChunkStoreError(Exception):
    """The base of every error below. Its message holds no password or signature from a URL."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))

    def __str__(self) -> str:
        # KeyError would quote the message, and OSError would drop it once errno is set.
        return Exception.__str__(self)


class CorruptArchiveError(ChunkStoreError, ValueError):
    """Stored bytes have changed."""


class TruncatedArchiveError(ChunkStoreError, EOFError, ValueError):
    """The archive ends before the array does."""


class StaleKeyError(ChunkStoreError, KeyError):
    """The key is malformed, or the archive does not hold the array that it names."""


class UnsupportedFormatError(ChunkStoreError, ValueError):
    """The file is not an archive, needs a newer release, or cannot be used in this way."""


class UpgradeNeededError(UnsupportedFormatError):
    """The bytes are intact, and a later release wrote them. This private class keeps that apart from damage."""


class UnsupportedArrayError(ChunkStoreError, TypeError, ValueError):
    """The array's type or size cannot be stored."""


class ArchiveIOError(ChunkStoreError, OSError):
    """The operating system or the object store failed. ``errno`` is that of the failure."""


class MissingArchiveError(ArchiveIOError, FileNotFoundError):
    """There is no file at the path."""


class ArchiveLockedError(ArchiveIOError, BlockingIOError):
    """Another writer has the archive open."""


class ManifestError(ChunkStoreError, ValueError):
    """A manifest cannot be read or written."""


class MigrationError(ChunkStoreError, RuntimeError):
    """A migration stopped. What it finished is kept, and the same call carries on."""


class ExtractionError(ChunkStoreError, RuntimeError):
    """An extraction stopped. What it finished is kept, and the same call carries on."""


class ExportError(ChunkStoreError, RuntimeError):
    """An export stopped. What it finished is kept, and the same call carries on."""


class FeaturesUnavailableError(ChunkStoreError, RuntimeError):
    """A batch needs features that can be neither read nor, as configured, computed."""


class ChunkStoreWarning(UserWarning):
    """The category of every warning from the package."""


def own_words(error: Exception) -> str:
    """Returns the error's message, without the whole cut that Lhotse adds to one, and without secrets."""
    return redact(str(error).partition("\n[extra info]")[0])


def forget_traceback(error: BaseException | None) -> None:
    """Drops the tracebacks of an error that is kept or handled, and of its causes.

    Their stack frames, and the arrays in those, would otherwise wait for the garbage collector.
    """
    while error is not None:
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
