"""Which tick an array is stored at. Every command asks ``choose_tick``, and docs/recipes.md gives the reasons.

The codec and the tick of an extraction.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..codec.chunks import Slab
from ..codec.encoding import encode_array, rows_of
from ..codec.layout import DEFAULT_TICK_POWER, Array, Layout, check_tick_power
from ..codec.precision import largest_magnitude, tick_for_blocks
from ..codec.table import BY_NAME, LILCOM, LOSSLESS, codec_named, plan
from .settings import ExtractorSettings
from .types import feature_type

#: Natural logarithms of speech, and their cepstra, always reach beyond this.
_LEAST_PEAK = 2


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
    if needed is None or (needed == DEFAULT_TICK_POWER and earlier is None and _belie_their_type(blocks())):
        needed = tick_for_blocks(blocks())
    return needed if needed is None or earlier is None else min(needed, earlier)


def _belie_their_type(blocks: Iterable[Array]) -> bool:
    """Lhotse calls whatever it imports from Kaldi fbank, posteriors too."""
    return all(largest_magnitude(block) <= _LEAST_PEAK for block in blocks)


class Precision(NamedTuple):
    #: Its name, which is all that a worker needs of it.
    codec: str
    #: None if the codec is lossless, or if each array gets the tick that its values need.
    tick_power: int | None

    def __str__(self) -> str:
        if self.codec == LOSSLESS.name:
            return "losslessly"
        if self.tick_power is None:
            return f"with the {self.codec} codec, each array at the tick that its values need, or else losslessly"
        return f"with the {self.codec} codec at tick power {self.tick_power}, to within {2.0**self.tick_power / 2:.6g}"

    def encode(self, values: Array) -> tuple[Layout, Iterator[Slab]]:
        codec = BY_NAME[self.codec]
        tick_power = choose_tick(self.tick_power, "", lambda: [values]) if codec.lossy else None
        layout = plan(values.dtype, values.shape, codec, tick_power)
        return layout, encode_array(layout, rows_of(values))


EXACT = Precision(LOSSLESS.name, None)


def check_choice(codec: str | None, tick_power: int | None) -> None:
    is_lossless = codec is not None and not codec_named(codec).lossy
    if tick_power is not None:
        check_tick_power(tick_power)
        if is_lossless:
            raise ValueError("tick_power does not go with codec='lossless', which keeps every bit.")


def choose_precision(
    settings: ExtractorSettings, codec: str | None, tick_power: int | None, stored: Precision | None = None
) -> tuple[Precision, str]:
    """Also returns a sentence that says what was chosen. ``stored`` is that of the features that are being repaired."""
    name = settings.type_name
    has_own_tick = feature_type(name).tick_power is not None
    reason, earlier = "", stored.tick_power if stored else None
    if codec is None and tick_power is None and stored:
        codec, reason = stored.codec, ", like the others"
    elif codec is None and tick_power is None:
        codec = LILCOM.name if has_own_tick else LOSSLESS.name
        reason = ", which suits their type" if has_own_tick else ", since no tick is known to suit them"
    if codec == LOSSLESS.name:
        precision = EXACT
    elif has_own_tick or tick_power is not None:
        precision = Precision(codec or LILCOM.name, choose_tick(tick_power, name, tuple, earlier))
    else:
        precision = Precision(codec or LILCOM.name, None)
    return precision, f"The {settings.fields()['feature_type']} features are stored {precision}{reason}."
