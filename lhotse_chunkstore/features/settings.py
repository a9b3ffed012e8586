"""An extractor's settings: what tells it from another, and how to build it again.

Tells one extractor from another: by its config as JSON data, and by what it gives for some audio.
"""

import contextlib
import dataclasses
import enum
import functools
import json
import math
import os
from typing import NamedTuple

import numpy as np
import torch
import xxhash
import yaml
from lhotse import FeatureExtractor

from ..archive.names import LARGEST_SETTINGS_FILE, SETTINGS_ID_DIGITS
from ..codec.layout import Array
from ..plugin.lhotse_internals import extractor_types, frame_shift_setting, is_lhotses_own
from .comparison import compare, undisturbed_randomness
from .computation import Audio, compute_features
from .lhotse_types import Extractor
from .types import feature_type

#: Where a config may not tell all, this field has the name of the class. In files from 0.2.0 a digest follows it.
_CUSTOM = "custom_extractor"
#: A frame shift that is within this many samples of a whole number is that number.
_SAMPLE_TOLERANCE = 1e-6
#: Each track that falls back asks for an extractor, and a corpus has few.
_EXTRACTORS_KEPT = 16

Fields = dict[str, object]


class WrongExtractor(Exception):
    """There is no extractor for a kind of features, or for some settings. The message says why."""


class ExtractorSettings(NamedTuple):
    """The fields of Lhotse's YAML for an extractor, less the device. With no sampling rate, they take the audio's."""

    #: JSON, with its fields sorted. The names of archives hold its digest, so it must never change for the same fields.
    text: str

    @classmethod
    def from_fields(cls, fields: Fields) -> "ExtractorSettings":
        return cls(json.dumps(fields, sort_keys=True, default=str))

    @classmethod
    def of(cls, extractor: Extractor, is_as_built: bool = True) -> "ExtractorSettings":
        config = getattr(extractor, "config", None)
        data = plain(config.to_dict() if config and hasattr(config, "to_dict") else config)
        fields = (data if isinstance(data, dict) else {}) | {"feature_type": extractor.name}
        if not (is_as_built and is_lhotses_own(type(extractor))):
            fields[_CUSTOM] = type(extractor).__qualname__
        return cls.from_fields(fields)

    @classmethod
    def of_users(cls, extractor: Extractor, rate: int) -> "ExtractorSettings":
        """For an object whose config or layers may have been changed since it was built."""
        settings = cls.of(extractor)
        with contextlib.suppress(WrongExtractor):
            if not settings.tell_all or give_the_same_values(extractor, settings.build(rate), rate):
                return settings
        return cls.of(extractor, is_as_built=False)

    @classmethod
    def from_yaml(cls, content: bytes) -> "ExtractorSettings":
        """Raises WrongExtractor for anything but a small mapping that names a type."""
        if len(content) > LARGEST_SETTINGS_FILE:
            raise WrongExtractor(f"it is over the limit of {LARGEST_SETTINGS_FILE:,} bytes")
        try:
            if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, yaml.SafeLoader)):
                raise WrongExtractor("it has an alias, which must be written out")
            fields = yaml.safe_load(content)
            if isinstance(fields, dict) and "feature_type" in fields:
                return cls.from_fields(fields)
        except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
            raise WrongExtractor(f"it is not valid YAML ({' '.join(str(error).split())})") from None
        raise WrongExtractor("it has no feature_type")

    def to_yaml(self) -> bytes:
        return yaml.safe_dump(self.fields()).encode()

    def fields(self) -> Fields:
        return dict(json.loads(self.text))

    @property
    def id(self) -> str:
        return "x" + xxhash.xxh3_64_hexdigest(self.text.encode())[:SETTINGS_ID_DIGITS]

    @property
    def type_name(self) -> str:
        """The type whose facts hold for their features. It is empty for an fbank without its logarithm."""
        fields = self.fields()
        return str(fields["feature_type"]) if fields.get("use_log_fbank", True) else ""

    @property
    def tell_all(self) -> bool:
        """Whether what is built from them is sure to be the extractor that they were saved for."""
        return _CUSTOM not in self.fields()

    @property
    def follows_the_audio(self) -> bool:
        return self == self.at_any_rate() and _works_at_any_rate(self.fields())

    def at_any_rate(self) -> "ExtractorSettings":
        """Without their sampling rate, if their type can do without."""
        fields = self.fields()
        if _works_at_any_rate(fields):
            fields.pop("sampling_rate", None)
        return self.from_fields(fields)

    def build(self, rate: int) -> Extractor:
        """On the CPU, for audio at ``rate``. Raises WrongExtractor."""
        return _build(self, rate)


def is_whole_samples(frame_shift: float, rate: int) -> bool:
    """Lhotse counts frames wrongly for any other shift."""
    samples = frame_shift * rate
    return 0.5 < samples < math.inf and abs(samples - round(samples)) < _SAMPLE_TOLERANCE


def _works_at_any_rate(fields: Fields) -> bool:
    return feature_type(str(fields["feature_type"])).works_at_any_rate and _CUSTOM not in fields


@functools.lru_cache(_EXTRACTORS_KEPT)
def _build(settings: ExtractorSettings, rate: int) -> Extractor:
    fields = settings.fields()
    custom = str(fields.pop(_CUSTOM, "")).partition(" ")[0]
    if settings.follows_the_audio:
        fields["sampling_rate"] = rate
        shift = fields.get("frame_shift")
        if isinstance(shift, float) and math.isfinite(samples := shift * rate):
            is_usable = is_whole_samples(shift, rate) and samples >= round(samples)
            fields["frame_shift"] = shift if is_usable else frame_shift_setting(max(1, round(samples)), rate)
    try:
        extractor = _from_fields(fields)
    except WrongExtractor:
        if not custom:
            raise
    else:
        if custom in ("", type(extractor).__qualname__):
            return extractor
    raise WrongExtractor(f"the settings are those of a {custom}, which cannot be built from them here")


def _from_fields(fields: Fields) -> Extractor:
    name = fields["feature_type"]
    if name not in tuple(extractor_types()):
        raise WrongExtractor(f"no extractor is registered for the type {name!r}")
    try:
        config_type = extractor_types()[str(name)].config_type
        for field in dataclasses.fields(config_type):
            if callable(field.default_factory) and hasattr(section := field.default_factory(), "to_dict"):
                fields.setdefault(field.name, section.to_dict())  # kaldifeat's configs want every section
            if isinstance(field.default, float) and isinstance(text := fields.get(field.name), str):
                fields[field.name] = float(text)  # YAML 1.1 takes 1e-10 for text
        extractor: Extractor = FeatureExtractor.from_dict(fields)
    except Exception as error:  # each extractor checks its settings and its packages in its own way
        raise WrongExtractor(f"the {name} extractor cannot be built: {str(error).rstrip('.')}") from error
    return extractor


def plain(value: object) -> object:
    """Returns a config as JSON data that is the same in every process. The device changes no value, and is left out."""
    if isinstance(value, (enum.Enum, os.PathLike, bytes, torch.dtype, np.dtype)):
        return str(value)
    if isinstance(value, np.generic):
        return plain(value.item())
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if isinstance(value, (set, frozenset)):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, dict):
        return {str(name): plain(each) for name, each in value.items() if name != "device"}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    return None if isinstance(value, torch.device) else getattr(value, "__qualname__", type(value).__qualname__)


def give_the_same_values(one: Extractor, other: Extractor, rate: int) -> bool:
    """Whether they do for a second of noise, at ``one``'s own sampling rate if it has any. False if either fails."""
    rate = getattr(getattr(one, "config", None), "sampling_rate", None) or rate
    loudness = np.geomspace(0.3, 1e-4, rate)
    audio = Audio((np.random.default_rng(0).normal(size=(1, rate)) * loudness).astype(np.float32), rate)

    def values_of(extractor: Extractor) -> Array:
        return compute_features(extractor, audio, frames=rate)

    try:
        with undisturbed_randomness(), torch.no_grad():
            return compare(values_of(one), lambda: values_of(other), storage_error=0).difference is None
    except Exception:  # an extractor can raise anything, and will again when it is needed
        return False
