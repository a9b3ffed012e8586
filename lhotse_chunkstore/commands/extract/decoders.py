"""The decoders that serve all of a task's cuts of one audio source, with the samples that Lhotse's backends give.

Each is safe across threads. Where one gives None or raises, the cut goes to Lhotse's backends.
"""

import contextlib
import io
import os
import subprocess
import threading
from collections.abc import Callable
from typing import IO, Protocol

from lhotse.audio import read_audio
from lhotse.utils import compute_num_samples

from ...features.sound_files import SoundReader
from ...plugin.lhotse_audio import LIBSNDFILE, Decoded, audio_backends_for, tar_and_member
from .mp3 import Mp3Excerpts
from .scratch import BLOCK_SIZE, blocks_between, descriptor_at_start, scratch_file
from .streams import STREAMS, SavedStream
from .tar_members import copy_of_member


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
        descriptor = self._output.fileno()
        output = b"".join(blocks_between(descriptor, 0, os.fstat(descriptor).st_size))
        return Decoded(*read_audio(io.BytesIO(output), offset, duration, opus_rate))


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
