"""Tells features that Lhotse kept through a transform from those that ``extract`` computed after it.

A manifest says the same of both. So ``extract`` marks the second kind, at the start of their record's name.
"""

from collections.abc import Sequence

from lhotse.augmentation import AudioTransform

from .. import storage_types
from ..archive.listing import record_at
from ..errors import ChunkStoreError
from ..features.lhotse_types import Features
from ..manifests.digests import digest
from ..plugin.lhotse_internals import leaves_features_stale
from ..storage.path_map import path_to_read


def freshness_mark(transforms: Sequence[object] | None) -> str:
    """Empty unless a transform would make features look stale. Archives store it, so it must never change."""
    doubtful = [each for each in transforms or [] if leaves_features_stale([each])]
    objects = (AudioTransform.from_dict(each) if isinstance(each, dict) else each for each in doubtful)
    return f"after-{digest(list(map(AudioTransform.to_dict, objects)))} " if doubtful else ""


def is_stale(features: Features, transforms: Sequence[object] | None) -> bool:
    """Where the transforms raise the doubt, it reads the record's header."""
    if not (mark := freshness_mark(transforms)):
        return False
    if features.storage_type not in storage_types.OURS:
        return True
    try:
        name = record_at(path_to_read(str(features.storage_path)), features.storage_key).name
    except ChunkStoreError:
        return True
    return not name.startswith(mark)
