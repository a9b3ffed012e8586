"""The shape of what an extractor gives for a custom field: which of its axes is time, if any is.

One result cannot tell, since a vector can be as long as a cut has frames. So the extractor is run on noise of two
lengths, and time is the axis that grows.
"""

import math
from numbers import Real
from typing import NamedTuple

from lhotse.array import seconds_to_frames

from ...features.computation import shape_for_noise
from ...features.lhotse_types import Extractor
from ...jobs.job import JobError
from ...manifests.items import Item
from ...plurals import counted

#: The seconds of the shorter noise. The other has a second more, or two frames if those are longer.
_SHORT_SECONDS = 2
#: The longest frame shift that counts as one. The extractor of a vector can name anything.
_LONGEST_SHIFT = 30
#: The length to which Whisper's encoder has all audio padded. Its result has one size, and yet has time.
_WHISPERS_SECONDS = 30
#: A result's frames may be off from its duration by the greater of these, since a model's convolutions drop some at the
#: ends. With more, a window would load the frames of another time.
_SLACK_FRAMES = 2
_SLACK_SECONDS = 0.1


class FieldShape(NamedTuple):
    """The shape of an extractor's results, for audio of one sampling rate and number of channels."""

    #: The shape of one of them.
    example: tuple[int, ...]
    #: The axis of time, or None for a vector or any other array of one size.
    time_axis: int | None = None
    frame_shift: float = 0.0
    #: The frames by which a result is shorter than its audio.
    lost_frames: int = 0

    def with_frames(self, frames: int) -> tuple[int, ...]:
        """Returns the shape of a result that has so many frames, if it has any."""
        return tuple(frames if axis == self.time_axis else length for axis, length in enumerate(self.example))

    def frames_of(self, seconds: float) -> int:
        """Returns about the number of frames that it gives for so much audio."""
        return int(seconds_to_frames(seconds, self.frame_shift)) - self.lost_frames

    def fault_of(self, shape: tuple[int, ...], seconds: float) -> str | None:
        """Returns what is wrong with the shape of the result for so much audio, and the remedy. None if it is right."""
        gave = f"the extractor gave shape {shape} for these {seconds:g} s"
        if not math.prod(shape):
            return f"{gave}, which holds nothing. Filter such cuts out"
        if not self.allows(shape):
            return f"{gave}, and {self.example} for other audio. Only the axis of time may differ"
        if self.time_axis is None:
            return None
        expected = seconds_to_frames(seconds, self.frame_shift)
        if abs(shape[self.time_axis] - expected) * self.frame_shift > slack(self.frame_shift):
            return (
                f"{gave}, which have {counted(expected, 'frame[s]')} at its frame_shift of {self.frame_shift:g} s. "
                "Mend that, or have it leave out its padding"
            )
        return None

    def allows(self, shape: tuple[int, ...]) -> bool:
        """Returns whether the shape is the example's, but for the length of time."""
        return len(shape) == len(self.example) and shape == self.with_frames(shape[self.time_axis or 0] if shape else 0)

    def manifest(self, storage_fields: Item, frames: int, start: float) -> Item:
        """Returns the ``Array`` or the ``TemporalArray`` of a stored result, as plain data."""
        array = storage_fields | {"shape": list(self.with_frames(frames))}
        if self.time_axis is None:
            return array
        return {"array": array, "temporal_dim": self.time_axis, "frame_shift": self.frame_shift, "start": start}


def slack(frame_shift: float) -> float:
    """Returns the seconds by which an array with this frame shift may be longer or shorter than its audio."""
    return max(_SLACK_FRAMES * frame_shift, _SLACK_SECONDS) * (1 + 1e-9)


def measure_shape(extractor: Extractor, rate: int, channels: int) -> FieldShape:
    """Returns the shape of an extractor's results. Raises JobError if no field can hold them, and what it raises."""
    shift = _frame_shift_of(extractor)
    added = max(1, 2 * shift)
    short = shape_for_noise(extractor, _SHORT_SECONDS, rate, channels)
    long = shape_for_noise(extractor, _SHORT_SECONDS + added, rate, channels)
    if short == long:
        lengths = [length for length in short if length > 1]
        if len(lengths) > 1 and any(math.isclose(length * shift, _WHISPERS_SECONDS) for length in lengths):
            raise JobError(
                f"The {extractor.name} extractor gives shape {short}, which is {_WHISPERS_SECONDS} s of frames, "
                "whatever the length of the audio. Have it leave out its padding."
            )
        return FieldShape(short)

    gives = f"The {extractor.name} extractor gives shape {short} for {_SHORT_SECONDS} s of audio, and {long} for"
    gives += f" {_SHORT_SECONDS + added:g} s."
    growing = [axis for axis, (one, other) in enumerate(zip(short, long, strict=False)) if one != other]
    if len(short) != len(long) or len(growing) > 1:
        raise JobError(f"{gives} A field needs time on one axis, or on none. Change what it returns.")
    (axis,) = growing
    if not shift or abs((long[axis] - short[axis]) * shift - added) > slack(shift):
        raise JobError(f"{gives} That does not go with its frame_shift, so windows would load wrongly. Mend it.")
    return FieldShape(short, axis, shift, seconds_to_frames(_SHORT_SECONDS, shift) - short[axis])


def _frame_shift_of(extractor: Extractor) -> float:
    """Returns the extractor's frame shift, or 0 if it has none."""
    try:
        shift = extractor.frame_shift
    except (AttributeError, NotImplementedError):
        return 0.0
    return float(shift) if isinstance(shift, Real) and 0 < shift <= _LONGEST_SHIFT else 0.0
