"""The writer and the reader, as a program calls them."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lhotse_chunkstore
from lhotse_chunkstore import (
    Archive,
    ChunkStoreError,
    ChunkStoreReader,
    ChunkStoreWarning,
    ChunkStoreWriter,
    CorruptArchiveError,
    LosslessChunkStoreWriter,
    UnsupportedArrayError,
)

from ..support.archives import damage
from ..support.cuts import feature_cut
from ..support.data import assert_same_bits, assert_within_half_tick, logmel


def round_trip(writer, value):
    return ChunkStoreReader(writer.storage_path).read(writer.write("name", value))


@pytest.fixture
def writer(tmp_path):
    with ChunkStoreWriter(tmp_path / "feats") as writer:
        yield writer


@pytest.mark.parametrize(
    ("given", "made"),
    [
        ("a", "a.lcs"),
        ("a.lcs", "a.lcs"),
        ("a.v1.2", "a.v1.2.lcs"),
        ("new/deep/a", "new/deep/a.lcs"),
        ("dir/", "dir.lcs"),
    ],
)
def test_the_suffix_is_appended_once(tmp_path, given, made):
    (tmp_path / "dir").mkdir()
    with ChunkStoreWriter(f"{tmp_path}/{given}") as writer:
        assert writer.storage_path == str(tmp_path / made)
    assert len(Archive(tmp_path / made)) == 0


@pytest.mark.parametrize("mode", ["w", "wb", "a", "ab"])
def test_an_existing_empty_file_and_a_read_before_close(tmp_path, mode):
    (tmp_path / "a.lcs").touch()
    with ChunkStoreWriter(tmp_path / "a.lcs", mode=mode) as writer:
        assert_within_half_tick(round_trip(writer, logmel(50)), logmel(50))


@pytest.mark.parametrize("options", [{"mode": "r"}, {"tick_power": -21}, {"tick_power": 0.5}])
def test_bad_options_touch_no_file(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ChunkStoreWriter(tmp_path / "a", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("given", ["a", "a/"])
def test_mode_w_empties_the_archive_only_by_writing(tmp_path, given):
    def opened():
        return ChunkStoreWriter(f"{tmp_path}/{given}", mode="w")

    with opened() as writer:
        writer.write("old", np.arange(3))
    with pytest.raises(ZeroDivisionError), opened():
        raise ZeroDivisionError
    with pytest.raises(UnsupportedArrayError), opened() as writer:
        writer.write("text", np.array(["a"]))
    opened().close()
    assert [record.name for record in Archive(tmp_path / "a")] == ["old"]
    with opened() as writer:
        writer.write("new", np.arange(4))
    assert [record.name for record in Archive(tmp_path / "a")] == ["new"]


def test_with_no_mode_records_stay_and_none_is_stored_twice_in_any_order(tmp_path):
    def store(seeds):
        with ChunkStoreWriter(tmp_path / "a") as writer:
            return {seed: writer.write("name", logmel(30, seed=seed)) for seed in seeds}

    keys = store([0, 1, 2]) | store([3, 4])
    size = (tmp_path / "a.lcs").stat().st_size
    assert store([4, 3]) | store([2, 0, 1]) == keys and (tmp_path / "a.lcs").stat().st_size == size
    damage(tmp_path / "a.lcs", keys[3])
    again = store([3, 4])
    assert again[3] != keys[3] and again[4] == keys[4] and store([3]) == {3: again[3]}
    for seed, key in (keys | again).items():
        assert_within_half_tick(ChunkStoreReader(tmp_path / "a.lcs").read(key), logmel(30, seed=seed))


@pytest.mark.parametrize("given", ["made", "made/", "made/.", "unmade/"])
def test_a_writer_given_a_folder_adds_to_its_archive(tmp_path, given):
    (tmp_path / "made").mkdir()
    for name, length in [("train", 3), ("dev", 4), ("train again", 3)]:
        with ChunkStoreWriter(f"{tmp_path}/{given}") as writer:
            writer.write(name, np.arange(length))
    assert [record.name for record in Archive(writer.storage_path)] == ["train", "dev"]


def test_lhotses_offsets(writer):
    key, reader = writer.write("name", np.arange(10)), ChunkStoreReader(writer.storage_path)
    assert reader.read(key, -1, 3).tolist() == [0, 1, 2]
    assert reader.read(key, left_offset_frames=8, right_offset_frames=99).tolist() == [8, 9]
    assert reader.read(key, 50, 60).shape == (0,)


def test_any_memory_layout_is_accepted_and_left_alone(writer):
    array = logmel(100)
    array.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + array.tobytes(), np.float32, offset=1).reshape(100, 80)
    for view in (array, array.T, array[::-2, ::3], np.asfortranarray(array), unaligned, array.astype(">f4")):
        assert_within_half_tick(round_trip(writer, view), view)
    assert_same_bits(array, logmel(100))


def test_tensors(writer):
    tensor = torch.from_numpy(logmel(30)).requires_grad_()
    assert_within_half_tick(round_trip(writer, tensor), logmel(30))
    assert_within_half_tick(round_trip(writer, tensor.bfloat16()), tensor.bfloat16().float().detach().numpy())
    assert_same_bits(round_trip(writer, torch.arange(5)), np.arange(5))


def test_the_lossless_writer_is_exact_and_compresses(tmp_path):
    tokens = np.random.default_rng(0).integers(1024, size=(2000, 8))
    with LosslessChunkStoreWriter(tmp_path / "a", tick_power=-5) as writer:
        for array in (logmel(500), tokens):
            assert_same_bits(round_trip(writer, array), array)
    floats, integers = Archive(tmp_path / "a")
    assert floats.size < 0.8 * logmel(500).nbytes and integers.size * 8 < 10.2 * tokens.size


@pytest.mark.parametrize(
    "value",
    [
        np.array(["a"]),
        np.array([b"a"]),
        np.array([{}]),
        np.zeros(2, "M8[s]"),
        np.zeros(2, "i4,f4"),
        None,
        [[1], []],
        np.ma.masked_all(3),
    ],
)
@pytest.mark.filterwarnings("ignore:Creating an ndarray from ragged")  # NumPy 1.23 warns, where later ones raise
def test_unsupported_arrays_leave_the_archive_as_it_was(tmp_path, writer, value):
    writer.write("good", np.arange(3))
    before = (tmp_path / "feats.lcs").read_bytes()
    with pytest.raises(UnsupportedArrayError, match="feats.lcs: array 'bad'"):
        writer.write("bad", value)
    assert (tmp_path / "feats.lcs").read_bytes() == before
    assert round_trip(writer, np.arange(4)).tolist() == [0, 1, 2, 3]


def test_a_warning_comes_once(writer, kernel):
    rng = np.random.default_rng(0)
    with pytest.warns(ChunkStoreWarning, match="non-finite") as caught:
        for _ in range(3):
            writer.write("name", np.where(rng.random((100, 80)) < 0.01, np.nan, logmel(100)))
    assert len(caught) == 1


def test_ordinary_features_and_silence_bring_no_warning(writer, kernel):
    sparse = np.zeros((100, 80), "f4")
    sparse[7, 7] = 50
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for array in (
            logmel(100),
            np.full((100, 80), -23.0),
            sparse,
            (logmel(100) > -8).astype("f4"),
            np.random.default_rng(0).uniform(10, 11, (50, 9)),
            np.random.default_rng(0).normal(size=(50, 9)),
        ):
            writer.write("name", array)
    assert not caught


def test_names_may_repeat_or_be_the_data_itself(writer):
    keys = [writer.write(name, np.arange(i)) for i, name in enumerate(["same", "same", b"L\0" * 9999, "\udc80"])]
    assert [len(ChunkStoreReader(writer.storage_path).read(key)) for key in keys] == [0, 1, 2, 3]
    assert [record.name for record in Archive(writer.storage_path)] == ["same", "same", "", "?"]


def test_recent_content_is_stored_once_and_the_memory_of_it_is_bounded(writer, tune):
    tune(recent_arrays=3)
    zeros = np.zeros(4, "i4")
    key = writer.write("a", zeros)
    assert writer.write("b", zeros.copy()) == key
    assert len({key, writer.write("a", zeros.view("u4")), writer.write("a", zeros.reshape(2, 2))}) == 3
    writer.write("a", zeros + 1)
    assert writer.write("a", zeros) != key


def test_threads_share_a_writer(writer):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: round_trip(writer, logmel(60, seed=i)), range(40)))
    for i, result in enumerate(results):
        assert_within_half_tick(result, logmel(60, seed=i))


def test_copies_in_one_process_share_an_archive_of_their_own(writer):
    first, second = pickle.loads(pickle.dumps(writer)), copy.deepcopy(writer)
    with first, second:
        assert first.storage_path == second.storage_path != writer.storage_path
        first.write("a", np.arange(1))
        second.write("b", np.arange(2))
    assert (len(Archive(first.storage_path)), len(Archive(writer.storage_path))) == (2, 0)


def test_copies_warn_once_between_them(writer):
    with pytest.warns(ChunkStoreWarning, match="non-finite") as caught:
        for seed in range(3):
            with pickle.loads(pickle.dumps(writer)) as twin:
                twin.write("name", np.append(logmel(5, seed=seed), np.nan))
    assert len(caught) == 1


def test_writing_after_close_is_refused(writer):
    writer.close()
    with pytest.raises(ValueError, match="feats.lcs: this writer is closed"):
        writer.write("name", np.arange(3))


def test_an_error_keeps_its_type_and_text_through_lhotse(writer):
    cut = feature_cut("the-cut", logmel(100), writer)
    damage(writer.storage_path, cut.features.storage_key)
    with pytest.raises(CorruptArchiveError, match=r"(?s)feats.lcs: the record at byte 16 .*chunk \d.*verify.*the-cut"):
        cut.load_features()


def test_every_error_is_made_from_one_string_and_pickles():
    kinds = [getattr(lhotse_chunkstore, name) for name in lhotse_chunkstore.__all__ if name.endswith("Error")]
    for kind in kinds:
        error = pickle.loads(pickle.dumps(kind("a\nb")))
        assert isinstance(error, ChunkStoreError) and (type(error), str(error)) == (kind, "a\nb")
