"""What holds for each type of features, as a manifest names it. No Lhotse, no torch."""

import math
from typing import NamedTuple

from ..backends.check import describe_peak
from ..codec.layout import DEFAULT_TICK_POWER, Array
from ..codec.precision import largest_magnitude


class FeatureType(NamedTuple):
    """The defaults are those of a type of which nothing is known."""

    #: The tick power that suits it. None leaves that to each array's values.
    tick_power: int | None = None
    #: Every value is finite, and of a smaller magnitude than this. None allows any value, NaN too.
    largest: float | None = None
    #: Whether a frame depends only on the samples in its window. Whisper's floor depends on the loudest frame of all.
    is_frame_local: bool = False


#: No logarithm of an energy comes near this.
_LARGEST_LOG = 1000
_NATURAL_LOG = FeatureType(DEFAULT_TICK_POWER, _LARGEST_LOG, is_frame_local=True)
#: A cepstrum adds up many logarithms, and its lifter multiplies them by up to 12.
_CEPSTRUM = FeatureType(DEFAULT_TICK_POWER, 100 * _LARGEST_LOG, is_frame_local=True)
_SPECTRUM = FeatureType(None, math.inf, is_frame_local=True)
#: Whisper's tick is from a measurement. Librosa's logarithms are to base 10, so they need a tick 2.3 times as fine.
_FINE_LOG = FeatureType(-7, _LARGEST_LOG)

_TYPES = {
    "kaldi-fbank": _NATURAL_LOG,
    "fbank": _NATURAL_LOG,
    "kaldifeat-fbank": _NATURAL_LOG,
    "kaldi_native_io": _NATURAL_LOG,
    "kaldi-log-spectrogram": _NATURAL_LOG,
    "kaldi-mfcc": _CEPSTRUM,
    "mfcc": _CEPSTRUM,
    "kaldifeat-mfcc": _CEPSTRUM,
    "kaldi-spectrogram": _SPECTRUM,
    "spectrogram": _SPECTRUM,
    "whisper-fbank": _FINE_LOG,
    "librosa-fbank": _FINE_LOG._replace(is_frame_local=True),
}
_UNKNOWN = FeatureType()
#: The transforms of a recording under which a sample depends only on those near it.
_LOCAL_TRANSFORMS = ("Resample", "Speed", "Volume")


def feature_type(name: str) -> FeatureType:
    return _TYPES.get(name, _UNKNOWN)


def impossible_among(values: Array, type_name: str) -> str | None:
    """Describes the computed values that the type cannot have, if there are any. Their audio is then bad."""
    largest = feature_type(type_name).largest
    if largest is None or (peak := largest_magnitude(values)) < largest:
        return None
    return describe_peak(peak, type_name)


def depends_on_distant_audio(type_name: str, transforms: list[object] | None) -> bool:
    """Whether a frame can come out differently when only a part of its array's audio is computed."""
    names = (each.get("name") if isinstance(each, dict) else type(each).__name__ for each in transforms or ())
    return not feature_type(type_name).is_frame_local or any(name not in _LOCAL_TRANSFORMS for name in names)
