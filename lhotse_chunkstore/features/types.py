"""The table of what holds for each type of features, by the name that a manifest gives it.

A new type is one row of ``FEATURE_TYPES``. ``verify`` asks it too, so this module imports neither Lhotse nor torch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..backends.check import describe_peak
from ..codec.layout import DEFAULT_TICK_POWER, Array
from ..codec.precision import largest_magnitude

#: The type that is extracted when the user names none.
DEFAULT_TYPE = "kaldi-fbank"

#: A magnitude that no logarithm of an energy comes near.
_LARGEST_LOG = 1000
#: The default number of filters in ``MfccConfig``. A guess raises it where there are more coefficients than that.
_MFCC_FILTERS = 23
#: The transforms of a recording under which a sample depends only on those near it.
_LOCAL_TRANSFORMS = ("Resample", "Speed", "Volume")


class ExtractorGuess(NamedTuple):
    """One of Lhotse's extractors that may have made features of some type, and how to set it up like them."""

    #: The name of its class in the package ``lhotse``.
    class_name: str
    #: A function from the features' width to the fields of its config that decide that.
    width_fields: Callable[[int], dict[str, int]] = lambda width: {}
    #: The fields of its config that are taken from the features' timing.
    timing_fields: tuple[str, ...] = ("frame_shift", "sampling_rate")
    #: The optional package that it needs, if any.
    package: str | None = None


class FeatureType(NamedTuple):
    """The facts about one type of features. The defaults are those of a type of which nothing is known."""

    #: The tick power that suits it. None leaves that to each array's values.
    tick_power: int | None = None
    #: A bound on its values: each is finite, and of a smaller magnitude than this. None allows any value, NaN too.
    largest: float | None = None
    #: Whether a frame depends only on the samples that it covers. Whisper's floor depends on the loudest frame of all.
    is_frame_local: bool = False
    #: Whether its values are logarithms of mel energies. Lhotse mixes those as
    #: ``log(max(EPSILON, exp(a) + gain * exp(b)))``, with ``sum(exp(a))`` as their energy.
    is_log_mel: bool = False
    #: The one name for all implementations of the same features, such as Lhotse's own, torchaudio's and kaldifeat's.
    #: None if it has only one.
    family: str | None = None
    #: Whether its extractor works at whichever ``sampling_rate`` its settings give.
    works_at_any_rate: bool = False
    #: Whether its extractor can resample audio that is at another rate than its own.
    resamples: bool = False
    #: The extractors to guess when only a manifest tells of the features. The first that is installed is taken.
    guesses: tuple[ExtractorGuess, ...] = ()


# The extractors that are guessed.
_FBANK = ExtractorGuess("Fbank", lambda width: {"num_filters": width})
_MFCC = ExtractorGuess("Mfcc", lambda width: {"num_ceps": width, "num_filters": max(width, _MFCC_FILTERS)})
_TORCHAUDIO = ExtractorGuess("TorchaudioFbank", lambda width: {"num_mel_bins": width}, ("frame_shift",), "torchaudio")
_WHISPER = ExtractorGuess("WhisperFbank", lambda width: {"num_filters": width}, timing_fields=())

# The facts that several types share.
_SPECTRUM = FeatureType(None, math.inf, is_frame_local=True)
_NATURAL_LOG = FeatureType(DEFAULT_TICK_POWER, _LARGEST_LOG, is_frame_local=True)
_KALDI_FBANK = _NATURAL_LOG._replace(is_log_mel=True, family="kaldi-fbank", guesses=(_FBANK,))
#: The facts about MFCCs. A cepstrum adds up many logarithms, and its lifter multiplies them by up to 12.
_KALDI_MFCC = _NATURAL_LOG._replace(largest=100 * _LARGEST_LOG, family="kaldi-mfcc", guesses=(_MFCC,))
#: The facts about log-mel that needs a finer tick. Whisper's is from a measurement. Librosa's logarithms are to base
#: 10, so they need a tick 2.3 times as fine.
_FINE_LOG_MEL = FeatureType(-7, _LARGEST_LOG, is_log_mel=True)

#: The facts about each type of which any is known.
FEATURE_TYPES = {
    "kaldi-fbank": _KALDI_FBANK._replace(works_at_any_rate=True),
    "fbank": _KALDI_FBANK._replace(guesses=(_TORCHAUDIO, _FBANK)),
    "kaldifeat-fbank": _KALDI_FBANK,
    "kaldi_native_io": _KALDI_FBANK,  # stored manifests have this type for features that Lhotse imported from Kaldi
    "kaldi-mfcc": _KALDI_MFCC._replace(works_at_any_rate=True),
    "mfcc": _KALDI_MFCC,
    "kaldifeat-mfcc": _KALDI_MFCC,
    "kaldi-spectrogram": _SPECTRUM._replace(works_at_any_rate=True, guesses=(ExtractorGuess("Spectrogram"),)),
    "spectrogram": _SPECTRUM,
    "kaldi-log-spectrogram": _NATURAL_LOG._replace(works_at_any_rate=True, guesses=(ExtractorGuess("LogSpectrogram"),)),
    "whisper-fbank": _FINE_LOG_MEL._replace(guesses=(_WHISPER,)),
    "librosa-fbank": _FINE_LOG_MEL._replace(is_frame_local=True, works_at_any_rate=True),
    "opensmile-extractor": FeatureType(resamples=True),
}
_UNKNOWN = FeatureType()


def feature_type(name: str) -> FeatureType:
    """Returns the facts about the type of this name, which are the defaults for one that has no row."""
    return FEATURE_TYPES.get(name, _UNKNOWN)


def describe_impossible(values: Array, type_name: str) -> str | None:
    """Describes the computed values that the type cannot have, or returns None. With any, their audio is bad."""
    largest = feature_type(type_name).largest
    if largest is None:
        return None
    peak = largest_magnitude(values)
    return None if peak < largest else describe_peak(peak, type_name)


def depends_on_distant_audio(type_name: str, transforms: list[object] | None) -> bool:
    """Returns whether a frame can come out differently when only a part of its array's audio is computed."""
    if not feature_type(type_name).is_frame_local:
        return True
    names = (each.get("name") if isinstance(each, dict) else type(each).__name__ for each in transforms or ())
    return any(name not in _LOCAL_TRANSFORMS for name in names)
