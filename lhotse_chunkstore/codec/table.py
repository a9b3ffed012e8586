"""The table of codecs."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from .. import storage_types
from ..errors import UnsupportedArrayError
from . import lossless, lossy
from .layout import DTYPES, Codec, CodecId, Layout, is_lossy_dtype, move_axis

LOSSLESS = Codec(
    id=CodecId.LOSSLESS,
    name="lossless",
    storage_type=storage_types.LOSSLESS,
    lossy=False,
    chunk_rows=lossless.chunk_rows,
    encode=lossless.encode,
    decode=lossless.check_run,
)
LILCOM = Codec(
    id=CodecId.LILCOM,
    name="lilcom",
    storage_type=storage_types.LILCOM,
    lossy=True,
    chunk_rows=lossy.lilcom_chunk_rows,
    encode=lossy.lilcom_encode,
    decode=lossy.lilcom_decode,
)
#: The codec of chunks that were copied from an ARM machine's files. Each chunk's method tells the decoder the same.
LILCOM_FUSED = replace(LILCOM, id=CodecId.LILCOM_FUSED, name="lilcom-fused")
RICE = Codec(
    id=CodecId.RICE,
    name="rice",
    storage_type=storage_types.RICE,
    lossy=True,
    chunk_rows=lossy.rice_chunk_rows,
    encode=lossy.rice_encode,
    decode=lossy.rice_decode,
    stand_in=lossy.nearest_multiples,
)

#: Every codec, by the byte that a descriptor has for it.
CODECS: dict[int, Codec] = {codec.id: codec for codec in (LOSSLESS, LILCOM, LILCOM_FUSED, RICE)}
#: The codecs that a user can ask for.
BY_NAME = {codec.name: codec for codec in (LILCOM, RICE, LOSSLESS)}


def codec_named(name: str) -> Codec:
    """Returns the codec that a user asked for. Raises ValueError if there is none of that name."""
    if name not in tuple(BY_NAME):
        raise ValueError(f"codec must be one of {', '.join(BY_NAME)}, not {name!r}.")
    return BY_NAME[name]


@functools.lru_cache(2048)  # a corpus has about one layout for each length of utterance
def plan(
    dtype: np.dtype[Any], shape: tuple[int, ...], codec: Codec, tick_power: int | None, time_axis: int = 0
) -> Layout:
    """Returns the layout for a new array, whose ``shape`` is the user's. Its rows are those along ``time_axis``.

    It is lossless if there is no tick, or if ``codec`` does not take the dtype. ``time_axis`` must not be negative.
    """
    if dtype.str not in DTYPES:
        raise UnsupportedArrayError(
            f"dtype {dtype} cannot be stored. Convert it to booleans, integers, or floating-point or "
            "complex numbers of up to 64 bits a part."
        )
    dtype = DTYPES[dtype.str]
    if tick_power is None or not (codec.lossy and is_lossy_dtype(dtype)):
        codec, tick_power = LOSSLESS, 0
    shape = move_axis(shape, time_axis, 0)
    rows = max(1, shape[0] if shape else 1)
    cols = max(1, math.prod(shape[1:]))
    try:
        return Layout(dtype, shape, codec, tick_power, codec.chunk_rows(rows, cols), time_axis)
    except ValueError as error:
        raise UnsupportedArrayError(f"{error}. Split the array, or reshape it.") from None
