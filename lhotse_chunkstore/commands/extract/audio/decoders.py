"""The decoders that serve all of a task's cuts of one audio source, with the samples that Lhotse's backends give.

Each is safe across threads. Where one gives None or raises, the cut goes to Lhotse's backends.
"""

import contextlib
import functools
import io
import os
import subprocess
import tarfile
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple, Protocol

import audioread
import numpy as np
from lhotse.audio import read_audio
from lhotse.utils import compute_num_samples

from ....features.sound_files import STEP_OF_16_BITS, SoundReader
from ....plugin.lhotse_audio import (
    AUDIOREAD,
    LIBSNDFILE,
    TORCHAUDIO_FFMPEG,
    Decoded,
    audio_backends_for,
    tar_and_member,
)
from .mp3 import Mp3Excerpts
from .scratch import BLOCK_SIZE, blocks_between, descriptor_at_start, scratch_file

#: The samples that torchaudio decodes at a time.
_SAMPLES_PER_BLOCK = 1 << 16
#: The tar files whose lists a process keeps, since a shard lasts for several tasks.
_MOST_TAR_LISTS = 2
#: The most bytes of a member that is copied. A tar file has few that are larger, so Lhotse soon lists those.
_LARGEST_MEMBER = 1 << 25
#: It is held while a file is listed, so that other threads wait for the list and make none of their own.
_LISTING = threading.Lock()


class Decoder(Protocol):
    """An open audio source."""

    #: The length of its audio, if that is known.
    seconds: float | None

    def read(self, offset: float, duration: float | None) -> Decoded | None:
        """Returns the audio from ``offset``, to the end if there is no ``duration``. It may be shorter."""


def open_file(path: str, reach: Callable[[], float], closing: contextlib.ExitStack) -> Decoder | None:
    """Returns the decoder of a file, or None if Lhotse is to decode each cut. ``closing`` takes what it opens.

    ``reach`` gives the seconds from its start that are worth decoding in advance.
    """
    backends = audio_backends_for(path)
    if in_tar := tar_and_member(path):
        member = copy_of_member(*in_tar) if backends[:1] == (LIBSNDFILE,) else None
        return _Libsndfile(closing.enter_context(member), closing) if member else None
    if backends[:1] == (LIBSNDFILE,):
        with contextlib.suppress(RuntimeError):  # it does not know the format
            return _Libsndfile(path, closing)
        backends = backends[1:]
    if backends and backends[0] in STREAMS and (seconds := reach()):
        with STREAMS[backends[0]](path) as stream:
            return SavedStream(stream, seconds, closing)
    return None


class CommandOutput:
    """The decoder of a command, which runs once. Its output waits in a temporary file."""

    def __init__(self, command: str, closing: contextlib.ExitStack) -> None:
        # Through a pipe, as in Lhotse: sox writes another header to a file.
        with subprocess.Popen(command, shell=True, stdout=subprocess.PIPE, bufsize=0) as process:
            assert process.stdout
            pipe = process.stdout
            try:
                self._output = closing.enter_context(scratch_file(iter(lambda: pipe.read(BLOCK_SIZE), b"")))
            except BaseException:
                process.kill()
                raise
        #: The command's exit status, which Lhotse ignores.
        self.status = process.returncode
        self._libsndfile = None
        if audio_backends_for(None)[:1] == (LIBSNDFILE,):
            with contextlib.suppress(RuntimeError):
                self._libsndfile = _Libsndfile(self._output, closing)
        self.seconds = self._libsndfile.seconds if self._libsndfile else None

    def read(self, offset: float, duration: float | None) -> Decoded | None:
        return self._libsndfile.read(offset, duration) if self._libsndfile else None

    def read_with_lhotse(self, offset: float, duration: float | None, opus_rate: int | None) -> Decoded:
        """Gives the output to Lhotse's backends, which take it in memory."""
        if self.seconds is not None and offset >= self.seconds:
            raise EOFError("the cut starts after the command's output")
        descriptor, output = self._output.fileno(), _Output()
        output.writelines(blocks_between(descriptor, 0, os.fstat(descriptor).st_size))
        output.seek(0)
        return Decoded(*read_audio(output, offset, duration, opus_rate))


class _Output(io.BytesIO):
    def __repr__(self) -> str:
        """Returns what the backends' errors call it."""
        return "the command's output"


class _Libsndfile:
    """The decoder of a path or of a temporary file that libsndfile reads. It stays open if its format allows."""

    def __init__(self, file: str | IO[bytes], closing: contextlib.ExitStack) -> None:
        self._file = file
        #: Threads take turns at a temporary file, and each opens a path for itself.
        self._turn = contextlib.nullcontext() if isinstance(file, str) else threading.Lock()
        reader = self._open()
        self._idle = [reader]
        closing.callback(self._close)
        self._rate, self._length = reader.samplerate, reader.frames
        self.seconds: float | None = self._length / self._rate
        self._excerpts = None
        if not reader.is_exact and reader.format == "MP3":
            opened = closing.enter_context(open(file, "rb", buffering=0)) if isinstance(file, str) else file  # noqa: SIM115
            self._excerpts = Mp3Excerpts(opened.fileno())

    def read(self, offset: float, duration: float | None) -> Decoded:
        if self._excerpts and duration is not None:
            first, count = compute_num_samples(offset, self._rate), compute_num_samples(duration, self._rate)
            if first + count <= self._length and (samples := self._excerpts.read(first, count)) is not None:
                return Decoded(samples, self._rate)
        with self._turn:
            try:
                reader = self._idle.pop()
            except IndexError:
                reader = self._open()
            try:
                decoded = reader.read_seconds(offset, duration)
            except BaseException:
                reader.close()
                raise
            if reader.is_exact:
                self._idle.append(reader)
            else:
                reader.close()
        return decoded

    def _open(self) -> SoundReader:
        return SoundReader(self._file if isinstance(self._file, str) else descriptor_at_start(self._file))

    def _close(self) -> None:
        for reader in self._idle:
            reader.close()


# Streams, for those of Lhotse's audio backends that cannot seek, and so start anew for each cut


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


# The members of tar files, such as Shar's, for each of which Lhotse would list the file again


def copy_of_member(path: str, member: str) -> IO[bytes] | None:
    """Returns a temporary copy of a member, or None unless it is a small regular file. Raises for a compressed tar."""
    with open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        with _LISTING:
            places = _places_in(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return scratch_file(blocks_between(file.fileno(), *places[member])) if member in places else None


@functools.lru_cache(_MOST_TAR_LISTS)
def _places_in(path: str, stamp: tuple[int, ...]) -> dict[str, tuple[int, int]]:
    """Returns where each small regular member's bytes start and stop. Of two with one name, the later counts."""
    with tarfile.open(path, "r:") as tar:
        members = {each.name: each for each in tar}
    regular = (
        each for each in members.values() if each.isreg() and not each.issparse() and each.size <= _LARGEST_MEMBER
    )
    return {each.name: (each.offset_data, each.offset_data + each.size) for each in regular}
