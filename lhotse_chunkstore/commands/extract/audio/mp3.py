"""Seeks in an MP3 file without walking it from the start each time, to the very samples that Lhotse gets.

Lhotse opens the file and seeks. The decoder then has only a few frames of history, so its samples are not those of a
straight decode: they differ in their last bits, and at low bit rates audibly, for a fraction of a second. Nor are
they those of a decoder that has been used before. So each cut gets a new decoder, on an *excerpt*: a copy of the file
without the frames that the seek would only walk past.

In this module a *frame* is MP3's, of 576 or 1152 samples.
"""

import bisect
import itertools
import os
import threading
from array import array

from ....codec.layout import Array
from ....features.sound_files import SoundReader
from .scratch import blocks_between, descriptor_at_start, scratch_file

#: The frames in a group, whose start is kept. One group is more than the encoder's delay and the decoder's history.
_GROUP = 16
#: The bytes that an excerpt has before that history. They hold the bit reservoir, even in the smallest frames.
_RESERVOIR_BYTES = 4096
#: The bytes that are read to walk a group, which are more than its frames can have.
_GROUP_BYTES = _GROUP * 1500

_ID3_HEADER_SIZE = 10
_HEADER_SIZE = 4
_MPEG_1 = 3
#: The sampling rates of each version of MPEG, by the codes in a header.
_RATES = {_MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
#: The kilobits a second of layer 3, by the code in a header. Those with 0 are free or forbidden.
_MPEG_1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_LATER_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


class Mp3Excerpts:
    """The excerpts of one file. Safe across threads.

    It walks the frames as far as they are asked for, and stops for good at anything but a frame like the first.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._start = _size_of_tag(os.pread(descriptor, _ID3_HEADER_SIZE, 0))
        self._sizes = _FrameSizes(os.pread(descriptor, _HEADER_SIZE, self._start))
        #: Where each group starts.
        self._groups = array("Q", [self._start])
        self._lock = threading.Lock()

    def read(self, first: int, count: int) -> Array | None:
        """Returns samples of the file, or None if no excerpt has them, as near its two ends."""
        per_group = _GROUP * self._sizes.samples_per_frame
        history, stop = first // per_group - 1, (first + count) // per_group + 2
        if history < 1 or not self._walk_to(stop):
            return None
        groups, descriptor = self._groups, self._descriptor
        resumed = max(1, bisect.bisect(groups, groups[history] - _RESERVOIR_BYTES) - 1)
        blocks = itertools.chain(
            blocks_between(descriptor, self._start, groups[1]),  # which the decoder starts on as it opens the file
            blocks_between(descriptor, groups[resumed], groups[stop]),
        )
        size = os.fstat(descriptor).st_size - self._start  # from which the decoder guesses the length, or checks it
        with scratch_file(blocks, size) as excerpt, SoundReader(descriptor_at_start(excerpt)) as reader:
            samples: Array = reader.read_samples(first - (resumed - 1) * per_group, count)
        return samples if samples.shape[1] == count else None

    def _walk_to(self, group: int) -> bool:
        """Returns whether the frames before that group are all alike, and follow each other."""
        groups, sizes = self._groups, self._sizes
        with self._lock:
            while len(groups) <= group:
                block, place = os.pread(self._descriptor, _GROUP_BYTES, groups[-1]), 0
                for _ in range(_GROUP):
                    size = sizes[block[place : place + _HEADER_SIZE]]
                    place += size
                    if not size or place > len(block):
                        return False
                groups.append(groups[-1] + place)
        return True


class _FrameSizes(dict[bytes, int]):
    """The size of a frame by its header. It is 0 unless that is of layer 3, with the first one's rate and channels."""

    def __init__(self, first_header: bytes) -> None:
        self._stream = _stream_of(first_header)
        self.samples_per_frame = 1152 if self._stream and self._stream[0] == _MPEG_1 else 576

    def __missing__(self, header: bytes) -> int:
        size = 0
        if self._stream and _stream_of(header) == self._stream:
            version, rate, _ = self._stream
            kilobits = (_MPEG_1_KILOBITS if version == _MPEG_1 else _LATER_KILOBITS)[header[2] >> 4]
            padding = header[2] >> 1 & 1
            size = self.samples_per_frame * kilobits * 1000 // 8 // rate + padding if kilobits else 0
        self[header] = size
        return size


def _stream_of(header: bytes) -> tuple[int, int, bool] | None:
    """Returns the version, the sampling rate and whether it is mono, or None if it is not a header of layer 3."""
    if len(header) < _HEADER_SIZE or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version, rate_code = header[1] >> 3 & 3, header[2] >> 2 & 3
    if version not in _RATES or rate_code == 3:
        return None
    return version, _RATES[version][rate_code], header[3] >> 6 == 3


def _size_of_tag(start: bytes) -> int:
    """Returns the size of the ID3 tag with which a file starts, or 0. Its header has that in four bytes of 7 bits."""
    if not start.startswith(b"ID3"):
        return 0
    return _ID3_HEADER_SIZE + sum(byte << shift for byte, shift in zip(start[6:], (21, 14, 7, 0), strict=False))
