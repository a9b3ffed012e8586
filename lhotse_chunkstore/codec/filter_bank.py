"""The settings by which a kernel turns samples into log-mel features."""

from typing import NamedTuple

from .layout import Array

#: The smallest FFT that a kernel does. csrc/kernel.h has the same number.
MIN_FFT_SIZE = 4


class FilterBank(NamedTuple):
    """The steps from a frame's samples to its features. The C takes these fields by their positions."""

    #: The float32 factor of each sample of a frame, so its length is the frame's.
    window: Array
    #: The float32 weights, in C order: for each of the ``bins``, a row of ``fft_size // 2 + 1``.
    filters: Array
    bins: int
    #: A power of two, to which a frame is padded with zeros.
    fft_size: int
    #: The samples from the start of one frame to that of the next.
    shift: int
    #: The samples by which the first frame starts before the audio, which is mirrored at both ends.
    lead: int
    removes_mean: bool
    preemphasis: float
    #: The floor under a filter's energy, before its logarithm is taken.
    least: float
