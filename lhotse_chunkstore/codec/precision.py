"""Whether a tick suits an array, judged by the share of its values that the tick ruins."""

from typing import NamedTuple

from .engine import ENGINE
from .layout import Array, for_a_kernel

#: Every write is checked, so only about this many values are looked at.
_SAMPLE = 128
#: A share of fewer values than this says too little.
_FEWEST_VALUES = 16
_SIZES = bytes(range(256))


class _Rule(NamedTuple):
    #: A value is ruined if it is smaller than this many ticks, and the array if over this share of its values is.
    ticks: int
    share: float
    effect: str


#: At the default tick, log-mel speech has 0.2% under one tick and 6% under 32, features of unit variance 3% and
#: 68%, and a power spectrogram 88% and 98%.
_RULES = (
    _Rule(1, 0.25, "are smaller than the tick, so nothing is left of them"),
    _Rule(32, 0.9, "are smaller than 32 ticks, so they keep 5 bits at best"),
)


def describe_loss(array: Array, tick_power: int) -> str | None:
    """Says what the tick does to the array, if that is too much. A sample decides.

    Whole numbers of ticks, such as zeros and masks, are left out, since rounding restores them.
    """
    stride = (array.size // _SAMPLE) | 1  # odd, so that it does not keep to a few columns of the usual even widths
    sample = for_a_kernel(array.flat[::stride])
    sizes = ENGINE.kernel.sizes_in_ticks(sample, sample.itemsize, tick_power)
    if len(sizes) < _FEWEST_VALUES:
        return None
    for rule in _RULES:
        ruined = len(sizes) - len(sizes.translate(None, _SIZES[: rule.ticks]))
        share = ruined / len(sizes)
        if share > rule.share:
            return f"{share:.0%} of its values {rule.effect}"
    return None
