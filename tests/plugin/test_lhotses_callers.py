"""Stock Lhotse, with no import of ours where it runs as a command."""

import os

import numpy as np
import pytest
import torch
from lhotse import CutSet, Fbank, FeatureSet, Recording, RecordingSet
from lhotse.dataset import SimpleCutSampler, UnsupervisedDataset

from lhotse_chunkstore import Archive, ChunkStoreWriter

from ..support.cuts import audio_cuts, feature_cuts, recordings
from ..support.data import assert_same_bits, assert_within_half_tick, shared
from ..support.processes import program, run, start_python, wait_until
from ..support.versions import needs_lhotse_1_33


def assert_features_match_audio(cuts, tolerance=1 / 64):
    extractor = Fbank()
    for cut in cuts:
        assert cut.features.storage_type == "chunkstore"
        assert np.abs(cut.load_features() - cut.compute_features(extractor)).max() <= tolerance


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_real_speech_through_a_dataloader(tmp_path, context):
    cuts = CutSet.from_cuts(Recording.from_file(path).to_cut() for path in sorted(shared("speech").glob("*.flac")))
    cuts = cuts.compute_and_store_features(Fbank(), tmp_path / "feats", storage_type=ChunkStoreWriter)
    assert_features_match_audio(cuts)
    assert os.path.getsize(tmp_path / "feats.lcs") * 8 / sum(cut.num_frames * 80 for cut in cuts) < 0.83 * 9.2
    sampler = SimpleCutSampler(cuts, max_duration=100)
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": context}
    seen = 0
    for batch in torch.utils.data.DataLoader(UnsupervisedDataset(), sampler=sampler, **options):
        for cut, features in zip(batch["cuts"], batch["features"], strict=True):
            assert_same_bits(features[: cut.num_frames].numpy(), cut.load_features())
            seen += 1
    assert seen == 42


@pytest.mark.slow
@needs_lhotse_1_33("which reads the variable")
def test_extraction_with_jobs_and_the_environment_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("LHOTSE_FEATURES_STORAGE_BACKEND", "chunkstore")
    cuts = audio_cuts(tmp_path, 4).compute_and_store_features(Fbank(), tmp_path / "feats", num_jobs=2)
    assert sorted(os.listdir(tmp_path / "feats")) == ["feats-0.lcs", "feats-1.lcs"]
    assert_features_match_audio(cuts)
    copied = cuts.copy_data(tmp_path / "copy", verbose=False)
    for old, new in zip(cuts, copied, strict=True):
        assert new.features.storage_path == str(tmp_path / "copy/features.lcs")
        assert_within_half_tick(new.load_features(), old.load_features())


@pytest.mark.slow
def test_feat_extract_with_two_jobs(tmp_path):
    audio = RecordingSet.from_recordings(recordings(tmp_path, 12))
    audio.to_file(tmp_path / "recordings.jsonl")
    options = ["--storage-type", "chunkstore", "-j", "2", "-t", "-7"]
    run(program("lhotse"), "feat", "extract", *options, tmp_path / "recordings.jsonl", tmp_path / "out")
    features = FeatureSet.from_file(tmp_path / "out/feature_manifest.json.gz")
    assert len(features) == 12 and len({each.storage_path for each in features}) <= 2
    for each in features:
        expected = Fbank().extract(audio[each.recording_id].load_audio(), 16000)
        assert np.abs(each.load() - expected).max() <= 2**-8 + 1e-4


BATCH_EXTRACTION = """
import os, sys, time
from lhotse import CutSet, Fbank
from lhotse.features.io import get_writer
os.chdir(sys.argv[1])
CutSet.from_file("audio.jsonl").compute_and_store_features_batch(
    Fbank(), "feats", "cuts.jsonl", batch_duration=3, num_workers=0, storage_type=get_writer("chunkstore"),
    augment_fn=lambda audio, rate: time.sleep(float(sys.argv[2])) or audio,
)
"""


@pytest.mark.slow
def test_a_killed_batch_extraction_resumes_with_every_cut_right(tmp_path, monkeypatch):
    audio_cuts(tmp_path, 40).to_file(tmp_path / "audio.jsonl")
    manifest = tmp_path / "cuts.jsonl"
    with start_python(BATCH_EXTRACTION, tmp_path, 0.1) as job:
        wait_until(lambda: manifest.exists() and manifest.read_text().count("\n") >= 8)
        job.kill()
    assert manifest.read_text().count("\n") < 40
    with open(tmp_path / "feats.lcs", "ab") as archive:
        archive.write(b"\xf5REC\x01")  # as if the kill had come inside a write
    with start_python(BATCH_EXTRACTION, tmp_path, 0) as job:
        assert job.wait() == 0
    monkeypatch.chdir(tmp_path)
    cuts = CutSet.from_file(manifest).to_eager()
    assert len(cuts) == 40
    # The last frames of a batch differ from those of a cut extracted alone.
    for cut in cuts:
        assert np.abs(cut.load_features() - cut.compute_features(Fbank()))[:-2].max() <= 1 / 64 + 1e-3


def copy_feats(source, target, folder):
    run(program("lhotse"), "copy-feats", "-t", "chunkstore", source, target, folder)
    return {cut.id: cut.load_features() for cut in CutSet.from_file(target)}


@pytest.mark.slow
def test_copy_feats_stores_a_shared_recording_once(tmp_path):
    windows = feature_cuts(tmp_path / "old", "lilcom_hdf5", [4000]).cut_into_windows(1.0).to_eager()
    windows.to_file(tmp_path / "in.jsonl")
    copied = copy_feats(tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new")
    assert len(copied) == 40 and len(Archive(tmp_path / "new/feats-0.lcs")) == 1
    for cut in windows:
        assert_within_half_tick(copied[cut.id], cut.load_features())


@pytest.mark.slow
def test_copy_feats_into_the_folder_of_its_own_input_loses_nothing(tmp_path):
    # Sorted by path, the HDF5 file is copied to feats-0.lcs, and that archive to feats-1.lcs.
    parts = [("a", "lilcom_hdf5"), ("feats-0", "chunkstore"), ("feats-2", "chunkstore")]
    cuts = [
        c for i, (name, kind) in enumerate(parts) for c in feature_cuts(tmp_path / name, kind, [90, 99], seed=9 * i)
    ]
    CutSet.from_cuts(cuts).to_file(tmp_path / "in.jsonl")
    before = {cut.id: cut.load_features() for cut in cuts}
    copied = copy_feats(tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path)
    for cut in cuts:
        assert_same_bits(cut.load_features(), before[cut.id])
        assert_within_half_tick(copied[cut.id], before[cut.id])
    assert len(Archive(tmp_path / "feats-2.lcs")) == 2  # copied onto itself, so not at all


def test_repeating_a_copy_does_not_grow_the_archive(tmp_path):
    cuts, sizes = feature_cuts(tmp_path / "old", "lilcom_chunky", [90, 99, 50]), []
    for _ in range(2):
        with ChunkStoreWriter(tmp_path / "new") as writer:
            copied = cuts.copy_feats(writer)
        sizes.append(os.path.getsize(tmp_path / "new.lcs"))
    assert sizes[0] == sizes[1]
    assert_within_half_tick(copied[2].load_features(), cuts[2].load_features())


def test_custom_arrays_and_path_prefixes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ChunkStoreWriter("tokens") as writer:
        array = writer.store_array("a", np.arange(100), frame_shift=0.1, temporal_dim=0)
    monkeypatch.chdir("/")
    assert array.with_path_prefix(tmp_path).load(start=1, duration=0.3).tolist() == [10, 11, 12]


def test_the_same_batch_extraction_again_takes_no_more_space(tmp_path):
    cuts, sizes = audio_cuts(tmp_path, 3), []
    for _ in range(2):
        cuts.compute_and_store_features_batch(Fbank(), tmp_path / "feats", storage_type=ChunkStoreWriter, num_workers=0)
        sizes.append(os.path.getsize(tmp_path / "feats.lcs"))
    assert sizes[0] == sizes[1]
