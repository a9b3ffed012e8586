import os
import shutil
import tracemalloc

import numpy as np
import pytest
from lhotse import CutSet, Features, MonoCut, load_manifest
from lhotse.features import io as lhotse_io
from lhotse.utils import fastcopy

from lhotse_chunkstore import MigrationError, migrate
from lhotse_chunkstore.codec import lilcom_stream

from ...support.cuts import feature_cuts
from ...support.data import assert_same_bits, assert_within_half_tick, logmel, nearest_multiples, shared
from ...support.manifests import assert_migrated, cli, save

LILCOM = ["lilcom_hdf5", "chunked_lilcom_hdf5", "lilcom_chunky", "lilcom_files"]
BACKENDS = [*LILCOM, "numpy_hdf5", "numpy_files", "kaldiio", "chunkstore", "chunkstore_lossless", "chunkstore_rice"]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_same_bits_whole_and_in_windows(tmp_path, run, backend):
    cuts = list(feature_cuts(tmp_path / "old/feats", backend, [1, 100, 500, 501, 1234]))
    cuts.append(cuts[-1].truncate(offset=4.5, duration=2))
    before = {path: path.read_bytes() for path in (tmp_path / "old").rglob("*") if path.is_file()}
    report = run(cuts)
    assert_migrated(cuts, tmp_path / "out.jsonl")
    assert (report.cuts, report.arrays, report.copied) == (6, 5, 5)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert ["--recompress" in note for note in report.notes] == [True] * (backend == "kaldiio")


@pytest.mark.slow
@pytest.mark.parametrize("backend", [*LILCOM, "numpy_hdf5", "numpy_files"])
def test_the_folder_is_at_most_5_percent_larger_and_has_one_archive(tmp_path, run, backend):
    run(feature_cuts(tmp_path / "old/feats", backend, [1300] * 20))
    assert size_of(tmp_path / "new") <= 1.05 * size_of(tmp_path / "old")
    assert len(list((tmp_path / "new").glob("*.lcs"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_recompress(tmp_path, run, backend):
    cuts = feature_cuts(tmp_path / "old/feats", backend, [700, 14_000])
    run(cuts)
    report = run(recompress=True, tick_power=-4)
    assert report.copied == 2 and report.stored_bytes < report.source_bytes
    assert "at most 0.03125" in report.notes[0]
    for old, new in zip(cuts, CutSet.from_file(tmp_path / "out.jsonl"), strict=True):
        assert_within_half_tick(new.load_features(), old.load_features(), -4)
    assert run().copied == 0  # the exact copies are still there, and are not confused with these
    assert_migrated(cuts, tmp_path / "out.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_recompress_to_rice(tmp_path, run, backend):
    cuts = feature_cuts(tmp_path / "old/feats", backend, [700, 14_000])
    report = run(cuts, recompress=True, codec="rice", tick_power=-4)
    assert report.copied == 2 and report.stored_bytes < report.source_bytes
    for old, new in zip(cuts, CutSet.from_file(tmp_path / "out.jsonl"), strict=True):
        assert new.features.storage_type == "chunkstore_rice"
        assert_same_bits(new.load_features(), nearest_multiples(old.load_features(), -4))


def test_each_codec_has_its_own_copies_in_a_folder(tmp_path):
    (cut,) = feature_cuts(tmp_path / "old/feats", "lilcom_chunky", [70])
    command = ["migrate", save(tmp_path / "in.jsonl", [cut]), tmp_path / "out.jsonl", tmp_path / "new", "--recompress"]
    types = {"lilcom": "chunkstore", "rice": "chunkstore_rice", "lossless": "chunkstore_lossless"}
    for counts in ("1 copied, 0 already there", "0 copied, 1 already there"):
        for codec, storage_type in types.items():
            assert counts in cli(*command, "--codec", codec).stdout
            assert CutSet.from_file(tmp_path / "out.jsonl")[0].features.storage_type == storage_type
    assert_migrated([cut], tmp_path / "out.jsonl")
    assert "0 copied" in cli(*command).stdout


def test_a_tick_given_as_a_whole_float_is_that_integer(tmp_path, run):
    cuts = feature_cuts(tmp_path / "old/feats", "numpy_files", [70])
    assert run(cuts, recompress=True, tick_power=-9.0).copied == 1
    assert run(recompress=True, tick_power=-9).reused == 1


def test_a_codec_that_would_be_ignored_is_refused(tmp_path, run):
    for options, message in [({"codec": "rice"}, "goes with recompress"), ({"codec": "zip"}, "one of lilcom, rice")]:
        with pytest.raises(ValueError, match=message):
            run([], **options)
    command = ["migrate", tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new", "--codec"]
    assert "goes with --recompress" in cli(*command, "rice", status=2).stderr
    assert "does not go with" in cli(*command, "lossless", "--recompress", "--tick-power", "-3", status=2).stderr
    assert not (tmp_path / "new").exists()


def test_a_source_that_was_deleted_after_its_copy_is_no_loss(tmp_path, run):
    cuts = feature_cuts(tmp_path / "old/feats", "lilcom_files", [50])
    run(cuts)
    expected = cuts[0].load_features()
    shutil.rmtree(tmp_path / "old")
    longer = fastcopy(cuts[0], features=fastcopy(cuts[0].features, num_frames=70))
    with pytest.raises(MigrationError, match="No such file"):
        run([longer])
    report = run(cuts)
    assert report.reused == 1 and "source file is gone" in report.notes[0]
    assert_same_bits(CutSet.from_file(tmp_path / "out.jsonl")[0].load_features(), expected)


def test_kaldi_locations_as_paths(tmp_path, run):
    cuts = feature_cuts(tmp_path / "old/feats", "kaldiio", [50, 60])
    places = dict(line.split() for line in (tmp_path / "old/feats/feats.scp").read_text().splitlines())
    cuts = [fastcopy(cut, features=fastcopy(cut.features, storage_path=places[cut.id])) for cut in cuts]
    run(cuts)
    assert_migrated(cuts, tmp_path / "out.jsonl")


class RampReader(lhotse_io.FeaturesReader):
    name = "ramps"

    def __init__(self, storage_path):
        self.width = int(storage_path)

    def read(self, key, left_offset_frames=0, right_offset_frames=None):
        return np.arange(int(key) * self.width, dtype="f4").reshape(-1, self.width)[
            left_offset_frames:right_offset_frames
        ]


@pytest.mark.parametrize("jobs", [1, 2])
def test_any_registered_reader(tmp_path, run, monkeypatch, jobs):
    cuts = [MonoCut("a", 0, 1, 0, features=Features("ramp", 100, 7, 0.01, 16000, 0, 1, "ramps", "7", "100"))]
    with pytest.raises(MigrationError, match="No reader is registered for storage_type 'ramps'"):
        run(cuts)
    monkeypatch.setitem(lhotse_io.READER_BACKENDS, "ramps", RampReader)
    run(jobs=jobs)
    assert_migrated(cuts, tmp_path / "out.jsonl")
    assert run().copied == 0


@pytest.mark.parametrize(
    "name",
    [
        "ami/cuts.json",
        "libri/cuts.json",
        "ljspeech/cuts.json",
        "libri/feature_manifest.json.gz",
        "dummy_feats/feature_manifest.json",
    ],
)
def test_manifests_in_old_spellings(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shared("legacy"))
    migrate(f"test/fixtures/{name}", tmp_path / "out.json", tmp_path / "new", progress=False)
    for old, new in zip(load_manifest(f"test/fixtures/{name}"), load_manifest(tmp_path / "out.json"), strict=True):
        old, new = (getattr(each, "features", each) for each in (old, new))
        assert new.storage_type == "chunkstore"
        if not lilcom_stream.machine_is_fused():
            assert_same_bits(new.load(), old.load())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["lilcom_chunky", "chunked_lilcom_hdf5", "numpy_hdf5", "numpy_files", "chunkstore"])
def test_a_long_matrix_is_streamed(tmp_path, run, backend):
    array = np.tile(logmel(1000), (250, 1))
    with lhotse_io.get_writer(backend)(tmp_path / "old") as writer:
        features = Features(
            "fbank",
            len(array),
            80,
            0.01,
            16000,
            0,
            2500,
            backend,
            writer.storage_path,
            writer.write("long", array.copy()),
        )
    cuts = [MonoCut(f"at-{start}", start, 3, 0, features=features) for start in (0, 1310, 2497)]
    tracemalloc.start()
    try:
        run(cuts)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 2.5
    finally:
        tracemalloc.stop()
    assert_migrated(cuts, tmp_path / "out.jsonl")


def test_hdf5_files_are_closed_part_way_through_and_at_the_end(tmp_path, run, monkeypatch, tune):
    import h5py

    cuts, opened, real = feature_cuts(tmp_path / "old", "lilcom_hdf5", [20] * 10), [], h5py.File
    tune(task_arrays=4)
    monkeypatch.setattr(
        h5py,
        "File",
        lambda *given: opened.append((any(opened_file for _, opened_file in opened), real(*given))) or opened[-1][1],
    )
    run(cuts)
    assert [(another_was_open, bool(file)) for another_was_open, file in opened] == [(False, False)] * 3
    assert sorted(os.listdir(tmp_path / "new"))[:2] == [".migration.lock", ".migration.sqlite"]
