"""The extractor of a job: how a user names it, what it gives, and where it runs."""

import dataclasses
import functools
import os
from typing import Any, NamedTuple

import torch

from ...archive.names import LARGEST_SETTINGS_FILE
from ...errors import forget_traceback, own_words
from ...features.extractors import width_of
from ...features.fbank import as_lhotses, choose_implementation
from ...features.kinds import FeatureKind
from ...features.lhotse_types import Extractor
from ...features.precision import EXACT, Precision
from ...features.settings import ExtractorSettings, WrongExtractor, give_the_same_values, is_whole_samples
from ...features.types import feature_type
from ...jobs.job import JobError, SourceError
from ...plugin.lhotse_internals import extractor_types, is_lhotses_own
from ...storage.locations import StrPath
from .field_shape import FieldShape, measure_shape
from .portable import PortableExtractor

#: The sampling rate at which settings that follow the audio are tried out.
_USUAL_RATE = 16000
#: How many characters of another library's error are quoted in a message.
_LONGEST_QUOTE = 300


@dataclasses.dataclass(frozen=True, eq=False)
class ExtractorSpec:
    """The description of an extractor, from which any process can get it."""

    settings: ExtractorSettings
    #: The extractor itself, if it was given as an object or its class is not Lhotse's.
    instance: PortableExtractor | None = None
    #: The device on which workers run it. None leaves it where it is.
    device: str | None = None
    #: Whether its features are stored losslessly, which decides the implementation that workers run.
    is_exact: bool = True
    #: The answers of the methods of these names, by their arguments. They travel to the workers.
    _frame_shifts: dict[int, float] = dataclasses.field(default_factory=dict, init=False)
    _kinds: dict[tuple[int, int], FeatureKind] = dataclasses.field(default_factory=dict, init=False)
    _field_shapes: dict[tuple[int, int], FieldShape] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def type_name(self) -> str:
        return self.settings.type_name

    @property
    def uses_a_gpu(self) -> bool:
        if self.device:
            return self.device != "cpu"
        return self.instance is not None and _device_of(self.instance.get()) != "cpu"

    def storing_at(self, precision: Precision) -> "ExtractorSpec":
        """Returns this spec for a job that stores its features at this precision."""
        return dataclasses.replace(self, is_exact=precision == EXACT)

    def extractor(self, rate: int) -> Extractor:
        """Returns the extractor for audio at ``rate``, not yet on the ``device``, which the coordinator may lack."""
        if self.instance is None:
            return self.settings.build(rate)
        self.instance.rate = rate
        return self.instance.get()

    def on_device(self, rate: int) -> Extractor:
        """Returns the extractor for audio at ``rate``, as a worker runs it."""
        extractor = self.extractor(rate)
        if self.device is not None and self.device != _device_of(extractor):
            extractor = _moved(_ByIdentity(extractor), self.device, rate)
        return choose_implementation(extractor, self.is_exact)

    def frame_shift(self, rate: int) -> float:
        """Returns the features' frame shift for audio at ``rate``. Raises SourceError if it takes no such audio."""
        if rate not in self._frame_shifts:
            self._frame_shifts[rate] = round(self._for_features(rate).frame_shift * rate) / rate
        return self._frame_shifts[rate]

    def kind(self, rate: int, channels: int = 1) -> FeatureKind:
        """Returns the kind of features that such audio gets. It raises as ``frame_shift`` does."""
        if (rate, channels) not in self._kinds:
            frame_shift, extractor = self.frame_shift(rate), self._to_try(rate)
            try:
                width = width_of(extractor, rate, channels)
            except ImportError as error:
                raise missing_package(extractor, error) from error
            self._kinds[rate, channels] = FeatureKind(extractor.name, width, frame_shift, rate)
        return self._kinds[rate, channels]

    def field_shape(self, rate: int, channels: int) -> FieldShape:
        """Returns the shape of the field that such audio gets. Raises SourceError if it takes no such audio."""
        if (rate, channels) not in self._field_shapes:
            self._field_shapes[rate, channels] = self._measure_shape(rate, channels)
        return self._field_shapes[rate, channels]

    def _measure_shape(self, rate: int, channels: int) -> FieldShape:
        if self.instance is None or is_lhotses_own(type(self.instance.get())):
            self.frame_shift(rate)  # they take any rate without complaint, and step by whole samples
        extractor = self._to_try(rate)
        try:
            return measure_shape(extractor, rate, channels)
        except (JobError, MemoryError):
            raise
        except ImportError as error:
            raise missing_package(extractor, error) from error
        except Exception as error:  # an extractor can raise anything
            audio, remedy = (f"{channels} channels of noise", "Give --mono") if channels > 1 else ("noise", "Mend it")
            raise SourceError(
                f"the extractor failed on {audio} at {rate} Hz, which shows the shape of its results: {quote(error)}. "
                f"{remedy}, or resample the cut"
            ) from None

    def _to_try(self, rate: int) -> Extractor:
        """Returns the extractor for the coordinator to run."""
        if self.instance:
            self.instance.freeze()
        return self.extractor(rate)

    def _for_features(self, rate: int) -> Extractor:
        """Returns the extractor for audio at ``rate``, if Lhotse would count its frames rightly."""
        try:
            extractor = self.extractor(rate)
        except WrongExtractor as wrong:
            raise SourceError(f"its audio is at {rate} Hz, for which {wrong}. Resample the cut") from None
        config = getattr(extractor, "config", None)
        own_rate = getattr(config, "sampling_rate", None) or getattr(extractor, "sampling_rate", rate)
        if own_rate != rate and is_lhotses_own(type(extractor)) and not feature_type(extractor.name).resamples:
            raise SourceError(
                f"its audio is at {rate} Hz, and the extractor is for {own_rate} Hz. Resample the cut, or change the "
                "extractor's sampling_rate"
            )
        if not is_whole_samples(extractor.frame_shift, rate):
            raise SourceError(
                f"its audio is at {rate} Hz, where the frame shift of {extractor.frame_shift} s is not a whole number "
                "of samples. Resample the cut, or change the extractor's frame_shift"
            )
        return extractor


def spec_for(choice: Extractor | StrPath, device: str | None) -> ExtractorSpec:
    """Returns the spec for a user's choice: an extractor, the name of its type or class, or its YAML file."""
    if not isinstance(choice, (str, os.PathLike)):
        if isinstance(choice, type) or not hasattr(choice, "extract") or not getattr(choice, "name", None):
            raise TypeError(
                f"extractor must be a FeatureExtractor with a name, such as Fbank(), a name or a file, not {choice!r}."
            )
        extractor = as_lhotses(choice)
        return ExtractorSpec(
            ExtractorSettings.of_users(extractor, _USUAL_RATE), PortableExtractor(extractor, _USUAL_RATE), device
        )
    name = os.fspath(choice)
    by_class = {each.__name__: type_name for type_name, each in extractor_types().items()}
    try:
        if name in extractor_types() or name in by_class:
            return spec_from(ExtractorSettings.from_fields({"feature_type": by_class.get(name, name)}), device)
        with open(name, "rb") as file:
            return spec_from(ExtractorSettings.from_yaml(file.read(LARGEST_SETTINGS_FILE + 1)), device)
    except OSError as error:
        names = ", ".join(sorted(extractor_types()))
        raise JobError(f"{name}: {error.strerror}. Give an extractor's YAML file, or one of: {names}.") from None
    except WrongExtractor as wrong:
        raise JobError(
            f"{name}: {wrong}. Give settings as `lhotse feat write-default-config` writes them, and --import the "
            "module of an extractor of your own."
        ) from None


def spec_from(partial: ExtractorSettings, device: str | None) -> ExtractorSpec:
    """Returns the spec for some settings. Raises WrongExtractor if no extractor can be built from them.

    It fills in the defaults, so that equal settings have one spelling.
    """
    fields = partial.fields()
    own_device = fields.pop("device", None)
    device = device or (str(own_device) if own_device else None)
    extractor = as_lhotses(ExtractorSettings.from_fields(fields).build(_USUAL_RATE))
    settings = ExtractorSettings.of(extractor)
    if not is_lhotses_own(type(extractor)):
        return ExtractorSpec(settings, PortableExtractor(extractor, _USUAL_RATE), device)
    if "sampling_rate" not in fields and settings.at_any_rate().follows_the_audio:
        own_shift = {"frame_shift": fields["frame_shift"]} if "frame_shift" in fields else {}
        settings = ExtractorSettings.from_fields(settings.at_any_rate().fields() | own_shift)
    return ExtractorSpec(settings, None, device)


def missing_package(extractor: Extractor, error: ImportError) -> JobError:
    """Returns the error for an extractor that lacks a package. That is no fault of a cut, so it is never skipped."""
    cause = own_words(error).strip().rstrip(".")
    return JobError(f"The {extractor.name} extractor lacks a package: {cause}. Install it.")


def quote(error: Exception) -> str:
    """Returns an error's text on one line, without the words of each audio backend that Lhotse went on to try."""
    forget_traceback(error)
    text = own_words(error).partition("Exception #1")[0]
    return " ".join(text.split())[:_LONGEST_QUOTE].rstrip(".") or type(error).__name__


def _device_of(extractor: object) -> str:
    """Returns the device of an extractor. Some keep it only in their config, and say "cpu" themselves regardless."""
    for holder in (getattr(extractor, "config", None), extractor):
        device = getattr(holder, "device", None)
        if device and str(device) != "cpu":
            return str(device)
    return "cpu"


class _ByIdentity(NamedTuple):
    """An extractor as the key of a cache. One that is a dataclass has no hash of its own."""

    extractor: Any

    def __hash__(self) -> int:
        return id(self.extractor)


@functools.lru_cache(4)  # one for each sampling rate
def _moved(original: _ByIdentity, device: str, rate: int) -> Extractor:
    """Returns a new extractor with another ``device`` in its config. Few of Lhotse's have a ``to``, and some fail."""
    extractor = original.extractor
    if not hasattr(getattr(extractor, "config", None), "device"):
        raise JobError(f"The {extractor.name} extractor has no setting for a device. Leave --device out.")
    try:
        torch.empty(1, device=device)
        moved: Extractor = type(extractor)(dataclasses.replace(extractor.config, device=device))
    except Exception as error:  # torch has several for a device that is not there
        cause = str(error).partition("\n")[0].rstrip(".")
        raise JobError(
            f"The extractor cannot run on device {device!r}: {cause}. Name another with --device."
        ) from error
    if not give_the_same_values(extractor, moved, rate, is_a_moved_model=not is_lhotses_own(type(extractor))):
        raise JobError(f"The extractor cannot be built again from its config. Move it to {device!r} yourself.")
    return moved
