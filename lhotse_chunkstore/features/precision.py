"""The precision at which arrays are stored: the tick of one array, and the codec and the tick of an extraction.

Every command asks ``choose_tick``, and docs/reference/storage.md gives the reasons. ``migrate`` and ``export`` do too,
so this module imports neither Lhotse nor torch.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..codec.chunks import Slab
from ..codec.encoding import blocks_of, encode_array, rows_of
from ..codec.layout import DEFAULT_TICK_POWER, Array, Layout, check_tick_power, half_tick, is_lossy_dtype
from ..codec.precision import largest_magnitude, tick_for_blocks
from ..codec.table import BY_NAME, LILCOM, LOSSLESS, codec_named, plan
from .types import feature_type

#: A magnitude that natural logarithms of speech, and their cepstra, always reach beyond.
_LEAST_PEAK = 2


class Precision(NamedTuple):
    """The codec and the tick with which an extraction stores its arrays."""

    #: The name of the codec, which is all that a worker needs of it.
    codec: str
    #: The tick power of every array. It is None if the codec is lossless, or if each gets the tick that its values
    #: need.
    tick_power: int | None
    #: The coarsest tick power that an array may then get, which in a repair is that of the stored ones.
    coarsest: int | None = None

    def __str__(self) -> str:
        if self.codec == LOSSLESS.name:
            return "losslessly"
        if self.tick_power is None:
            return f"with the {self.codec} codec, each array at the tick that its values need, or else losslessly"
        error = half_tick(self.tick_power)
        return f"with the {self.codec} codec at tick power {self.tick_power}, to within {error:.6g}"

    def encode(self, values: Array, time_axis: int = 0) -> tuple[Layout, Iterator[Slab]]:
        """Returns the layout of an array at this precision, and its chunks, which are encoded as they are taken."""
        codec = BY_NAME[self.codec]
        rows = np.moveaxis(values, time_axis, 0) if time_axis else values
        tick_power = None
        if codec.lossy and is_lossy_dtype(values.dtype):
            tick_power = choose_tick(self.tick_power, "", lambda: blocks_of(rows.shape, rows_of(rows)), self.coarsest)
        layout = plan(values.dtype, values.shape, codec, tick_power, time_axis)
        return layout, encode_array(layout, rows_of(rows))


#: The precision that keeps every bit.
EXACT = Precision(LOSSLESS.name, None)


def choose_tick(
    given: int | None,
    type_name: str | None,
    blocks: Callable[[], Iterable[Array]],
    earlier: int | None = None,
) -> int | None:
    """Returns the tick power for an array of floats, or None to store it exactly.

    A tick that is ``given`` is obeyed. Otherwise it is that of the features' type, or else what the values in
    ``blocks`` need, and never coarser than the ``earlier`` one at which the array was stored. A custom array has no
    ``type_name``, and stays exact if it was.
    """
    if given is not None:
        return int(given)
    if type_name is None and earlier is None:
        return None
    needed = feature_type(type_name or "").tick_power
    may_be_mislabelled = needed == DEFAULT_TICK_POWER and earlier is None
    if needed is None or (may_be_mislabelled and _belie_their_type(blocks())):
        needed = tick_for_blocks(blocks())
    if needed is None or earlier is None:
        return needed
    return min(needed, earlier)


def check_choice(codec: str | None, tick_power: int | None) -> None:
    """Checks that a user's codec and tick power are valid and go together. Raises ValueError if not."""
    is_lossless = codec is not None and not codec_named(codec).lossy
    if tick_power is not None:
        check_tick_power(tick_power)
        if is_lossless:
            raise ValueError("tick_power does not go with codec='lossless', which keeps every bit.")


def choose_precision(
    type_name: str, codec: str | None, tick_power: int | None, stored: Precision | None = None
) -> tuple[Precision, str]:
    """Chooses how an extraction stores features of this type, where the user has left ``codec`` or the tick open.

    Returns the precision, and the words that follow "stored" to tell the user what was chosen and why. ``stored`` is
    the precision of the features that are being repaired.
    """
    has_own_tick = feature_type(type_name).tick_power is not None
    reason = ""
    if codec is None and tick_power is None:
        if stored:
            codec, reason = stored.codec, ", like the others"
        elif has_own_tick:
            codec, reason = LILCOM.name, ", which suits their type"
        else:
            codec, reason = LOSSLESS.name, ", since no tick is known to suit them"
    earlier = stored.tick_power if stored else None
    if codec == LOSSLESS.name:
        precision = EXACT
    elif has_own_tick or tick_power is not None:
        precision = Precision(codec or LILCOM.name, choose_tick(tick_power, type_name, lambda: (), earlier))
    else:
        precision = Precision(codec or LILCOM.name, None, earlier)
    return precision, f"{precision}{reason}"


def _belie_their_type(blocks: Iterable[Array]) -> bool:
    """Returns whether values are too small to be what their type says.

    Lhotse calls whatever it imports from Kaldi fbank, posteriors too.
    """
    return all(largest_magnitude(block) <= _LEAST_PEAK for block in blocks)
