"""A feature store for Lhotse. The names in ``__all__`` are public; every submodule is private.

Names load on first use, so that reading an archive imports neither Lhotse nor torch.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

import _lhotse_chunkstore_hook

from .errors import (
    ArchiveIOError,
    ArchiveLockedError,
    ChunkStoreError,
    ChunkStoreWarning,
    CorruptArchiveError,
    ExportError,
    ExtractionError,
    FeaturesUnavailableError,
    ManifestError,
    MigrationError,
    MissingArchiveError,
    StaleKeyError,
    TruncatedArchiveError,
    UnsupportedArrayError,
    UnsupportedFormatError,
)

__all__ = [
    "Archive",
    "ArchiveIOError",
    "ArchiveLockedError",
    "ChunkStoreError",
    "ChunkStoreReader",
    "ChunkStoreWarning",
    "ChunkStoreWriter",
    "CorruptArchiveError",
    "ExportError",
    "ExportReport",
    "ExtractionError",
    "ExtractionReport",
    "FeaturesUnavailableError",
    "HandleStats",
    "LosslessChunkStoreWriter",
    "ManifestError",
    "MigrationError",
    "MigrationReport",
    "MissingArchiveError",
    "PrecomputedWithFallback",
    "Record",
    "RiceChunkStoreWriter",
    "StaleKeyError",
    "TruncatedArchiveError",
    "UnsupportedArrayError",
    "UnsupportedFormatError",
    "close_handles",
    "export",
    "extract",
    "handle_scope",
    "handle_stats",
    "migrate",
    "set_max_open_files",
]

if _TYPE_CHECKING:
    from .archive.listing import Archive, Record
    from .dataset.precomputed import PrecomputedWithFallback
    from .export.api import export
    from .export.report import ExportReport
    from .extract.api import extract
    from .extract.report import ExtractionReport
    from .migrate.api import migrate
    from .migrate.report import MigrationReport
    from .plugin import ChunkStoreReader, ChunkStoreWriter, LosslessChunkStoreWriter, RiceChunkStoreWriter
    from .storage.handles import close_handles, handle_scope, handle_stats, set_max_open_files
    from .storage.pool import HandleStats
else:
    _HOMES = {
        "Archive": ".archive.listing",
        "ChunkStoreReader": ".plugin",
        "ChunkStoreWriter": ".plugin",
        "ExportReport": ".export.report",
        "ExtractionReport": ".extract.report",
        "HandleStats": ".storage.pool",
        "LosslessChunkStoreWriter": ".plugin",
        "MigrationReport": ".migrate.report",
        "PrecomputedWithFallback": ".dataset.precomputed",
        "Record": ".archive.listing",
        "RiceChunkStoreWriter": ".plugin",
        "close_handles": ".storage.handles",
        "export": ".export.api",
        "extract": ".extract.api",
        "handle_scope": ".storage.handles",
        "handle_stats": ".storage.handles",
        "migrate": ".migrate.api",
        "set_max_open_files": ".storage.handles",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_import_module(_HOMES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

    # The first import of a subpackage binds its name here. Do that now and undo it, so that the name is the function's.
    for _job in ("export", "extract", "migrate"):
        _import_module(f".{_job}", __name__)
        del globals()[_job]


_lhotse_chunkstore_hook.register_with_lhotse()
