"""What the package relies on in how Lhotse loads and pads a custom array, which Lhotse does not document.

``tests/plugin/test_lhotse_arrays.py`` holds each function to the installed Lhotse. The two manifests are Lhotse's own
classes when the program runs, and are declared for mypy as those in ``features/lhotse_types.py`` are.
"""

import math
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from lhotse.cut import PaddingCut
from lhotse.features.io import get_reader
from lhotse.utils import DEFAULT_PADDING_VALUE

from ..codec.layout import Array
from ..manifests.timing import frames_in

if TYPE_CHECKING:

    class ArrayManifest:
        storage_type: str
        storage_path: str
        storage_key: str  # bytes for an array in memory, which only Lhotse reads
        shape: list[int]

    class TemporalArray:
        array: ArrayManifest
        temporal_dim: int
        frame_shift: float
        start: float

else:
    from lhotse.array import Array as ArrayManifest
    from lhotse.array import TemporalArray

__all__ = ["ArrayManifest", "TemporalArray"]

#: What a custom array is padded with when the user names no value.
DEFAULT_PADDING: int = DEFAULT_PADDING_VALUE
#: The most seconds by which Lhotse lets a cut start before its temporal array.
_START_TOLERANCE = 1e-5


def manifest_being_loaded() -> TemporalArray | None:
    """Returns the manifest whose ``load`` has called the reader's method that asks, or None if anything else has.

    Lhotse gives a reader two offsets along the manifest's ``temporal_dim``, and does not say which axis that is.
    """
    caller = sys._getframe(1).f_back
    if caller is None or caller.f_code.co_name != "load" or caller.f_globals.get("__name__") != "lhotse.array":
        return None
    manifest = caller.f_locals.get("self")
    return manifest if isinstance(manifest, TemporalArray) else None


def frames_loaded(manifest: TemporalArray, start: float, duration: float) -> range | None:
    """Returns the frames that a cut loads, which stop at the array's end, or None if the cut starts before it."""
    if start < manifest.start - _START_TOLERANCE:
        return None
    is_at_the_start = start < manifest.start or math.isclose(start, manifest.start)
    first = 0 if is_at_the_start else frames_in(start - manifest.start, manifest.frame_shift)
    stored = range(int(manifest.array.shape[int(manifest.temporal_dim)]))
    return stored[first : first + max(0, frames_in(duration, manifest.frame_shift))]


def padding_in_mix(frames: int, frame_shift: float, offset: float, mix_duration: float) -> tuple[int, int]:
    """Returns the frames that a mix puts before and after those of its track at ``offset``."""
    padding = max(0, frames_in(mix_duration, frame_shift) - frames)
    before = min(frames_in(offset, frame_shift), padding)  # both can have been rounded up
    return before, padding - before


def padding_value_in_mix(cuts: Iterable[object], field: str) -> float:
    """Returns what a mix of these cuts pads a field with. Only its first ``PaddingCut`` has a say."""
    values: dict[str, float] | None = next((cut.custom for cut in cuts if isinstance(cut, PaddingCut)), None)
    return (values or {}).get(field, DEFAULT_PADDING)


def may_be_a_segment(array: ArrayManifest) -> bool:
    """Returns whether a temporal array in this storage may have fewer frames than it declares, and be intact.

    Shar stores only a cut's own frames, and keeps the shape of the array that they came from. Its cuts hold them in
    memory, or point at them.
    """
    return array.storage_type.startswith(("memory", "shar_ptr"))


def read_rows(array: ArrayManifest, start: int, stop: int | None, path: str) -> Array:
    """Returns ``array[start:stop]`` from the reader that is registered for it, which is given ``path``."""
    reader = get_reader(array.storage_type)(array.storage_path if path == str(array.storage_path) else path)
    is_whole = not start and stop is None
    offsets = {} if is_whole else {"left_offset_frames": start, "right_offset_frames": stop}
    rows: Array = reader.read(array.storage_key, **offsets)
    return rows
