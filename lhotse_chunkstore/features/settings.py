"""An extractor's settings, which tell it from another and from which it is built again.

They are its config as JSON data. Where that may not tell all, two extractors are told apart by what they give for some
audio.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import json
import math
import os
from pathlib import PurePath
from typing import NamedTuple, cast

import numpy as np
import torch
import xxhash
import yaml
from lhotse import FeatureExtractor

from ..archive.names import LARGEST_SETTINGS_FILE, SETTINGS_ID_DIGITS
from ..codec.layout import Array
from ..plugin.lhotse_internals import ExtractorClass, extractor_types, frame_shift_setting, is_lhotses_own
from .comparison import compare, model_rounding, undisturbed_randomness
from .computation import as_array, noise
from .fbank import as_lhotses
from .lhotse_types import Extractor
from .types import feature_type

#: The field that has the name of the extractor's class, where its config may not tell all. In files that 0.2.0 saved, a
#: digest follows the name.
_CUSTOM = "custom_extractor"
#: The distance in samples within which a frame shift counts as a whole number of them.
_SAMPLE_TOLERANCE = 1e-6
#: The number of extractors that are cached, since each track that falls back asks for one. A corpus has few.
_EXTRACTORS_KEPT = 16

_Fields = dict[str, object]


class WrongExtractor(Exception):
    """The error for a kind of features, or for some settings, that have no extractor. The message says why."""


class ExtractorSettings(NamedTuple):
    """The fields of Lhotse's YAML for an extractor, less the device. With no sampling rate, they take the audio's."""

    #: The fields as JSON, sorted. The names of archives hold its digest, so it must never change for the same fields.
    text: str

    @classmethod
    def from_fields(cls, fields: _Fields) -> "ExtractorSettings":
        return cls(json.dumps(fields, sort_keys=True, default=str))

    @classmethod
    def of(cls, extractor: Extractor, is_as_built: bool = True) -> "ExtractorSettings":
        """Returns an extractor's settings. They name its class too, unless it is Lhotse's and ``is_as_built``."""
        config = getattr(extractor, "config", None)
        if config and hasattr(config, "to_dict"):
            config = config.to_dict()
        data = _as_plain_data(config)
        fields = data if isinstance(data, dict) else {}
        fields["feature_type"] = extractor.name
        if not (is_as_built and is_lhotses_own(type(as_lhotses(extractor)))):
            fields[_CUSTOM] = type(extractor).__qualname__
        return cls.from_fields(fields)

    @classmethod
    def of_users(cls, extractor: Extractor, rate: int) -> "ExtractorSettings":
        """Returns the settings of a user's object, whose config or layers may have changed since it was built."""
        settings = cls.of(extractor)
        with contextlib.suppress(WrongExtractor):
            if not settings.are_complete or give_the_same_values(extractor, settings.build(rate), rate):
                return settings
        return cls.of(extractor, is_as_built=False)

    @classmethod
    def from_yaml(cls, content: bytes) -> "ExtractorSettings":
        """Returns the settings in a file's content. Raises WrongExtractor unless it is a small mapping with a type."""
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

    def fields(self) -> _Fields:
        return dict(json.loads(self.text))

    @property
    def id(self) -> str:
        """The short digest by which the names of archives and of the settings' file refer to them."""
        return "x" + xxhash.xxh3_64_hexdigest(self.text.encode())[:SETTINGS_ID_DIGITS]

    @property
    def type_name(self) -> str:
        """The type whose facts hold for their features. It is empty for an fbank without its logarithm."""
        fields = self.fields()
        return str(fields["feature_type"]) if fields.get("use_log_fbank", True) else ""

    @property
    def are_complete(self) -> bool:
        """Whether what is built from them is sure to be the extractor that they were saved for."""
        return _CUSTOM not in self.fields()

    @property
    def follows_the_audio(self) -> bool:
        """Whether they name no sampling rate, and take that of the audio."""
        return self == self.at_any_rate() and _works_at_any_rate(self.fields())

    def at_any_rate(self) -> "ExtractorSettings":
        """Returns them without their sampling rate, if their type can do without."""
        fields = self.fields()
        if _works_at_any_rate(fields):
            fields.pop("sampling_rate", None)
        return self.from_fields(fields)

    def build(self, rate: int) -> Extractor:
        """Returns their extractor, on the CPU and for audio at ``rate``. Raises WrongExtractor."""
        return _build(self, rate)


def give_the_same_values(one: Extractor, other: Extractor, rate: int, is_a_moved_model: bool = False) -> bool:
    """Returns whether two extractors give the same values for a second of noise, and False if either fails.

    The noise is at ``one``'s own sampling rate, if it has any.
    """
    rate = getattr(getattr(one, "config", None), "sampling_rate", None) or rate
    audio = noise(1, rate)

    def values_of(extractor: Extractor) -> Array:
        values = np.atleast_1d(as_array(extractor.extract(audio.samples, rate)))
        return values.reshape(len(values), -1)

    try:
        with undisturbed_randomness(), torch.no_grad():
            values = values_of(one)
            allowed = model_rounding(values) if is_a_moved_model else 0
            return compare(values, lambda: values_of(other), allowed).difference is None
    except Exception:  # an extractor can raise anything, and will again when it is needed
        return False


def is_whole_samples(frame_shift: float, rate: int) -> bool:
    """Returns whether a frame shift is a whole number of samples. Lhotse counts frames wrongly for any other."""
    samples = frame_shift * rate
    return 0.5 < samples < math.inf and abs(samples - round(samples)) < _SAMPLE_TOLERANCE


def _works_at_any_rate(fields: _Fields) -> bool:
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


def _from_fields(fields: _Fields) -> Extractor:
    """Returns the extractor that Lhotse builds from the fields of its YAML. Raises WrongExtractor."""
    name = fields["feature_type"]
    if name not in tuple(extractor_types()):
        raise WrongExtractor(f"no extractor is registered for the type {name!r}")
    try:
        extractor_class = extractor_types()[str(name)]
        config_type = extractor_class.config_type
        for field in dataclasses.fields(config_type):
            if callable(field.default_factory) and hasattr(section := field.default_factory(), "to_dict"):
                fields.setdefault(field.name, section.to_dict())  # kaldifeat's configs want every section
            if isinstance(field.default, float) and isinstance(text := fields.get(field.name), str):
                fields[field.name] = float(text)  # YAML 1.1 takes 1e-10 for text
        extractor: Extractor
        if hasattr(config_type, "from_dict"):
            extractor = FeatureExtractor.from_dict(fields)
        else:
            del fields["feature_type"]
            extractor = from_config(extractor_class, _as_dataclass(config_type, fields))
    except Exception as error:  # each extractor checks its settings and its packages in its own way
        raise WrongExtractor(f"the {name} extractor cannot be built: {str(error).rstrip('.')}") from error
    return extractor


def from_config(extractor_class: ExtractorClass, config: object) -> Extractor:
    """Returns an extractor of this class. Some take no config, and make their own."""
    first = next(iter(inspect.signature(extractor_class).parameters.values()), None)
    if first and (first.default in (None, first.empty) or dataclasses.is_dataclass(first.default)):
        return cast(Extractor, extractor_class(config))
    extractor = extractor_class()
    if config not in (extractor_class.config_type(), getattr(extractor, "config", None)):
        raise TypeError("its class takes no config, so pass the object itself")
    return cast(Extractor, extractor)


def _as_dataclass(config_type: type, fields: _Fields) -> object:
    """Returns the config with these fields. Their defaults tell what JSON has lost: sections, tuples and paths."""
    restored = dict(fields)
    for field in dataclasses.fields(config_type):
        default = field.default_factory() if callable(field.default_factory) else field.default
        value = fields.get(field.name)
        if value is not None and value == _as_plain_data(default):
            restored[field.name] = default
        elif isinstance(value, dict) and dataclasses.is_dataclass(default):
            restored[field.name] = _as_dataclass(type(default), value)
        elif isinstance(value, (list, str)) and isinstance(default, (tuple, PurePath)):
            restored[field.name] = type(default)(value)  # type: ignore[arg-type]
    return config_type(**restored)


def _as_plain_data(value: object) -> object:
    """Returns a config as JSON data that is the same in every process. The device changes no value, and is left out."""
    if isinstance(value, (enum.Enum, os.PathLike, bytes, torch.dtype, np.dtype)):
        return str(value)
    if isinstance(value, np.generic):
        return _as_plain_data(value.item())
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return list(map(_as_plain_data, value))
    if isinstance(value, (set, frozenset)):
        return sorted(map(_as_plain_data, value), key=repr)
    if isinstance(value, dict):
        return {str(name): _as_plain_data(each) for name, each in value.items() if name != "device"}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _as_plain_data({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    if isinstance(value, torch.device):
        return None
    return getattr(value, "__qualname__", type(value).__qualname__)
