import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from lhotse_chunkstore import (
    Archive,
    ChunkStoreWriter,
    CorruptArchiveError,
    MissingArchiveError,
    StaleKeyError,
    UnsupportedFormatError,
)
from lhotse_chunkstore.archive.format import MAX_OFFSET, MAX_RECORD_SIZE, Key, parse_key
from lhotse_chunkstore.archive.reader import read_array
from lhotse_chunkstore.codec.layout import DTYPES, MAX_ROWS
from lhotse_chunkstore.codec.table import LILCOM, LOSSLESS, RICE

from ..support.archives import flip, open_writer, put, store
from ..support.data import assert_same_bits, assert_within_half_tick, logmel, nearest_multiples
from ..support.processes import python

BOUNDS = st.none() | st.integers(-40, 40)


@pytest.mark.slow
@given(
    array=hnp.arrays(st.sampled_from(list(DTYPES.values())), hnp.array_shapes(min_dims=0, max_dims=4, min_side=0)),
    tick_power=st.sampled_from([None, -5, -12]),
    codec=st.sampled_from([LILCOM, RICE]),
    start=BOUNDS,
    stop=BOUNDS,
)
def test_any_array_comes_back_and_slices_as_in_numpy(tmp_path, kernel, array, tick_power, codec, start, stop):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [array], tick_power=tick_power, codec=codec)
    whole = read_array(path, key)
    if tick_power is None or array.dtype.char not in "fd":
        assert_same_bits(whole, array)
    elif codec is RICE:
        assert_same_bits(whole, nearest_multiples(array, tick_power))
    else:
        assert_within_half_tick(whole, array, tick_power)
    assert whole.flags.writeable and whole.flags.owndata
    if array.ndim:
        assert_same_bits(read_array(path, key, start, stop), whole[start:stop])


@pytest.mark.parametrize("codec", [LOSSLESS, LILCOM, RICE], ids=lambda codec: codec.name)
@pytest.mark.parametrize("shape", [(900, 80), pytest.param((50_000,), marks=pytest.mark.slow), (300, 20, 4)])
def test_windows_across_chunks(tmp_path, kernel, codec, shape):
    rng = np.random.default_rng(0)
    array = rng.normal(size=shape).astype(np.float32)
    array.flat[array.size // 2] = np.nan
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [array], codec=codec)
    whole = read_array(path, key)
    assert_within_half_tick(whole, array)
    for start, stop in rng.integers(-10, len(array) + 10, (40, 2)):
        assert_same_bits(read_array(path, key, start, stop), whole[start:stop])


@pytest.mark.slow
def test_how_much_a_read_reads(tmp_path, monkeypatch):
    path, long = str(tmp_path / "a.lcs"), np.tile(logmel(1000), (150, 1))
    short_key, long_key = store(path, [logmel(1300), long])
    assert parse_key(long_key).size > 1 << 23  # so it was staged on disk
    counts, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, count, offset: counts.append(count) or pread(fd, count, offset))
    for stop in (None, 1299, 1300, 1301):
        read_array(path, short_key, 0, stop)
    assert counts == [parse_key(short_key).size] * 4
    counts.clear()
    assert_within_half_tick(read_array(path, long_key, 140_000, 140_200), long[140_000:140_200])
    assert len(counts) == 3 and sum(counts) < 25_000
    assert_within_half_tick(read_array(path, long_key), long)


def test_the_longest_key_has_48_characters():
    key = Key(MAX_OFFSET, MAX_RECORD_SIZE, MAX_ROWS, 2**64 - 1)
    assert len(str(key)) == 48 and parse_key(str(key)) == key


def test_the_same_arrays_make_the_same_file(tmp_path):
    for name in "ab":
        store(tmp_path / name, [logmel(100), np.arange(5)])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_an_archive_is_a_sequence_of_records(tmp_path):
    with open_writer(tmp_path / "a.lcs") as writer:
        keys = [put(writer, np.arange(i + 3), name) for i, name in enumerate(["one", "två", "twice", "twice"])]
        put(writer, logmel(9), "é" * 5000)
    archive = Archive(tmp_path / "a")
    assert len(archive) == 5 and [record.key for record in archive][:4] == keys
    last = archive[-1]
    assert (last.name, last.shape, last.dtype, last.codec, last.tick_power) == (
        "é" * 512,
        (9, 80),
        "f4",
        "lilcom",
        -5,
    )
    assert archive[1].read(1, 3).tolist() == archive.read("två", 1, 3).tolist() == [1, 2]
    assert archive.read(keys[3]).tolist() == list(range(6))
    for position in (5, -6):
        with pytest.raises(IndexError):
            archive[position]
    for name, message in [("twice", "several records"), ("none", "no record")]:
        with pytest.raises(StaleKeyError, match=message):
            archive.read(name)


def keys_before_the_error(path):
    keys = []
    with pytest.raises(CorruptArchiveError, match="a.lcs: the record at byte .* is damaged"):
        for record in Archive(path):
            keys.append(record.key)
    return keys


def test_damage_moves_no_position_and_hides_no_other_record(tmp_path):
    with ChunkStoreWriter(tmp_path / "a.lcs") as writer:
        keys = [writer.write(name, np.arange(n + 1)) for n, name in enumerate(["before", "lost", "after"])]
    flip(tmp_path / "a.lcs", parse_key(keys[1]).offset + 20)
    archive = Archive(tmp_path / "a.lcs")
    assert archive[0].key == keys[0]
    assert archive.read("after").tolist() == [0, 1, 2]
    for ask in (len, list, lambda a: a[1], lambda a: a[-1], lambda a: next(reversed(a)), lambda a: a.read("lost")):
        with pytest.raises(CorruptArchiveError, match=f"byte {parse_key(keys[1]).offset} is damaged"):
            ask(archive)


def test_listing_goes_on_past_damage_and_then_raises(tmp_path):
    keys = store(tmp_path / "a.lcs", [logmel(20, seed=i) for i in range(3)])
    flip(tmp_path / "a.lcs", parse_key(keys[1]).offset + 20)
    assert keys_before_the_error(tmp_path / "a.lcs") == [keys[0], keys[2]]


def test_an_archive_stored_inside_an_array_is_not_mistaken_for_records(tmp_path):
    store(tmp_path / "inner.lcs", [logmel(20)])
    noise = np.random.default_rng(0).bytes(3000)
    inner = np.frombuffer((tmp_path / "inner.lcs").read_bytes() + noise, np.uint8)
    keys = store(tmp_path / "a.lcs", [inner, np.arange(3)])
    assert inner.tobytes() in (tmp_path / "a.lcs").read_bytes()
    flip(tmp_path / "a.lcs", 16)
    assert keys_before_the_error(tmp_path / "a.lcs") == keys[1:]


def test_what_is_not_an_archive_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("these are not features\n" * 9)
    with pytest.raises(UnsupportedFormatError, match="notes.txt: it does not start as"):
        Archive(tmp_path / "notes.txt")
    with pytest.raises(MissingArchiveError, match="gone.lcs.*relocate"):
        Archive(tmp_path / "gone.lcs")
    with pytest.raises(OSError, match="not a regular file"):
        Archive(tmp_path)


def test_reading_needs_neither_lhotse_nor_torch(tmp_path):
    store(tmp_path / "a.lcs", [logmel(20)])
    code = """
import sys
from lhotse_chunkstore import Archive
print(Archive(sys.argv[1])[0].read().shape, {"lhotse", "torch"} & set(sys.modules))
"""
    assert python(code, tmp_path / "a.lcs").stdout == "(20, 80) set()\n"


def test_reversed_reads_each_header_twice(tmp_path, monkeypatch, tune):
    tune(reversed_group=16)
    keys = store(tmp_path / "a.lcs", [np.arange(i) for i in range(100)])
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *given: reads.append(1) or pread(*given))
    assert [record.key for record in reversed(Archive(tmp_path / "a.lcs"))] == keys[::-1]
    assert len(reads) < 220
