"""Decodes files once for those of Lhotse's audio backends that cannot seek, and so start anew for each cut."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import audioread
import numpy as np
from lhotse.utils import compute_num_samples

from ...features.sound_files import STEP_OF_16_BITS
from ...plugin.lhotse_audio import AUDIOREAD, TORCHAUDIO_FFMPEG, Decoded
from .scratch import blocks_between, scratch_file

#: The samples that torchaudio decodes at a time.
_SAMPLES_PER_BLOCK = 1 << 16


class Stream(NamedTuple):
    """A file's samples from its start, as a backend decodes them."""

    sampling_rate: int
    channels: int
    #: The samples, with the channels interleaved.
    blocks: Iterable[bytes]
    dtype: str
    #: The backend's rounding of seconds to samples, at a sampling rate.
    to_samples: Callable[[float, int], int]


@contextlib.contextmanager
def _audioread_stream(path: str) -> Iterator[Stream]:
    with audioread.audio_open(path) as file:
        yield Stream(file.samplerate, file.channels, file, "<i2", lambda seconds, rate: round(seconds * rate))


@contextlib.contextmanager
def _torchaudio_stream(path: str) -> Iterator[Stream]:
    from torchaudio.io import StreamReader

    reader = StreamReader(path)
    source = reader.get_src_stream_info(reader.default_audio_stream)
    reader.add_audio_stream(_SAMPLES_PER_BLOCK, -1, filter_desc="aformat=sample_fmts=fltp")  # -1 drops no block
    blocks = (block.clone().numpy().tobytes() for (block,) in reader.stream())  # a clone is a plain tensor
    yield Stream(int(source.sample_rate), source.num_channels, blocks, "float32", compute_num_samples)


#: The function that opens a file's stream, by the name of the backend whose samples it gives.
STREAMS = {AUDIOREAD: _audioread_stream, TORCHAUDIO_FFMPEG: _torchaudio_stream}


class SavedStream:
    """The decoder of a stream. The samples of its first ``reach`` seconds wait in a temporary file."""

    def __init__(self, stream: Stream, reach: float, closing: contextlib.ExitStack) -> None:
        self._stream = stream._replace(blocks=())
        #: The bytes of one sample of all channels.
        self._width = np.dtype(stream.dtype).itemsize * stream.channels
        self.seconds: float | None = None
        self._samples = closing.enter_context(scratch_file(self._up_to(reach, stream.blocks)))

    def read(self, offset: float, duration: float | None) -> Decoded | None:
        rate, channels, _, dtype, to_samples = self._stream
        descriptor = self._samples.fileno()
        size = os.fstat(descriptor).st_size
        start = to_samples(offset, rate) * self._width
        stop = size if duration is None else start + to_samples(duration, rate) * self._width
        if not 0 <= start < stop or (stop >= size and self.seconds is None):
            return None
        samples = np.frombuffer(bytearray().join(blocks_between(descriptor, start, stop)), dtype)
        if samples.dtype.kind == "i":
            samples = samples * STEP_OF_16_BITS
        return Decoded(samples.reshape(-1, channels).T, rate)

    def _up_to(self, reach: float, blocks: Iterable[bytes]) -> Iterator[bytes]:
        """Passes on the blocks of the first ``reach`` seconds, and sets ``seconds`` if the audio ends before."""
        size, per_second = 0, self._width * self._stream.sampling_rate
        for block in blocks:
            yield block
            size += len(block)
            if size > reach * per_second:
                return
        self.seconds = size / per_second
