"""Which tick an array is stored at. Every command asks ``choose_tick``, and docs/recipes.md gives the reasons."""

from collections.abc import Callable, Iterable

from ..codec.layout import DEFAULT_TICK_POWER, Array
from ..codec.precision import largest_magnitude, tick_for_blocks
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
