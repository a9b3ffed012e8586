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
    "Fbank",
    "FeaturesUnavailableError",
    "HandleStats",
    "K2SpeechRecognitionDataset",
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
    "collate_custom_field",
    "export",
    "extract",
    "handle_scope",
    "handle_stats",
    "migrate",
    "set_max_open_files",
]

if _TYPE_CHECKING:
    from .archive.contents import Archive, Record
    from .commands.export import ExportReport, export
    from .commands.extract import ExtractionReport, extract
    from .commands.migrate import MigrationReport, migrate
    from .features.fbank import Fbank
    from .loader.dataset import K2SpeechRecognitionDataset
    from .loader.fields import collate_custom_field
    from .loader.strategy import PrecomputedWithFallback
    from .plugin import ChunkStoreReader, ChunkStoreWriter, LosslessChunkStoreWriter, RiceChunkStoreWriter
    from .storage.pool import HandleStats, close_handles, handle_scope, handle_stats, set_max_open_files
else:
    _HOMES = {
        "Archive": ".archive.contents",
        "ChunkStoreReader": ".plugin",
        "ChunkStoreWriter": ".plugin",
        "ExportReport": ".commands.export",
        "ExtractionReport": ".commands.extract",
        "Fbank": ".features.fbank",
        "HandleStats": ".storage.pool",
        "K2SpeechRecognitionDataset": ".loader.dataset",
        "LosslessChunkStoreWriter": ".plugin",
        "MigrationReport": ".commands.migrate",
        "PrecomputedWithFallback": ".loader.strategy",
        "Record": ".archive.contents",
        "RiceChunkStoreWriter": ".plugin",
        "close_handles": ".storage.pool",
        "collate_custom_field": ".loader.fields",
        "export": ".commands.export",
        "extract": ".commands.extract",
        "handle_scope": ".storage.pool",
        "handle_stats": ".storage.pool",
        "migrate": ".commands.migrate",
        "set_max_open_files": ".storage.pool",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_import_module(_HOMES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__


_lhotse_chunkstore_hook.register_with_lhotse()
