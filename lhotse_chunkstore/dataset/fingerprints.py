"""Turns an extractor's config or state into JSON data that is the same in every process, to tell it from another."""

import dataclasses
import enum
import json
import os
import types
from collections.abc import Iterator

import numpy as np
import torch
import xxhash
from lhotse import FeatureExtractor

#: Of ``__reduce_ex__``, which shows an object's state as pickle sees it.
_PICKLE_PROTOCOL = 4


def state_digest(extractor: object) -> str:
    """It covers the attributes at any depth, and not the code of their classes."""
    return xxhash.xxh3_64_hexdigest(json.dumps(plain(vars(extractor)), sort_keys=True).encode())


def plain(value: object, around: tuple[int, ...] = ()) -> object:
    """The device is left out, since it changes no value."""
    if isinstance(value, (enum.Enum, os.PathLike, bytes, torch.dtype, np.dtype)):
        return str(value)
    if isinstance(value, np.generic):
        return plain(value.item())
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return xxhash.xxh3_64_hexdigest(value.tobytes())
    if isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType)):
        return getattr(value, "__qualname__", value.__name__)
    if id(value) in around or isinstance(value, torch.device):
        return None
    around = (*around, id(value))
    if isinstance(value, (list, tuple)):
        return [plain(each, around) for each in value]
    if isinstance(value, (set, frozenset)):
        return sorted((plain(each, around) for each in value), key=repr)
    if isinstance(value, dict):
        return {str(name): plain(each, around) for name, each in value.items() if name != "device"}
    return plain(_contents(value), around)


def _contents(value: object) -> object:
    """Of an object that it cannot look into, it gives the type."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (torch.nn.Module, FeatureExtractor)):
        return type(value), vars(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    try:
        if isinstance(value, types.FunctionType):
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__code__, value.__defaults__, value.__kwdefaults__, closure
        reduced = value.__name__ if isinstance(value, np.ufunc) else value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # an object may refuse with any
        return type(value)
    return reduced if isinstance(reduced, str) else [list(x) if isinstance(x, Iterator) else x for x in reduced]
