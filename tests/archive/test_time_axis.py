"""Records whose time is on another axis than 0."""

import itertools

import numpy as np
import pytest

from lhotse_chunkstore import Archive, CorruptArchiveError
from lhotse_chunkstore.archive.format import parse_key
from lhotse_chunkstore.archive.reader import read_array
from lhotse_chunkstore.backends.base import Window
from lhotse_chunkstore.backends.chunkstore import ChunkStore, open_record
from lhotse_chunkstore.codec.chunks import make_chunk
from lhotse_chunkstore.codec.table import LILCOM, LOSSLESS, RICE
from lhotse_chunkstore.failures import Damage
from lhotse_chunkstore.storage.fetch import fetch_together

from ..support.archives import damage, flip, open_writer, put, reads_for, store
from ..support.data import assert_same_bits, logmel
from .forgery import descriptor, forge


def sliced(array, axis, start, stop):
    return array[(slice(None),) * axis + (slice(start, stop),)]


@pytest.mark.parametrize("codec", [LILCOM, RICE, LOSSLESS], ids=lambda codec: codec.name)
@pytest.mark.parametrize(
    ("shape", "axis"), [((40, 900), 1), ((2, 900, 20), 1), ((2, 20, 900), 2), ((8, 0), 1), ((0, 9), 1)]
)
def test_windows_go_by_time(tmp_path, kernel, codec, shape, axis):
    path = str(tmp_path / "a.lcs")
    array = logmel(900, 40).ravel()[: np.prod(shape)].reshape(shape)
    (key,) = store(path, [array], codec=codec, time_axis=axis)
    (record,) = Archive(path)
    assert (record.shape, record.time_axis, parse_key(key).rows) == (shape, axis, shape[axis])
    whole = record.read()
    np.testing.assert_allclose(whole, array, rtol=0, atol=1 / 63 if codec.lossy else 0)
    for window in [(0, 1), (0, 899), (1, None), (300, 700), (899, 2000), (900, 901), (5, 5), (-3, None)]:
        values = read_array(path, key, *window)
        assert_same_bits(values, sliced(whole, axis, *window))
        assert values.flags.c_contiguous and values.flags.writeable


def test_a_window_of_long_tokens_reads_little(tmp_path):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [np.random.default_rng(0).integers(1024, size=(8, 300_000))], time_axis=1)
    reads = reads_for(path, key, (200_000, 200_300))
    assert len(reads) <= 3 and sum(map(len, reads)) < parse_key(key).size / 50


def test_it_is_not_taken_for_the_time_first_array_of_the_same_bytes(tmp_path):
    array = np.arange(27).reshape(3, 3, 3)
    with open_writer(tmp_path / "a.lcs") as writer:
        keys = [put(writer, np.moveaxis(array, 0, axis), time_axis=axis) for axis in range(3)]
    assert len({parse_key(key).tag for key in keys}) == 3


@pytest.mark.parametrize(
    "harm", [damage, lambda path, key: flip(path, parse_key(key).offset + 5)], ids=["chunk", "axis"]
)
def test_damage_is_found(tmp_path, kernel, harm):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [logmel(80, 80)], time_axis=1)
    harm(path, key)
    with pytest.raises(CorruptArchiveError):
        read_array(path, key)


def test_an_axis_that_the_shape_lacks_is_damage(tmp_path, kernel):
    path = str(tmp_path / "a.lcs")
    key = forge(path, descriptor((1, 1), 1), [make_chunk(0, bytes(4))], 1, flags=2)
    with pytest.raises(CorruptArchiveError, match="no axis 2"):
        read_array(path, key)


def read_window(path, key, start, stop, out, axis):
    read = ChunkStore("chunkstore").start_read(Window(path, key, start, stop, out, 0, None, axis=axis))
    assert fetch_together([read.fetch()]) == [None]
    return read


@pytest.mark.parametrize("codec", [LILCOM, LOSSLESS], ids=lambda codec: codec.name)
@pytest.mark.parametrize(("stored_axis", "axis"), list(itertools.product(range(3), repeat=2)))
def test_a_batch_reads_along_any_axis(tmp_path, kernel, codec, stored_axis, axis):
    path = tmp_path / "a.lcs"
    (key,) = store(path, [logmel(1200, 50).reshape(30, 40, 50)], codec=codec, time_axis=stored_axis)
    whole, reads = read_array(str(path), key), []
    for window, step in itertools.product([(0, 5), (20, 27), (28, 60), (45, 48)], [1, 2]):
        expected = sliced(whole, axis, *window)
        out = np.zeros((*expected.shape[:2], expected.shape[2] * step), "f4")[..., ::step]
        reads.append((read_window(str(path), key, *window, out, axis), expected))
    if axis == stored_axis:  # all that it needs is then fetched
        path.write_bytes(b"")
    for read, expected in reads:
        assert_same_bits(read.values(), expected)
        assert read.stored_rows == whole.shape[axis]
        assert read.storage_error() == (1 / 64 if codec.lossy else 0)


def test_a_batch_refuses_an_axis_that_the_record_lacks(tmp_path):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [np.arange(9)])
    with pytest.raises(Damage, match="time on axis 1"):
        read_window(path, key, 0, 3, np.empty((1, 3)), 1).values()


@pytest.mark.parametrize(("stored_axis", "axis"), list(itertools.product(range(3), repeat=2)))
def test_an_array_of_many_blocks_opens_along_any_axis(tmp_path, stored_axis, axis):
    path = str(tmp_path / "a.lcs")
    array = np.arange(130 * 140 * 150).astype(">i4").reshape(130, 140, 150)
    (key,) = store(path, [array], time_axis=stored_axis)
    opened = open_record(path, key).along(axis)
    assert b"".join(block.tobytes() for block in opened.blocks()) == np.moveaxis(array, axis, 0).tobytes()
    assert opened.contents().shape == array.shape
