"""Chooses the extractor for a kind of features: the user's, the one that was saved, or a guess from the manifest."""

import contextlib
import functools

import lhotse
from lhotse.utils import is_module_available

from ..backends.table import backend_for
from ..errors import FeaturesUnavailableError
from ..plugin.lhotse_internals import feature_dim_may_be_wrong, frame_shift_setting, is_lhotses_own
from .computation import shape_for_noise
from .fbank import as_lhotses, choose_implementation
from .kinds import NOT_STORED, NOTHING_STORED, FeatureKind
from .lhotse_types import DataCut, Extractor, Features
from .settings import ExtractorSettings, WrongExtractor
from .types import ExtractorGuess, feature_type

#: The remedy in a message about an extractor that is wrong or unproven.
PASS_THE_EXTRACTOR = "Pass the extractor that made the stored features to PrecomputedWithFallback."
#: The number of extractors that are cached, since each track that falls back asks for one. A corpus has few kinds.
_EXTRACTORS_KEPT = 16
#: The seconds of audio on which a width is measured, which hold any usual frame.
_SECONDS_FOR_A_WIDTH = 0.5


class Extractors:
    """The extractors of one loader or repair, for whichever kinds of features it meets.

    One that is ``given`` serves every kind. Unless ``is_users``, it is itself a guess.
    """

    def __init__(self, given: Extractor | None, is_users: bool = True) -> None:
        self.given = given
        self._is_users = is_users and given is not None
        #: The settings that were found beside the archives, by id. They are not looked for if an extractor is given.
        self.saved: dict[str, ExtractorSettings] = {}
        self._widths: dict[tuple[int, int, int | None], int] = {}  # by the arguments of ``width_of``

    def own_kind(self, rate: int, channels: int = 1) -> FeatureKind:
        """Returns the kind that is computed from such audio when there are no stored features to follow."""
        return self._own_kind(rate, channels, None)

    def check_sizes(self, kind: FeatureKind, track: DataCut) -> None:
        """Raises FeaturesUnavailableError if the given extractor could never stand in for a track's features."""
        if self.given is None:
            return
        own = self._own_kind(kind.sampling_rate, 1, kind.num_features)
        if own.num_features != kind.num_features:  # they may be those of all its channels, and not of one or their mean
            own = self.own_kind(kind.sampling_rate, track.num_channels)
        same_timing = own.shift_in_samples == kind.shift_in_samples and own.sampling_rate == kind.sampling_rate
        if not same_timing or own.num_features != kind.num_features:
            raise FeaturesUnavailableError(
                f"Cut {track.id!r} needs {kind}, but the extractor gives {own}. {PASS_THE_EXTRACTOR}"
            )

    def for_kind(self, kind: FeatureKind) -> Extractor:
        """Returns the extractor for a kind: the given one, or else the saved one, or else a guess.

        Raises WrongExtractor if the given one is of another family, or if none can be built.
        """
        if self.given is None:
            saved = self.saved.get(kind.settings_id)
            return saved.at_any_rate().build(kind.sampling_rate) if saved else guess_extractor(kind)
        if kind._replace(type=self.given.name).family != kind.family:
            raise WrongExtractor(f"the extractor's type is {self.given.name!r}, and theirs is {kind.type!r}")
        return self.given

    def for_features(self, features: Features) -> Extractor:
        """Returns the extractor for the kind of a track's features, in the implementation that suits their storage.

        Raises WrongExtractor as ``for_kind`` does.
        """
        storage_type = features.storage_key if features.storage_type == NOT_STORED else features.storage_type
        may_be_exact = storage_type not in NOTHING_STORED and not backend_for(storage_type).is_lossy
        return choose_implementation(self.for_kind(FeatureKind.of(features)), may_be_exact)

    def is_vouched_for(self, kind: FeatureKind) -> bool:
        """Returns whether the extractor for this kind is the user's or was saved, and so needs no proof."""
        saved = self.saved.get(kind.settings_id)
        return self._is_users or (saved is not None and saved.are_complete)

    def _own_kind(self, rate: int, channels: int, stored_width: int | None) -> FeatureKind:
        extractor = self.given or default_extractor(rate)
        rate = getattr(getattr(extractor, "config", None), "sampling_rate", None) or rate
        key = rate, channels, stored_width
        if key not in self._widths:
            self._widths[key] = width_of(extractor, *key)
        return FeatureKind(extractor.name, self._widths[key], extractor.frame_shift, rate).at_rate(rate)


def width_of(extractor: Extractor, rate: int, channels: int, stored_width: int | None = None) -> int:
    """Returns the number of values in one of the extractor's frames.

    It is measured where ``feature_dim`` may say wrongly. So that of a recipe's own extractor is believed only if it is
    the ``stored_width``.
    """
    is_believed = is_lhotses_own(type(as_lhotses(extractor)))
    with contextlib.suppress(NotImplementedError):
        is_believed = is_believed or extractor.feature_dim(rate) == stored_width
    if feature_dim_may_be_wrong(extractor) or not is_believed:
        with contextlib.suppress(Exception):  # an extractor can raise anything, and will again when it is needed
            return shape_for_noise(extractor, _SECONDS_FOR_A_WIDTH, rate, channels)[-1]
    return int(extractor.feature_dim(rate))


@functools.lru_cache(_EXTRACTORS_KEPT)
def default_extractor(sampling_rate: int) -> Extractor:
    """Returns an 80-bin ``Fbank``, which is what icefall computes on the fly."""
    extractor: Extractor = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=sampling_rate))
    return extractor


@functools.lru_cache(_EXTRACTORS_KEPT)
def guess_extractor(kind: FeatureKind) -> Extractor:
    """Returns the extractor that a manifest suggests, or raises WrongExtractor if its type has no guess.

    Settings that a manifest does not record keep their defaults.
    """
    for guess in feature_type(kind.type).guesses:
        if guess.package is None or is_module_available(guess.package):
            return _build_guess(guess, kind)
    raise WrongExtractor(f"no extractor can be built for the type {kind.type!r}")


def _build_guess(guess: ExtractorGuess, kind: FeatureKind) -> Extractor:
    shift = frame_shift_setting(kind.shift_in_samples, kind.sampling_rate)
    timing = {"frame_shift": shift, "sampling_rate": kind.sampling_rate}
    fields = guess.width_fields(kind.num_features) | {name: timing[name] for name in guess.timing_fields}
    extractor_class = getattr(lhotse, guess.class_name)
    extractor: Extractor = extractor_class(extractor_class.config_type(**fields))
    return extractor
