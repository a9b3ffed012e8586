"""Writes and damages archives, without Lhotse."""

import contextlib
import os

import numpy as np
import pytest

from lhotse_chunkstore.archive.format import parse_key
from lhotse_chunkstore.archive.reader import read_array
from lhotse_chunkstore.archive.writer import ArchiveWriter
from lhotse_chunkstore.codec.encoding import encode_array, rows_of
from lhotse_chunkstore.codec.table import LILCOM, LOSSLESS, plan


@contextlib.contextmanager
def open_writer(path, keep=False):
    with contextlib.closing(ArchiveWriter(str(path))) as writer:
        writer.begin(keep)
        yield writer


def layout_for(array, tick_power=-5, codec=LILCOM, time_axis=0):
    """A ``tick_power`` of None stands for lossless."""
    return plan(array.dtype, array.shape, LOSSLESS if tick_power is None else codec, tick_power or 0, time_axis)


def put(writer, array, name="", tick_power=-5, codec=LILCOM, time_axis=0):
    layout = layout_for(array, tick_power, codec, time_axis)
    time_first = np.moveaxis(array, time_axis, 0) if time_axis else array
    return writer.append(name, layout, encode_array(layout, rows_of(time_first)))


def store(path, arrays, keep=False, tick_power=-5, codec=LILCOM, time_axis=0):
    with open_writer(path, keep) as writer:
        return [put(writer, array, f"array-{i}", tick_power, codec, time_axis) for i, array in enumerate(arrays)]


def reads_for(path, key, window):
    """The bytes of the file that reading these rows asks for, as one range for each read."""
    reads, pread = [], os.pread

    def watched(file, count, offset):
        reads.append(range(offset, offset + count))
        return pread(file, count, offset)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pread", watched)
        read_array(path, key, *window)
    return reads


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1 << bit]), offset)


def damage(path, key):
    """Flips a bit in the middle of the key's record."""
    key = parse_key(key)
    flip(path, key.offset + key.size // 2)
