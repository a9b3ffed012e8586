"""A C kernel reads an intact record alone. If it gave up, Python would hide that, and only be slower."""

import itertools
import os
import re
from unittest import mock

import numpy as np
import pytest

from lhotse_chunkstore.archive import reader
from lhotse_chunkstore.archive.format import FOOTER_SIZE, HEADER_SIZE, parse_key
from lhotse_chunkstore.codec.engine import ENGINE, NUMPY_KERNEL
from lhotse_chunkstore.codec.layout import DTYPES
from lhotse_chunkstore.codec.table import LILCOM, LOSSLESS, RICE
from lhotse_chunkstore.errors import ChunkStoreError

from ..support.archives import flip, reads_for, store
from ..support.data import assert_same_bits, logmel

WINDOWS = [(None, None), (0, -1), (5, 6), (np.int64(-70), 2**70), (300, 500)]


@pytest.fixture
def in_python(kernel, monkeypatch):
    """Calls a function with every read left to Python."""
    if kernel == NUMPY_KERNEL:
        pytest.skip("with no compiler, Python reads every record")

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(ENGINE.kernel, "read_step", lambda *_: None)
            return function(*arguments)

    return call


@pytest.mark.parametrize(("codec", "dtype"), [(LILCOM, "f4"), (RICE, "f4"), (RICE, "f8"), (LOSSLESS, "f4")])
@pytest.mark.parametrize("shape", [(900, 80), (900, 2, 3), (7000,), (8000, 520)])
def test_it_gives_pythons_values_from_pythons_reads(tmp_path, monkeypatch, in_python, codec, dtype, shape):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [np.resize(logmel(99), shape).astype(dtype)], codec=codec)
    windows = WINDOWS if shape[0] < 8000 else [(7900, 7950)]  # which takes three reads
    expected = [
        (in_python(reader.read_array, path, key, *each), in_python(reads_for, path, key, each)) for each in windows
    ]
    monkeypatch.delattr(reader, "StoredArray")
    monkeypatch.delattr(reader, "_next_range_in_python")
    for window, (values, reads) in zip(windows, expected, strict=True):
        assert_same_bits(reader.read_array(path, key, *window), values)
        assert reads_for(path, key, window) == reads == ranges_for(path, key, window)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if not name.startswith(">")])
def test_it_reads_any_window_of_any_lossless_dtype(tmp_path, monkeypatch, in_python, dtype):
    path, rng = str(tmp_path / "a.lcs"), np.random.default_rng(0)
    array = rng.integers(0, 9, (100, 2, 350)).astype(dtype)  # 29 rows to a chunk
    if array.dtype.kind != "b":  # random bits, which stay raw
        array[29:58] = np.frombuffer(rng.bytes(array[29:58].nbytes), dtype).reshape(29, 2, 350)
    (key,) = store(path, [array], codec=LOSSLESS)
    monkeypatch.delattr(reader, "StoredArray")
    for start, stop in itertools.combinations([0, 1, 28, 29, 30, 58, 86, 87, 99, 100], 2):
        assert_same_bits(reader.read_array(path, key, start, stop), array[start:stop])


def test_it_leaves_every_damaged_lossless_record_to_python(tmp_path, in_python):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [np.arange(90, dtype="i2").reshape(30, 3) % 7], codec=LOSSLESS)
    record = parse_key(key)
    for offset in range(record.offset, record.offset + record.size - FOOTER_SIZE):
        flip(path, offset)
        with pytest.raises(ChunkStoreError) as expected:
            in_python(reader.read_array, path, key)
        with pytest.raises(type(expected.value), match=re.escape(str(expected.value))):
            reader.read_array(path, key)
        flip(path, offset)


@pytest.mark.parametrize("window", [(None, None), (5, 6)])
def test_an_interrupt_in_the_lossless_decoder_comes_through(tmp_path, monkeypatch, in_python, window):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [logmel(900)], codec=LOSSLESS)
    monkeypatch.setattr(reader, "decode_exact", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        reader.read_array(path, key, *window)


@pytest.mark.parametrize("codec", [LILCOM, RICE, LOSSLESS], ids=lambda codec: codec.name)
def test_nothing_is_read_twice_when_it_hands_over(tmp_path, in_python, codec):
    path, array = str(tmp_path / "a.lcs"), logmel(900)
    array[400] = np.nan
    for key in store(path, [array, array.astype("f2"), logmel(900).astype(">f4")], codec=codec):
        for window in WINDOWS:
            assert reads_for(path, key, window) == in_python(reads_for, path, key, window)


def ranges_for(path, key, window):
    """The ranges that ``next_range`` asks for, in the form that ``reads_for`` gives."""
    fetched = {}
    with open(path, "rb") as file:
        while wanted := reader.next_range(key, *window, fetched):
            assert wanted not in fetched
            fetched[wanted] = os.pread(file.fileno(), wanted[1], wanted[0])
    return [range(offset, offset + count) for offset, count in fetched]


@pytest.mark.parametrize("codec", [LILCOM, RICE, LOSSLESS], ids=lambda codec: codec.name)
def test_next_range_names_the_reads_that_read_array_makes(tmp_path, kernel, codec):
    path = str(tmp_path / "a.lcs")
    arrays = [logmel(3), logmel(900), logmel(900).astype(">f4"), np.zeros((900, 0), "f4"), np.zeros((500, 20480), "u1")]
    counts = set()
    for key in store(path, arrays, codec=codec):
        for window in [(5, 6), (9, 9), (450, 452), (0, None) if parse_key(key).rows != 500 else (0, 1)]:
            ranges = ranges_for(path, key, window)
            assert ranges == reads_for(path, key, window)
            counts.add(len(ranges))
    assert counts == {1, 2, 3}


@pytest.mark.parametrize("codec", [RICE, LOSSLESS], ids=lambda codec: codec.name)
def test_next_range_leaves_damage_for_decoding_to_report(tmp_path, kernel, codec):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [logmel(900)], codec=codec)
    assert ranges_for(path, "not a key", (300, 500)) == []
    start = parse_key(key).offset
    for offset in range(start, 200):
        flip(path, offset, 7)
        assert len(ranges_for(path, key, (300, 500))) <= (1 if offset < start + HEADER_SIZE else 2)
        flip(path, offset, 7)
    for size, count in [(3000, 2), (100, 1), (20, 1)]:
        os.truncate(path, size)
        assert len(ranges_for(path, key, (300, 500))) == count
        with pytest.raises(ChunkStoreError, match="it ends at byte"):
            reader.StagedRead(path, key, 300, 500).decode(np.empty)


def test_errors_of_the_caller_come_through(tmp_path, kernel):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [logmel(20)], codec=RICE)
    with pytest.raises(TypeError, match="slice indices must be integers"):
        reader.read_array(path, key, 1.5)
    with pytest.raises(ZeroDivisionError):
        reader.read_array(path, key, allocate=lambda *_: 1 / 0)
    os.remove(path)
    for malformed in (key + "\0", key + "\n", key.upper(), key[:-1]):
        with pytest.raises(KeyError, match="is not a chunkstore key"):
            reader.read_array(path, malformed)
