"""A read returns what was stored, or raises an error that names the file."""

import contextlib
import itertools
import os
import struct
import tracemalloc

import numpy as np
import pytest

from lhotse_chunkstore import (
    Archive,
    ChunkStoreError,
    CorruptArchiveError,
    StaleKeyError,
    TruncatedArchiveError,
    UnsupportedFormatError,
)
from lhotse_chunkstore.archive import format
from lhotse_chunkstore.archive.format import parse_key
from lhotse_chunkstore.archive.reader import read_array
from lhotse_chunkstore.codec import lossless
from lhotse_chunkstore.codec.chunks import index_entry, make_chunk
from lhotse_chunkstore.codec.table import LILCOM, RICE

from ..support.archives import flip, reads_for, store
from ..support.data import ROUNDS, assert_same_bits, assert_within_half_tick, logmel
from .forgery import descriptor, forge


def thirds(array):
    third = len(array) // 3
    return [(0, third), (third, 2 * third), (2 * third, None)]


@contextlib.contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


class Stored:
    def __init__(self, path, arrays, codec=LILCOM):
        self.path, self.keys = str(path), store(path, arrays, codec=codec)
        self.bytes, self.places = path.read_bytes(), [parse_key(key) for key in self.keys]
        self.values = [read_array(self.path, key) for key in self.keys]
        for values, array in zip(self.values, arrays, strict=True):
            assert_within_half_tick(values, array)

    def failures(self):
        """Reads everything, whole and in part. Returns the error type for each array that fails whole."""
        failed = {}
        for i, (key, values) in enumerate(zip(self.keys, self.values, strict=True)):
            for window in [(None, None), *thirds(values)]:
                try:
                    assert_same_bits(read_array(self.path, key, *window), values[slice(*window)])
                except ChunkStoreError as error:
                    assert self.path in str(error)
                    assert "byte" in str(error) or "does not start as" in str(error)
                    if window == (None, None):
                        failed[i] = type(error)
                    assert i in failed, f"rows {window} fail, though the whole array reads"
        return failed

    def owner(self, offset):
        """The array that depends on the byte. None does on the file's header or on a footer."""
        return next((i for i, key in enumerate(self.places) if 0 <= offset - key.offset < key.size - 8), None)

    def rewrite(self, data):
        with open(self.path, "wb") as file:
            file.write(data)


@pytest.fixture(params=[LILCOM, RICE], ids=["lilcom", "rice"])
def codec(request):
    return request.param


@pytest.fixture
def small(tmp_path, codec):
    """Lossy with an exact chunk, lossless, and one too long for the first read of a window."""
    mixed = np.tile(np.float32([1, 1, 1, 4]), (24 if codec is LILCOM else 72, 40))
    mixed[-4, 0] = np.nan
    mixed[:16] = 0
    longer = logmel(30, 64) if codec is LILCOM else logmel(192, 64) / 70  # of three chunks
    return Stored(tmp_path / "a.lcs", [mixed, np.arange(40), longer], codec)


def test_the_small_archive_holds_what_the_other_tests_need(small, codec):
    assert [record.codec for record in Archive(small.path)] == [codec.name, "lossless", codec.name]
    assert np.isnan(small.values[0][-4, 0])  # which only an exact chunk can hold
    assert parse_key(small.keys[2]).size > format.HEAD_SIZE
    assert [len(reads_for(small.path, small.keys[2], window)) for window in thirds(small.values[2])] == [1, 2, 2]


@pytest.mark.slow
def test_every_single_bit_flip(small):
    for offset in range(len(small.bytes)):
        owner = small.owner(offset)
        for bit in range(8):
            flip(small.path, offset, bit)
            assert small.failures() == ({} if owner is None else {owner: CorruptArchiveError}), (offset, bit)
            flip(small.path, offset, bit)


@pytest.mark.slow
def test_every_truncation(small):
    ends = [key.offset + key.size for key in map(parse_key, small.keys)]
    for size in reversed(range(len(small.bytes))):
        os.truncate(small.path, size)
        # Cut exactly between records, it looks just like an archive that was written shorter.
        kind = StaleKeyError if size in (16, *ends) else TruncatedArchiveError
        assert small.failures() == {i: kind for i, end in enumerate(ends) if end > size}, size


@pytest.fixture
def long(tmp_path, codec):
    """An array with so many chunks that its index ends after the first read. Small values keep the chunks short."""
    return Stored(tmp_path / "a.lcs", [logmel(7000) / 200 if codec is LILCOM else np.repeat(logmel(500), 64, 0)], codec)


#: Each has two chunks. The early window finds its part of the index in the first read, and the late one does not.
LONG_WINDOWS = pytest.mark.parametrize(
    ("window", "read_count"), [((60, 70), 2), ((-74, -60), 3)], ids=["two reads", "three reads"]
)


@pytest.mark.slow
@LONG_WINDOWS
def test_every_bit_flip_in_the_later_reads_of_a_window(long, window, read_count):
    reads = reads_for(long.path, long.keys[0], window)
    assert len(reads) == read_count and len(reads[0]) == format.HEAD_SIZE
    slack = reads[-1][-8:]  # fetched for the decoder's wide loads; no value depends on it
    for offset in itertools.chain(*reads[1:]):
        for bit in range(8):
            flip(long.path, offset, bit)
            if offset in slack:
                assert_same_bits(read_array(long.path, long.keys[0], *window), long.values[0][slice(*window)])
            else:
                with pytest.raises(CorruptArchiveError, match="a.lcs: the record at byte 16 is damaged"):
                    read_array(long.path, long.keys[0], *window)
            flip(long.path, offset, bit)


@LONG_WINDOWS
def test_every_truncation_in_the_later_reads_of_a_window(long, window, read_count):
    reads = reads_for(long.path, long.keys[0], window)
    assert len(reads) == read_count
    os.truncate(long.path, reads[-1].stop)
    assert_same_bits(read_array(long.path, long.keys[0], *window), long.values[0][slice(*window)])
    for size in sorted(itertools.chain(*reads[1:]), reverse=True):
        os.truncate(long.path, size)
        with pytest.raises(TruncatedArchiveError, match=f"a.lcs: it ends at byte {size},"):
            read_array(long.path, long.keys[0], *window)


@pytest.mark.slow
def test_zeroed_and_swapped_blocks(tmp_path, kernel, codec):
    stored = Stored(tmp_path / "a.lcs", [logmel(200, seed=i) for i in range(4)], codec)
    rng = np.random.default_rng(0)
    for round in range(40 * ROUNDS):
        data, size = bytearray(stored.bytes), int(rng.choice([16, 512, 4096]))
        a, b = (slice(i * size, (i + 1) * size) for i in rng.choice(len(data) // size, 2, replace=False))
        data[a], data[b] = (data[b], data[a]) if round % 2 else (bytes(size), data[b])
        stored.rewrite(data)
        changed = np.flatnonzero(np.frombuffer(data, np.uint8) != np.frombuffer(stored.bytes, np.uint8))
        assert set(stored.failures()) == {stored.owner(at) for at in changed.tolist()} - {None}


def test_whole_chunks_of_equal_size_swapped(tmp_path, kernel, codec):
    rows = np.repeat(np.float32([4, 5]), 12 if codec is LILCOM else 64)
    stored = Stored(tmp_path / "a.lcs", [np.tile(rows[:, None], (1, 80))], codec)
    index_at = 16 + 40 + 11 + 16 + len("array-0")
    size = index_entry(stored.bytes[index_at:], 1)
    assert index_entry(stored.bytes[index_at:], 2) == 2 * size
    head, first, second = (stored.bytes[:-8][part] for part in np.s_[: -2 * size, -2 * size : -size, -size:])
    stored.rewrite(head + second + first + stored.bytes[-8:])
    assert stored.failures() == {0: CorruptArchiveError}


@pytest.mark.parametrize("frames_now", [5, 100, 1000])
def test_keys_into_an_overwritten_archive(tmp_path, frames_now):
    stored = Stored(tmp_path / "a.lcs", [logmel(100, seed=i) for i in range(3)])
    store(stored.path, [logmel(frames_now, seed=i) for i in range(10, 13)])
    assert stored.failures() == dict.fromkeys(range(3), StaleKeyError)


def test_keys_into_an_archive_cut_short_and_appended_to(tmp_path):
    # Random bytes do not compress, so new records take exactly the places of the old.
    rng = np.random.default_rng(0)
    stored = Stored(tmp_path / "a.lcs", [rng.integers(256, size=3000, dtype="u1") for _ in range(3)])
    os.truncate(stored.path, parse_key(stored.keys[1]).offset + 100)
    keys = store(stored.path, [rng.integers(256, size=3000, dtype="u1") for _ in range(2)], keep=True)
    assert [parse_key(key)[:3] for key in keys] == [parse_key(key)[:3] for key in stored.keys[1:]]
    assert stored.failures() == {1: StaleKeyError, 2: StaleKeyError}


@pytest.mark.parametrize(
    "key", ["", "0,10,20", "abc.llc", b"10-20-30", None, 5, "10-a-1-" + "0" * 17, "\u0661\u0660-a-1-" + "0" * 16]
)
def test_malformed_keys(small, key):
    with pytest.raises(StaleKeyError, match="a.lcs: .* is not a chunkstore key"):
        read_array(small.path, key)


def test_a_key_with_any_character_changed(small):
    key = small.keys[2]
    for place, old in enumerate(key):
        for new in set("0123456789abcdef-") - {old}:
            for window in [(None, None), (3, 9)]:
                with pytest.raises(ChunkStoreError):
                    read_array(small.path, key[:place] + new + key[place + 1 :], *window)


@pytest.mark.parametrize(
    ("shape", "chunk_rows", "codec"),
    [
        ((2**35, 80), 16, 1),
        ((2**23, 80), 2**23, 1),
        ((2**23, 80), 2**23, 0),
        ((2**23, 80), 2**23, 3),
        ((2**14, 2**14), 2**14, 3),
        ((1, 2**60), 1, 1),
        ((2**32 - 1, 2**27), 2**32 - 1, 1),
        ((0, 2**63, 2**63), 1, 0),
        ((5, 5), 0, 1),
        ((1,) * 200, 1, 0),
    ],
)
def test_a_forged_size_is_refused_without_a_large_allocation(tmp_path, kernel, shape, chunk_rows, codec):
    path = str(tmp_path / "a.lcs")
    key = forge(path, descriptor(shape, chunk_rows, codec=codec), [make_chunk(2, b"L\0junk")], shape[0])
    for window in [(None, None), (0, 1)]:
        with allocating_little(), pytest.raises(CorruptArchiveError):
            read_array(path, key, *window)


def test_a_key_with_a_huge_size_allocates_little(small):
    key = parse_key(small.keys[0])._replace(size=2**36 - 1)
    with allocating_little(), pytest.raises(StaleKeyError):
        read_array(small.path, str(key))


@pytest.mark.parametrize("method", [0, 1, 2, 6])
def test_valid_checksums_over_bad_content(tmp_path, kernel, codec, method):
    path = str(tmp_path / "a.lcs")
    key = forge(path, descriptor((3, 2), 3, codec=codec.id), [make_chunk(method, b"pco!\x03nonsense")], 3)
    with pytest.raises(CorruptArchiveError, match="chunk 0 does not decode"):
        read_array(path, key)


@pytest.mark.parametrize(
    "new", [{"kind": 2}, {"flags": 32}, {"codec": 9}, {"dtype": b"<f16"}, {"method": 77}, {"codec": 3, "method": 77}]
)
def test_what_a_later_release_may_write_asks_for_an_upgrade(tmp_path, kernel, new):
    path = str(tmp_path / "a.lcs")
    packed = descriptor((1,), 1, new.get("dtype", b"<f4"), new.get("codec", 1))
    chunks = [make_chunk(new.get("method", 0), struct.pack("<f", 1))]
    key = forge(path, packed, chunks, 1, new.get("kind", 1), new.get("flags", 0))
    with pytest.raises(UnsupportedFormatError, match="a.lcs: .*Upgrade lhotse-chunkstore"):
        read_array(path, key)


@pytest.mark.parametrize(
    ("byte", "kind"),
    [
        (4, UnsupportedFormatError),
        (8, UnsupportedFormatError),
        (9, UnsupportedFormatError),
        (None, CorruptArchiveError),
    ],
    ids=["file version", "major version", "minor version", "same version"],
)
def test_a_pcodec_chunk_that_cannot_be_decoded_is_too_new_only_if_it_says_so(tmp_path, kernel, byte, kind):
    path, frame = str(tmp_path / "a.lcs"), bytearray(lossless.encode_chunk(np.arange(1000, dtype="f4")))
    frame[1 + 14] = 0x0F  # a mode that pcodec does not have
    if byte:
        frame[1 + byte] += 1
    key = forge(path, descriptor((1000,), 1000, codec=0), [bytes(frame)], 1000)
    with pytest.raises(kind, match="Upgrade lhotse-chunkstore and pcodec" if byte else "damaged"):
        read_array(path, key)


def test_a_later_file_version_asks_for_an_upgrade(small):
    small.rewrite(format.pack_file_header(2) + b"whatever comes next" * 20)
    for attempt in (
        Archive,
        lambda path: read_array(path, small.keys[0]),
        lambda path: store(path, [], keep=True),
    ):
        with pytest.raises(UnsupportedFormatError, match="format version 2.*Upgrade"):
            attempt(small.path)
