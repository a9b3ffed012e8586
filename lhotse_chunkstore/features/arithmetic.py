"""The evidence of a cut's audio on which of lilcom's two arithmetics wrote its features (docs/internals/lilcom.md)."""

import copy

import numpy as np
from lhotse.cut.set import deserialize_cut

from ..backends.lilcom_arithmetic import TICKS_THAT_MATTER, Readings
from ..errors import forget_traceback
from ..manifests.items import Item
from .comparison import inner_frames, undisturbed_randomness
from .computation import compute_frames, load_audio
from .extractors import Extractors
from .kinds import FeatureKind
from .lhotse_types import DataCut, fastcopy

#: How many times as near as the other one reading must be, given dither or an extractor that is only nearly right.
_MUCH_NEARER = 4


def is_fused(extractors: Extractors, track: DataCut, readings: Readings) -> bool | None:
    """Computes the same frames, and returns whether the fused reading agrees with them. None if neither or both do."""
    first_row, plain, fused, tick = readings
    try:
        kind = FeatureKind.of(track.features)
        shift = kind.shift_in_samples / kind.sampling_rate
        start = track.features.start + first_row * shift
        rows = fastcopy(track, start=start, duration=min(len(plain) * shift, track.features.end - start))
        with undisturbed_randomness():
            computed = compute_frames(extractors.for_features(track.features), load_audio(rows), plain.shape)
    except Exception as error:  # stored features go on loading, whatever the state of their audio
        forget_traceback(error)
        return None
    plain_error, fused_error = (float(np.abs(inner_frames(each - computed)).max()) for each in (plain, fused))
    nearer, farther = sorted((plain_error, fused_error))
    if farther > nearer + TICKS_THAT_MATTER * tick / 2 and nearer <= max(tick, farther / _MUCH_NEARER):
        return fused_error < plain_error
    return None


def is_fused_by_manifest(cut: Item, readings: Readings) -> bool | None:
    """Does the same for the fields of a cut, with the extractor that its features suggest."""
    kind = "MultiCut" if isinstance(cut.get("channel"), list) else "MonoCut"
    try:
        track = deserialize_cut(copy.deepcopy(cut) | {"id": "", "type": kind})
    except Exception:  # a malformed cut can make Lhotse raise anything
        return None
    return is_fused(Extractors(None), track, readings)
