"""A ``Kernel``'s two functions for mixing, in NumPy. They round as Lhotse's own mixing does."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .layout import Array


class Term(NamedTuple):
    """One of the things that a mix adds up."""

    #: Its powers, as float32 in C order.
    powers: Array
    #: The position in the mix of its first value, counted in values.
    offset: int
    gain: float


def exponentiate(values: Array) -> float:
    """Does the work of ``Kernel.exponentiate``."""
    return float(np.exp(values, out=values).sum())


def log_of_sum(terms: Sequence[Term], least: float, out: Array) -> None:
    """Does the work of ``Kernel.log_of_sum``."""
    sums = np.zeros(out.size, np.float32)
    for number, (powers, offset, gain) in enumerate(terms):
        overlap = sums[offset : offset + powers.size]
        overlap += powers.ravel()[: len(overlap)] * np.float32(gain)
        if number == 1:
            np.maximum(sums, least, out=sums)
    with np.errstate(divide="ignore"):
        np.log(sums.reshape(out.shape), out=out)
