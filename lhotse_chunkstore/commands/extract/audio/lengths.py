"""Measures the audio that Lhotse loads against what its recording declares, to tell of padding and wrong durations."""

import contextlib

from lhotse import AudioSource
from lhotse.audio import info

from ....codec.layout import Array
from ....features.lhotse_types import DataCut
from ....jobs.job import SourceError
from ....plugin.lhotse_audio import (
    WHOLE_WITHIN_SECONDS,
    Decoded,
    before_transforms,
    checked_samples,
    decode,
    is_about_length,
)
from .decoders import CommandOutput
from .sources import Source

#: The seconds up to which a difference in length is put down to rounding.
_ROUNDING_SECONDS = WHOLE_WITHIN_SECONDS
_MAKE_AGAIN = "make the recording again, as Recording.from_file does, and then its cuts"


class MeasuredSource(AudioSource):
    """Stands in for one of a cut's sources while Lhotse loads the cut. It reads through the task's source, if any."""

    def __init__(self, original: AudioSource, cut: DataCut, shared: Source | None, ready: Decoded | None) -> None:
        """``ready`` is the cut's audio, if that has been read already."""
        super().__init__(**vars(original))
        self._shared, self._ready = shared, ready
        self._declared_seconds, self._declared_rate = before_transforms(cut.recording)
        self._cut_end = cut.end
        self._starts_too_late = cut.recording is not None and cut.start > cut.recording.duration
        #: The seconds that the cut lacked, which are negative if it got too many.
        self.lacking = 0.0
        self._rate = self._declared_rate
        #: Where the read started, if there was one, and where its audio ended, if it gave any.
        self._offset: float | None = None
        self._end: float | None = None

    def load_audio(
        self, offset: float = 0.0, duration: float | None = None, force_opus_sampling_rate: int | None = None
    ) -> Array:
        self._offset = offset
        decoded = self._ready or self._decode(offset, duration, force_opus_sampling_rate)
        length = decoded.samples.shape[-1]
        self.lacking = (self._declared_seconds if duration is None else duration) - length / self._declared_rate
        self._rate = decoded.sampling_rate
        self._end = offset + decoded.seconds if length else None
        return checked_samples(decoded, duration)

    @property
    def is_short(self) -> bool:
        return self.lacking > _ROUNDING_SECONDS

    def fault(self) -> str | None:
        """Describes what makes the cut's samples wrong, even if Lhotse has taken them."""
        return self._failure_of_command() or self._wrong_rate()

    def error(self, text: str) -> SourceError:
        return SourceError(f"{self.source if isinstance(self.source, str) else self.type}: {text}")

    def _failure_of_command(self) -> str | None:
        """Describes the failure of its command, if that may be why the cut lacks audio."""
        output = self._shared and self._shared.decoder
        if isinstance(output, CommandOutput) and output.status and (self.is_short or self._gave_nothing):
            how = f"was killed by signal {-output.status}" if output.status < 0 else f"exited with {output.status}"
            return f"the command {how}, and did not give the cut's audio. Run it in a shell, and mend what it reports"
        return None

    def _wrong_rate(self) -> str | None:
        """Describes a sampling rate that is not the declared one. In a short cut, Lhotse would take it for rounding."""
        if self._rate == self._declared_rate or abs(self.lacking) <= _ROUNDING_SECONDS:
            return None
        rates = f"{self._rate} Hz, and its recording declares {self._declared_rate:g} Hz"
        return f"the audio is at {rates}. Restore the file, or {_MAKE_AGAIN}"

    def wrong_length(self, refused_for_length: bool) -> str | None:
        """Describes how its audio differs from what is declared, if that is why Lhotse failed."""
        if self._starts_too_late:
            return f"the cut starts after its recording, which declares {_text(self._declared_seconds)}. Mend the cut"
        if refused_for_length and self._end is not None and abs(self.lacking) > _ROUNDING_SECONDS:
            seconds = self._end
        elif self._gave_nothing and (known := self._length()) is not None and known <= (self._offset or 0):
            seconds = known
        elif self._gave_nothing and self._offset and (refused_for_length or self.is_short):  # its header is wrong too
            lengths = f"{_text(self._offset)}, and its recording declares {_text(self._declared_seconds)}"
            return f"the audio ends or is damaged before {lengths}. Restore the file"
        else:
            return None
        if abs(seconds - self._declared_seconds) <= _ROUNDING_SECONDS:
            return f"the cut ends at {_text(self._cut_end)}, after its recording. Shorten the cut"
        lengths = f"{_text(seconds)}, and its recording declares {_text(self._declared_seconds)}"
        return f"the audio lasts {lengths}. Restore the file, or {_MAKE_AGAIN}"

    @property
    def _gave_nothing(self) -> bool:
        return self._offset is not None and self._end is None

    def _decode(self, offset: float, duration: float | None, opus_rate: int | None) -> Decoded:
        if self._shared:
            if decoded := self._shared.read(offset, duration):
                return decoded
            if isinstance(output := self._shared.decoder, CommandOutput):
                return output.read_with_lhotse(offset, duration, opus_rate)
        return decode(self, offset, duration, opus_rate)

    def _length(self) -> float | None:
        """Returns the seconds of audio that its decoder or its file tells of."""
        decoder = self._shared and self._shared.decoder
        if decoder and decoder.seconds is not None:
            return decoder.seconds
        with contextlib.suppress(Exception):
            return float(info(self.source).duration) if self.type == "file" else None
        return None


def explain(error: Exception, sources: list[MeasuredSource]) -> SourceError | None:
    """Returns a plain error in place of Lhotse's, if it failed on a command or on the length of the audio."""
    refused_for_length = is_about_length(error)
    for source in sorted(sources, key=lambda each: -abs(each.lacking)):
        if text := source.fault() or source.wrong_length(refused_for_length):
            return source.error(text)
    return None


def _text(seconds: float) -> str:
    return f"{round(seconds, 3):.10g} s"
