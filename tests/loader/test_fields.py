"""``collate_custom_field`` gives what Lhotse's does, and the natural result where that one raises or is wrong."""

import functools

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet, MonoCut
from lhotse.cut import MixedCut, MixTrack, PaddingCut
from lhotse.dataset.collation import collate_custom_field as lhotses
from lhotse.features import io as lhotse_io
from lhotse.testing.dummies import dummy_recording
from lhotse.utils import fastcopy
from torch.utils.data import DataLoader

from lhotse_chunkstore import ChunkStoreWarning, collate_custom_field, handle_stats, set_max_open_files
from lhotse_chunkstore.loader import field_reads, fields

from ..support.cuts import audio_cuts
from ..support.http import serving
from ..support.versions import needs_lhotse_1_33
from .fields import BACKENDS, EXACT, HDF5, OURS, SHIFT, assert_as_lhotse, assert_same, field_cuts, values

#: The longest spans two of ``lilcom_chunky``'s streams.
LENGTHS = (130, 620, 57)
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64"]


def ragged(rest=(6,), dtype="float32", axis=0):
    return [values((*rest[:axis], length, *rest[axis:]), dtype, length) for length in LENGTHS]


def window(cut, start, duration):
    return fastcopy(cut, start=start, duration=duration)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    @functools.cache
    def cuts(backend, rest):
        return field_cuts(tmp_path_factory.mktemp("fields") / "x", backend, ragged(rest))

    return cuts


@st.composite
def edited(draw, cuts):
    """One of the cuts, or a window of it that may pass its array's end, perhaps padded and mixed with noise."""
    cut = draw(st.sampled_from(cuts))
    if draw(st.booleans()):
        start = draw(st.integers(0, round(cut.duration * 200) - 8)) / 200
        cut = window(cut, start, draw(st.integers(4, round(cut.duration * 200) + 20)) / 200)
    for step in draw(st.lists(st.sampled_from(["left", "right", "both", "noise"]), max_size=2)):
        seconds = draw(st.integers(1, 99)) / 200
        if step == "noise":
            noise = MonoCut("noise", 0, seconds, 0, recording=dummy_recording(9))
            cut = noise.mix(cut, offset_other_by=seconds / 2) if draw(st.booleans()) else cut.mix(noise, snr=10)
        else:
            padding = draw(st.sampled_from([None, {"x": -7}]))
            cut = cut.pad(cut.duration + seconds, direction=step, pad_value_dict=padding)
    return cut


@pytest.mark.parametrize("backend", BACKENDS)
@given(data=st.data())
def test_windows_paddings_and_mixes(stored, backend, data):
    cuts = stored(backend, data.draw(st.sampled_from([(), (6,), (3, 4)])))
    batch = data.draw(st.lists(edited(cuts), min_size=1, max_size=4))
    assert_as_lhotse(batch, data.draw(st.sampled_from([0, -100, -1.5])), data.draw(st.sampled_from(["right", "left"])))


@pytest.mark.parametrize("backend", ["lilcom_chunky", "lilcom_hdf5"])
@pytest.mark.parametrize("rest", [(), (6,), (3, 4)])
def test_every_kernel_decodes_lilcom_of_any_shape(stored, kernel, backend, rest):
    first, second, _ = stored(backend, rest)
    assert_as_lhotse([first, window(second, 9.5, 2.0)], 0)


@pytest.mark.parametrize("shape", [(600_000,), (70_000, 2, 4)])
def test_windows_of_one_long_stream(tmp_path, shape):
    (cut,) = field_cuts(tmp_path / "x", "lilcom_files", [values(shape)])
    assert_as_lhotse([window(cut, 3, 2), window(cut, cut.duration - 1, 2)], 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_large_values_are_no_damage(tmp_path, backend):
    arrays = [np.cumsum(np.cumsum(np.abs(array), 0), 1) * 20 for array in ragged()]
    assert_as_lhotse(field_cuts(tmp_path / "x", backend, arrays), 0)


@pytest.mark.parametrize("backend", EXACT)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(tmp_path, backend, dtype):
    cuts = field_cuts(tmp_path / "x", backend, ragged(dtype=dtype))
    for pad_value in (-100, 0.1, False, np.int16(3), -1e10, float("nan")):
        assert_as_lhotse(cuts, pad_value)
    assert_as_lhotse(field_cuts(tmp_path / "y", backend, [values((3, 5), dtype, seed) for seed in range(3)], None))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", [(192,), (2, 3, 4)])
def test_arrays_without_time(tmp_path, backend, shape):
    first, *others = field_cuts(tmp_path / "x", backend, [values(shape, seed=seed) for seed in range(3)], None)
    assert_as_lhotse(CutSet.from_cuts([first.pad(2.0), *others]), 5, "ignored")


@pytest.mark.parametrize("backend", [*OURS, "numpy_hdf5", "numpy_files"])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_scalars(tmp_path, backend, dtype):
    cuts = field_cuts(tmp_path / "x", backend, [np.array(3, dtype), np.array(4, dtype)], None)
    assert_same(collate_custom_field(cuts, "x"), torch.from_numpy(np.array([3, 4], dtype)))


@pytest.mark.parametrize("backend", ["chunkstore_lossless", "numpy_hdf5", "numpy_files"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_arrays_go_straight_into_the_batch(tmp_path, monkeypatch, backend, dtype):
    """The first shows the dtype. A file for each array is read before that is known."""
    copies = []
    monkeypatch.setattr(fields, "_copy_exactly", lambda values, out: copies.append(values) or True)
    collate_custom_field(field_cuts(tmp_path / "x", backend, ragged(dtype=dtype)), "x", 0, "left")
    assert len(copies) == (0 if dtype == "float32" else 3 if backend == "numpy_files" else 1)


def test_time_on_a_later_axis_goes_straight_into_the_batch_from_our_archives(tmp_path, monkeypatch):
    cuts = field_cuts(tmp_path / "x", "chunkstore_rice", ragged(axis=1), 1)
    monkeypatch.setattr(fields, "_copy_exactly", None)
    assert_as_lhotse(cuts, 0, "left")


def test_a_record_with_time_first_serves_a_manifest_that_has_it_later(tmp_path):
    array = values((4, 100), "int64")
    (cut,) = field_cuts(tmp_path / "x", "chunkstore", [array])
    cut.x.temporal_dim = 1
    assert collate_custom_field([window(cut, 1.0, 0.5)], "x", 0)[0][0].tolist() == array[:, 50:75].tolist()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("axis", "declared"), [(1, 1), (2, 2), (2, -1), (0, -3)])
@pytest.mark.parametrize("is_large", [False, True])
def test_time_on_any_axis(tmp_path, monkeypatch, backend, axis, declared, is_large):
    if is_large:
        monkeypatch.setattr(field_reads, "_LARGEST_READ_TOGETHER", 0)
    cuts = field_cuts(tmp_path / "x", backend, ragged((3, 4), axis=axis), axis)
    wholes = [np.moveaxis(cut.x.array.load(), axis, 0) for cut in cuts]
    for cut in cuts:
        cut.x.temporal_dim = declared
    batch = [cuts[0], window(cuts[1], 9.0, 2.0), window(cuts[2], 1.0, 2.0).pad(2.1, direction="left")]

    expected = np.full((3, 130, 3, 4), -1, np.float32)
    expected[0], expected[1, :100], expected[2, :105] = wholes[0], wholes[1][450:550], 0
    expected[2, 5:12] = wholes[2][50:]
    lengths = torch.tensor([130, 100, 105], dtype=torch.int32)
    assert_same(collate_custom_field(batch, "x", -1), (torch.from_numpy(np.moveaxis(expected, 1, axis + 1)), lengths))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cut_past_the_end_of_its_array_has_no_frames(stored, backend):
    first, second, third = stored(backend, (6,))
    batch, lengths = collate_custom_field([window(first, 5, 1), window(second, 20, 1), third], "x", -1)
    assert lengths.tolist() == [0, 0, 57] and (batch[:2] == -1).all()
    assert collate_custom_field([window(first, 5, 1)], "x", -1)[0].shape == (1, 0, 6)


def test_padding_on_both_sides(tmp_path):
    cuts = field_cuts(tmp_path / "x", "chunkstore", [np.arange(1, length + 1) for length in (5, 3, 2)])
    assert_as_lhotse(cuts[:2], 0, "both")
    assert collate_custom_field(cuts, "x", 0, "both")[0][2].tolist() == [0, 1, 2, 0, 0]
    with pytest.raises(ValueError, match="pad_direction.*'up'"):
        collate_custom_field(cuts, "x", 0, "up")


def test_no_pad_value_warns_at_the_caller(stored):
    cuts = stored("chunkstore", ())
    with pytest.warns(ChunkStoreWarning, match="Argument 'pad_value' not passed.*'x'") as caught:
        actual = collate_custom_field(cuts, "x")
    assert caught[0].filename == __file__
    assert_same(actual, lhotses(cuts, "x", 0))


@pytest.mark.parametrize("backend", ["chunkstore", "numpy_hdf5"])
def test_each_level_of_a_nested_mix_pads_with_its_own_value(tmp_path, backend):
    (cut,) = field_cuts(tmp_path / "x", backend, [np.array([1, 2], np.uint8)])
    inner = cut.pad(3 * SHIFT, pad_value_dict={"x": -5})
    padding = PaddingCut("padding", 6 * SHIFT, 16000, 0.0, custom={"x": -6})
    outer = MixedCut("outer", [MixTrack(padding), MixTrack(inner, offset=2 * SHIFT)])
    batch, lengths = collate_custom_field([outer, cut], "x", -1)
    assert batch.tolist() == [[-6, -6, 1, 2, -5, -6], [1, 2, -1, -1, -1, -1]] and lengths.tolist() == [6, 2]


@needs_lhotse_1_33("which can mute a track")
def test_a_muted_track_does_not_count(stored):
    first, second, _ = stored("chunkstore", ())
    assert_as_lhotse([MixedCut("mix", [MixTrack(second, mute=True), MixTrack(first, offset=0.1)])], 0)


@pytest.mark.parametrize(
    ("dtypes", "widest"),
    [("float16 float64 float32", "float64"), ("int16 float32 int64", "float32"), ("bool uint8 >i4", "int64")],
)
def test_several_dtypes_get_the_widest(tmp_path, dtypes, widest):
    arrays = [values((9 - number, 2), dtype) for number, dtype in enumerate(dtypes.split())]
    batch, _ = collate_custom_field(field_cuts(tmp_path / "x", "numpy_hdf5", arrays), "x", 0)
    assert batch.numpy().dtype == widest
    assert [row[: len(array)].tolist() for row, array in zip(batch, arrays, strict=True)] == [
        a.tolist() for a in arrays
    ]


def test_one_batch_from_every_backend(stored):
    assert_as_lhotse([cut for backend in BACKENDS for cut in stored(backend, (6,))], 0)


def test_kaldi(tmp_path):
    pytest.importorskip("kaldi_native_io")
    first, second, _ = field_cuts(tmp_path / "x", "kaldiio", ragged())
    assert_as_lhotse([first, window(second, 1, 2)], 0)


def test_a_users_reader_is_asked_for_the_window(tmp_path, monkeypatch):
    asked = []

    class Reader(lhotse_io.NumpyFilesReader):
        def read(self, key, left_offset_frames=0, right_offset_frames=None):
            asked.append((left_offset_frames, right_offset_frames))
            return super().read(key, left_offset_frames, right_offset_frames)

    monkeypatch.setitem(lhotse_io.READER_BACKENDS, "numpy_files", Reader)
    assert_as_lhotse([window(field_cuts(tmp_path / "x", "numpy_files", ragged())[1], 1, 2)], 0)
    assert asked == [(50, 150)] * 2


@pytest.mark.parametrize("compression", ["numpy", "lilcom"])
def test_segments_in_shar(stored, tmp_path, compression):
    first, second, third = stored("numpy_files", (6,))
    segments = CutSet.from_cuts([first, window(second, 1, 2), window(third, 1, 2)])
    segments.to_shar(tmp_path, {"x": compression}, warn_unused_fields=False)
    assert_as_lhotse(CutSet.from_shar(in_dir=tmp_path).to_eager(), 0)


def test_a_lazy_manifest_and_a_generator(stored, tmp_path):
    cuts = stored("chunkstore", (6,))
    CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
    assert_as_lhotse(CutSet.from_jsonl_lazy(tmp_path / "cuts.jsonl"), 0)
    assert_same(collate_custom_field(iter(cuts), "x", 0), lhotses(cuts, "x", 0))


@pytest.mark.parametrize("backend", ["chunkstore", "numpy_hdf5", "lilcom_files"])
def test_the_path_map(tmp_path, monkeypatch, backend):
    (tmp_path / "old").mkdir()
    cuts = field_cuts(tmp_path / "old/x", backend, ragged())
    expected = collate_custom_field(cuts, "x", 0)
    (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.setenv("LHOTSE_CHUNKSTORE_PATH_MAP", f"{tmp_path}/old={tmp_path}/new")
    assert_same(collate_custom_field(cuts, "x", 0), expected)


@pytest.mark.parametrize("backend", ["chunkstore_rice", "chunkstore_lossless", "lilcom_chunky"])
def test_a_url(tmp_path, backend):
    first, second, third = field_cuts(tmp_path / "x", backend, ragged())
    cuts = [first, window(second, 9.5, 2), third]
    expected = lhotses(cuts, "x", 0)
    with serving(tmp_path) as server:
        for cut in cuts:
            cut.x.array.storage_path = cut.x.array.storage_path.replace(str(tmp_path), server.url)
        assert_same(collate_custom_field(cuts, "x", 0), expected)


def test_numbers_go_to_lhotse(stored):
    cuts = stored("chunkstore", ())
    assert_as_lhotse([fastcopy(cut, custom={"x": value}) for cut, value in zip(cuts, [1, 2.5, True], strict=True)])
    assert_as_lhotse([fastcopy(cut, custom={"x": [cut.duration, 1]}) for cut in cuts])
    assert_same(collate_custom_field(cuts, "duration"), lhotses(cuts, "duration"))


@needs_lhotse_1_33("which collates recordings and images")
def test_recordings_and_images_go_to_lhotse(tmp_path):
    cuts = [fastcopy(cut, custom={"x": cut.recording}) for cut in audio_cuts(tmp_path, 2)]
    assert_same(collate_custom_field(cuts, "x", None, "left"), lhotses(CutSet.from_cuts(cuts), "x", None, "left"))
    assert_as_lhotse([cut.attach_image("x", values((4, 5, 3), "uint8")) for cut in cuts])


class Collating:
    def __getitem__(self, cuts):
        batch = collate_custom_field(cuts, "x", 0)
        files = sum(file.path.endswith(".h5") for file in psutil.Process().open_files())
        return batch, lhotse_io.lookup_cache_or_open.cache_info().currsize, files


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_keep_few_hdf5_files_open(tmp_path, monkeypatch, context):
    monkeypatch.setenv("LHOTSE_CHUNKSTORE_MAX_OPEN_FILES", "2")
    set_max_open_files(2)
    batches = []
    for number, backend in enumerate(HDF5 * 3):
        first, *others = field_cuts(tmp_path / f"x{number}", backend, ragged())
        batches.append([first.pad(20.0), *others])
    expected = [collate_custom_field(cuts, "x", 0) for cuts in batches]
    assert handle_stats().open == 2

    loader = DataLoader(Collating(), sampler=batches, batch_size=None, num_workers=1, multiprocessing_context=context)
    for (batch, cached, files), wanted in zip(loader, expected, strict=True):
        assert_same(tuple(batch), wanted)
        assert cached == 0 and files <= 2
