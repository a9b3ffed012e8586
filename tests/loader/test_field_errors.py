"""``collate_custom_field`` refuses what it cannot give right, and says which cut, which field, and what to do."""

import traceback
from pathlib import Path

import numpy as np
import pytest
from lhotse.cut import PaddingCut
from lhotse.features import io as lhotse_io
from lhotse.shar.utils import to_shar_placeholder
from lhotse.utils import fastcopy
from torch.utils.data import DataLoader

from lhotse_chunkstore import (
    ChunkStoreError,
    CorruptArchiveError,
    FeaturesUnavailableError,
    MissingArchiveError,
    StaleKeyError,
    TruncatedArchiveError,
    collate_custom_field,
)

from ..support.http import serving
from .fields import BACKENDS, OURS, field_cuts, values

REPAIR = "`lhotse-chunkstore extract --field x --missing-only`"
ON_DISK = [backend for backend in BACKENDS if not backend.startswith("memory")]


def refusal(cuts, pad_value=0, error=FeaturesUnavailableError):
    with pytest.raises(error) as caught:
        collate_custom_field(cuts, "x", pad_value)
    return str(caught.value)


def file_of(cut):
    path = Path(cut.x.array.storage_path)
    return path / cut.x.array.storage_key if path.is_dir() else path


def rewrite(change):
    return lambda cut: file_of(cut).write_bytes(change(file_of(cut).read_bytes()))


def give_another_key(cut):
    array = cut.x.array
    array.storage_key = array.storage_key[:-8] + "0" * 8 if array.storage_type in OURS else f"9{array.storage_key}"


#: What is done, the causes that a backend may give for it, and the error from our archives.
DAMAGES = {
    "missing": (lambda cut: file_of(cut).unlink(), ["missing"], MissingArchiveError),
    "truncated": (rewrite(lambda data: data[: len(data) // 2]), ["damaged"], TruncatedArchiveError),
    "overwritten": (rewrite(lambda data: b"?" * len(data)), ["damaged"], ChunkStoreError),
    "stale key": (give_another_key, ["overwritten", "missing", "damaged"], StaleKeyError),
}


@pytest.mark.parametrize("backend", ON_DISK)
@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("dtype", "axis"), [("float32", 0), ("float64", 1)])
def test_damage_to_a_file(tmp_path, backend, damage, dtype, axis):
    spoil, causes, ours = DAMAGES[damage]
    arrays = [values((60, 60), dtype)]
    (intact,), (victim,) = (field_cuts(tmp_path / name, backend, arrays, axis) for name in ("intact", "victim"))
    spoil(victim)
    mix = victim.with_id("track").pad(5.0).with_id("victim")
    message = refusal([intact, mix], error=ours if backend in OURS else ChunkStoreError)
    assert any(message.startswith(f"Cut 'victim' (track 'track'): its field 'x' is {cause}: ") for cause in causes)
    assert str(file_of(victim)) in message and REPAIR in message and "extract --missing-only" not in message


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_a_flipped_bit(tmp_path, backend, dtype):
    cuts = field_cuts(tmp_path / "x", backend, [values((300, 8), dtype, seed) for seed in range(2)])
    rewrite(lambda data: data[:-400] + bytes([data[-400] ^ 1]) + data[-399:])(cuts[1])
    assert "Cut 'c1': its field 'x' is damaged" in refusal(cuts, error=CorruptArchiveError)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("declared", [[61, 8], [59, 8], [60, 9], [60, 7], [60, 1], [60, 8, 1], [8, 60], [700, 8]])
def test_another_shape_than_the_declared_one(tmp_path, backend, axis, declared):
    (cut,) = field_cuts(tmp_path / "x", backend, [values((60, 8))], axis)
    (cut.x if axis is None else cut.x.array).shape = declared
    if backend.startswith("memory") and (axis, declared) in [(0, [61, 8]), (0, [700, 8]), (1, [60, 9])]:
        assert collate_custom_field([cut], "x", 0)[0].shape == (1, 60, 8)  # as a segment from Shar is
    else:
        message = refusal([cut])
        assert "Cut 'c0': its field 'x' is mismatched" in message and "shape" in message and REPAIR in message


@pytest.mark.parametrize("backend", [*OURS, "numpy_hdf5", "numpy_files"])
@pytest.mark.parametrize(("stored", "declared"), [((), [1]), ((1,), []), ((5,), [])])
def test_a_scalar_is_not_a_row(tmp_path, backend, stored, declared):
    (cut,) = field_cuts(tmp_path / "x", backend, [values(stored)], None)
    cut.x.shape = declared
    assert "is mismatched" in refusal([cut])


@pytest.fixture
def cuts(tmp_path):
    return field_cuts(tmp_path / "x", "chunkstore", [values((50, 4), "int32"), values((40, 4), "int32")])


def test_a_cut_without_the_field(cuts):
    bare = fastcopy(cuts[1], custom=None)
    for lacking in (bare, bare.pad(3.0, pad_value_dict={"x": 0}), PaddingCut("padding", 1.0, 16000, 0.0)):
        for batch in ([cuts[0], lacking], [lacking, cuts[0]]):
            assert f"Cut {lacking.id!r} has no field 'x'" in refusal(batch)
    assert "no cuts" in refusal([], error=ValueError)


def test_another_kind_of_value(cuts):
    for value in (3, cuts[1].x.array, cuts[1].recording):
        other = fastcopy(cuts[1], custom={"x": value})
        for batch in ([cuts[0], other], [other, cuts[0]]):
            assert f"Cut {batch[1].id!r}: its field 'x' is of type" in refusal(batch)


def test_a_mix_with_the_field_in_two_tracks(cuts):
    assert "Cut 'mix' has the field 'x' in 2 of its tracks" in refusal([cuts[0].mix(cuts[1]).with_id("mix")])


@pytest.mark.parametrize(("shape", "axis"), [((40, 1), 0), ((40,), 0), ((50, 4), 1)])
def test_arrays_are_not_broadcast(cuts, tmp_path, shape, axis):
    (other,) = field_cuts(tmp_path / "y", "chunkstore", [values(shape, "int32")], axis)
    assert "Cut 'other': its field 'x' has shape" in refusal([cuts[0], other.with_id("other")])


def test_arrays_without_time_have_one_shape(tmp_path):
    cuts = field_cuts(tmp_path / "x", "chunkstore", [values(4), values(5)], None)
    assert "Cut 'c1': its field 'x' has shape (5,), and that of cut 'c0' has (4,)" in refusal(cuts)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"start": 0.1}, "starts at 0.1 s"),
        ({"temporal_dim": 2}, "no frames"),
        ({"frame_shift": 0}, "no frames"),
        *(({name: None}, "no frames") for name in ("start", "temporal_dim", "frame_shift")),
    ],
)
def test_impossible_times(cuts, change, words):
    cuts[1].x = fastcopy(cuts[1].x, **change)
    assert words in refusal(cuts)


def test_a_shape_may_be_spelt_in_floats_and_must_be_one(cuts):
    expected, _ = collate_custom_field(cuts, "x", 0)
    cuts[1].x.array.shape = [float(length) for length in cuts[1].x.shape]
    assert np.array_equal(collate_custom_field(cuts, "x", 0)[0], expected)
    cuts[1].x.array.shape = [1.5, None]
    assert "is no shape" in refusal(cuts)


def test_no_value_is_changed_by_a_cast(cuts, tmp_path):
    large = field_cuts(tmp_path / "large", "chunkstore", [np.array([2**24 + 1])])
    assert "int64 values that the batch's float32 cannot hold" in refusal(large, 0.0)
    assert "padded with 0.5, which int64 cannot hold" in refusal([cuts[0].pad(3.0, pad_value_dict={"x": 0.5})])


def test_text_is_refused(tmp_path):
    assert "has dtype <U1" in refusal(field_cuts(tmp_path / "x", "numpy_files", [np.array(["a", "b"])]))


def test_a_placeholder_and_an_unknown_storage_type(cuts):
    cuts[0].x.array.storage_type = "unheard_of"
    assert "Cut 'c0' has storage_type 'unheard_of' in its field 'x'" in refusal(cuts)
    cuts[1].x = to_shar_placeholder(cuts[1].x)
    assert "Cut 'c1': its field 'x' is a placeholder" in refusal(cuts[1:])


def test_a_bug_in_a_users_reader_is_not_called_damage(tmp_path, monkeypatch):
    class Reader(lhotse_io.NumpyFilesReader):
        def read(self, key, **offsets):
            return 1 / 0

    monkeypatch.setitem(lhotse_io.READER_BACKENDS, "numpy_files", Reader)
    message = refusal(field_cuts(tmp_path / "x", "numpy_files", [values(5)]))
    assert "Cut 'c0': its field 'x' made its reader fail" in message and "ZeroDivisionError" in message
    assert REPAIR not in message


@pytest.mark.parametrize("backend", ["chunkstore", "lilcom_chunky", "numpy_hdf5"])
def test_no_secret_is_shown(tmp_path, backend):
    cuts = field_cuts(tmp_path / "x", backend, [values((50, 4))])
    with serving(tmp_path) as server:
        cuts[0].x.array.storage_path = f"{server.url}/gone?signature=hush" + "hush"
        with pytest.raises(ChunkStoreError, match="Cut 'c0': its field 'x' is missing") as caught:
            collate_custom_field(cuts, "x", 0)
    assert "hush" * 2 not in "".join(traceback.format_exception(caught.value))


class Collating:
    def __getitem__(self, cuts):
        return collate_custom_field(cuts, "x", 0)


@pytest.mark.parametrize(
    ("backend", "error"), [("chunkstore", MissingArchiveError), ("numpy_hdf5", FeaturesUnavailableError)]
)
def test_an_error_survives_a_worker(tmp_path, backend, error):
    cuts = field_cuts(tmp_path / "x", backend, [values((50, 4))])
    file_of(cuts[0]).unlink()
    with pytest.raises(error, match="Cut 'c0': its field 'x' is missing"):
        list(DataLoader(Collating(), sampler=[cuts], batch_size=None, num_workers=1))
