"""Tells one extractor from another: by its config as JSON data, and by what it gives for some audio."""

import dataclasses
import enum
import os

import numpy as np
import torch

from ..codec.layout import Array
from .comparing import compare, undisturbed_randomness
from .lhotse_types import Extractor
from .recomputing import Audio, compute_features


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
