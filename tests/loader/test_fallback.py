"""When the fallback steps in, how that is counted, and when it must not."""

import copy
import gc
import os
import pickle
import weakref

import numpy as np
import pytest
import torch
from lhotse import CutSet, Fbank, FbankConfig, MonoCut
from lhotse.dataset import K2SpeechRecognitionDataset, PrecomputedFeatures, VadDataset
from lhotse.features import io as lhotse_io
from lhotse.supervision import AlignmentItem
from lhotse.utils import fastcopy

from lhotse_chunkstore import (
    CorruptArchiveError,
    FeaturesUnavailableError,
    PrecomputedWithFallback,
    UnsupportedFormatError,
)
from lhotse_chunkstore.codec.chunks import make_chunk
from lhotse_chunkstore.loader import memory as memory_module
from lhotse_chunkstore.storage.pool import POOL

from ..archive.forgery import descriptor, forge
from ..support.archives import store
from ..support.data import ROOT, assert_near_lhotses, logmel
from ..support.processes import python
from .batches import batch, broken, counted, lost


def needing(method):
    return pytest.mark.skipif(not hasattr(MonoCut, method), reason=f"this Lhotse has no {method}")


@pytest.mark.parametrize(
    ("cause", "spoil"),
    [
        ("absent", lambda cut: cut.drop_features()),
        ("perturbed", lambda cut: cut.perturb_volume(3)),
        pytest.param(
            "stale",
            lambda cut: cut.clip_amplitude(True, 20, oversampling=None),
            marks=needing("clip_amplitude"),
        ),
        pytest.param(
            "stale",
            lambda cut: MonoCut.from_dict(cut.compress("vorbis").to_dict()),
            marks=needing("compress"),
        ),
        ("missing", lost),
        ("damaged", broken),
        ("damaged", lambda cut: os.truncate(cut.features.storage_path, 500) or cut),
        ("overwritten", lambda cut: store(cut.features.storage_path, [logmel(900)]) and cut),
        (
            "mismatched",
            lambda cut: fastcopy(
                cut,
                features=fastcopy(cut.features, storage_key=store(cut.features.storage_path, [logmel(1)])[0]),
            ),
        ),
        (
            "unreadable",
            lambda cut: os.remove(cut.features.storage_path) or os.mkdir(cut.features.storage_path) or cut,
        ),
    ],
)
def test_each_cause_is_computed_counted_and_named(extract, caplog, cause, spoil):
    (intact,), (cut,) = extract("feats-0", 1, seed=1, seconds=(2, 2)), extract("feats-1", 1)
    cut, strategy = spoil(cut), PrecomputedWithFallback()
    caplog.clear()
    features, lengths = batch(strategy, intact, cut)
    assert counted(strategy) == {"stored": 1, cause: 1}
    assert np.array_equal(features[0, : lengths[0]], intact.load_features())
    assert_near_lhotses(features[1, : lengths[1]], cut.compute_features(Fbank()))
    assert torch.equal(batch(strategy, cut)[0][0], features[1, : lengths[1]])
    (warning,) = [record.message for record in caplog.records if record.name == "lhotse_chunkstore"]
    assert cut.id in warning and cause in warning


def test_warnings_return_after_a_while(extract, caplog, tune):
    tune(warning_seconds=0)
    batch(PrecomputedWithFallback(Fbank()), *map(lost, extract()))
    assert len(caplog.records) == 3 and "3 so far" in caplog.records[-1].message


@pytest.mark.parametrize("backend", ["lilcom_chunky", "lilcom_files", "lilcom_hdf5", "numpy_files", "numpy_hdf5"])
def test_other_backends_fall_back_too(tmp_path, extract, backend):
    (tmp_path / "old").mkdir()
    (cut,) = extract("old/feats", 1, lhotse_io.get_writer(backend))
    for path in (tmp_path / "old").rglob("*.*"):
        os.truncate(path, path.stat().st_size // 2)
    strategy = PrecomputedWithFallback(Fbank())
    assert_near_lhotses(batch(strategy, cut, fastcopy(lost(cut), id="gone"))[0][0], cut.compute_features(Fbank()))
    assert counted(strategy) == {"damaged": 1, "missing": 1}


def test_a_lilcom_stream_that_blows_up_without_an_error(tmp_path, extract):
    import lilcom

    (cut,) = extract("feats", 1, lhotse_io.LilcomFilesWriter)
    (tmp_path / "feats" / cut.features.storage_key).write_bytes(lilcom.compress(cut.load_features() * 1e4, -5))
    strategy = PrecomputedWithFallback(Fbank())
    assert batch(strategy, cut)[0].abs().max() < 30 and counted(strategy) == {"damaged": 1}


@needing("clip_amplitude")
def test_features_extracted_after_clipping_can_be_trusted(extract):
    strategy = PrecomputedWithFallback(recompute_stale=False)
    batch(strategy, extract()[0].clip_amplitude())
    assert counted(strategy) == {"stored": 1}


@pytest.mark.parametrize("config", [{"num_filters": 40}, {"frame_shift": 0.02}, {"sampling_rate": 8000}])
def test_an_extractor_that_disagrees_fails_on_the_first_batch(extract, config):
    with pytest.raises(FeaturesUnavailableError, match="rec-0-0.*width 80 and frame shift 0.01, but"):
        batch(PrecomputedWithFallback(Fbank(FbankConfig(**config)), fault_tolerant=True), *extract())


@pytest.mark.parametrize("new", [{"kind": 2}, {"codec": 9}, {"method": 77}, {"method": 1}])
def test_a_record_from_a_later_release_is_not_taken_for_damage(extract, new):
    (cut,) = extract(count=1)
    packed = descriptor((cut.num_frames, 80), cut.num_frames, codec=new.get("codec", 0))
    chunk = make_chunk(new.get("method", 0), b"pco!\x63" + bytes(99))
    cut.features.storage_key = forge(cut.features.storage_path, packed, [chunk], cut.num_frames, new.get("kind", 1))
    strategy = PrecomputedWithFallback(fault_tolerant=True)
    with pytest.raises(UnsupportedFormatError, match="Upgrade lhotse-chunkstore"):
        batch(strategy, cut)
    assert not counted(strategy)


@pytest.mark.parametrize("backend", ["chunkstore", "lilcom_chunky", "lilcom_hdf5", "numpy_hdf5"])
def test_a_wrong_setting_is_not_taken_for_damage(extract, monkeypatch, backend):
    cuts = extract(writer=lhotse_io.get_writer(backend))
    monkeypatch.setattr(POOL, "requested_limit", None)
    monkeypatch.setenv("LHOTSE_CHUNKSTORE_MAX_OPEN_FILES", "1k")
    with pytest.raises(Exception, match="MAX_OPEN_FILES is '1k'"):
        batch(PrecomputedWithFallback(), *cuts)


@pytest.mark.parametrize("backend", ["chunkstore_rice", "lilcom_chunky", "lilcom_hdf5", "numpy_files"])
@pytest.mark.parametrize("spoil", [lost, lambda cut: fastcopy(cut, features=fastcopy(cut.features, storage_key="0,9"))])
def test_a_failed_read_does_not_keep_its_batch_until_the_garbage_collector_runs(extract, monkeypatch, backend, spoil):
    a, b = extract(count=2, writer=lhotse_io.get_writer(backend))
    memory, empty_features = [], memory_module.empty_features

    def watched(*shape):
        features = empty_features(*shape)
        memory.append(weakref.ref(features.base))
        return features

    monkeypatch.setattr(memory_module, "empty_features", watched)
    strategy = PrecomputedWithFallback()
    gc.disable()
    try:
        batch(strategy, spoil(a), b)
        assert [each() is None for each in memory] == [True] and strategy.counts()["stored"] == 1
    finally:
        gc.enable()


def test_strict_raises_at_the_first_failed_read(extract):
    a, b, _ = extract()
    strategy = PrecomputedWithFallback(strict=True, fault_tolerant=True)
    assert len(batch(strategy, a.drop_features())[0]) == 1
    with pytest.raises(CorruptArchiveError, match=f"{b.id}.*feats.lcs"):
        batch(strategy, a, broken(b))


def test_the_limit_counts_only_failed_reads_and_notices_a_late_loss(extract, tune):
    tune(recent_reads=20)
    cuts, strategy = extract(), PrecomputedWithFallback(Fbank(), max_failure_rate=0.25, min_reads=20)
    batch(strategy, *map(lost, cuts))
    for _ in range(3):
        batch(strategy, *(cut.drop_features() for cut in cuts))
    for _ in range(100):
        batch(strategy, *cuts)
    batch(strategy, *map(lost, cuts))
    with pytest.raises(FeaturesUnavailableError, match="6 of the last 20 reads.*feats-404.lcs"):
        batch(strategy, *map(lost, cuts))


def test_bugs_in_user_code_are_not_swallowed(extract, monkeypatch):
    class BuggyExtractor(Fbank):
        def extract(self, *_):
            raise OSError("a bug in the extractor")

    class BuggyReader:
        def __init__(self, path):
            raise ValueError("a bug in the reader")

    (cut,) = extract(count=1)
    strategy = PrecomputedWithFallback(BuggyExtractor(), fault_tolerant=True)
    with pytest.raises(OSError, match="a bug in the extractor"):
        batch(strategy, lost(cut))
    cut.features.storage_type = "buggy"
    with pytest.raises(FeaturesUnavailableError, match="no reader is registered"):
        batch(strategy, cut)
    monkeypatch.setitem(lhotse_io.READER_BACKENDS, "buggy", BuggyReader)
    with pytest.raises(ValueError, match="a bug in the reader"):
        batch(strategy, cut)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda cut: fastcopy(cut, features=None, recording=None),
        lambda cut: fastcopy(lost(cut), recording=None),
        lambda cut: os.remove(cut.recording.sources[0].source) or lost(cut),
    ],
)
def test_neither_features_nor_audio(extract, spoil):
    *intact, longest = sorted(extract(), key=lambda cut: cut.duration)
    bad = spoil(longest)
    with pytest.raises(FeaturesUnavailableError, match=bad.id):
        batch(PrecomputedWithFallback(), *intact, bad)
    strategy = PrecomputedWithFallback(fault_tolerant=True)
    features, lengths, kept = batch(strategy, intact[0], bad, intact[1])
    assert list(kept) == intact and (strategy.counts()["stored"], strategy.counts()["dropped"]) == (2, 1)
    torch.testing.assert_close((features, lengths), batch(PrecomputedFeatures(), *intact), rtol=0, atol=0)
    with pytest.raises(FeaturesUnavailableError, match=f"No cut is left.*{bad.id}"):
        batch(strategy, bad)


def test_in_lhotses_datasets_with_word_alignments(extract):
    cuts = [cut.drop_features() for cut in extract()]
    for cut in cuts:
        cut.supervisions[0].alignment = {"word": [AlignmentItem("A", 0.2, 0.3)]}
    strategy = eval("PrecomputedWithFallback")()  # as icefall builds it
    result = K2SpeechRecognitionDataset(input_strategy=strategy)[CutSet.from_cuts(cuts)]
    assert result["supervisions"]["word_start"] == [[20]] * 3
    result = VadDataset(input_strategy=strategy)[CutSet.from_cuts(cuts)]
    assert result["is_voice"].shape == result["inputs"].shape[:2]


def test_a_copy_counts_for_itself(extract):
    strategy, cuts = PrecomputedWithFallback(num_workers=2), extract()
    batch(strategy, *cuts)
    for twin in (pickle.loads(pickle.dumps(strategy)), copy.deepcopy(strategy)):
        batch(twin, *cuts)
        assert (twin.counts()["stored"], strategy.counts()["stored"]) == (6, 3)


SHARING = """
import sys, torch
from lhotse import CutSet
from lhotse.dataset import K2SpeechRecognitionDataset
from lhotse_chunkstore import PrecomputedWithFallback

cuts, strategy = CutSet.from_file(sys.argv[1]).to_eager(), PrecomputedWithFallback()
data, loaders = K2SpeechRecognitionDataset(input_strategy=strategy), []
for sharing, start in [("file_descriptor", "fork"), ("file_system", "fork"), ("file_system", "spawn")]:
    if sharing in torch.multiprocessing.get_all_sharing_strategies():
        torch.multiprocessing.set_sharing_strategy(sharing)
    options = {"num_workers": 1, "multiprocessing_context": start, "persistent_workers": True}
    loaders.append(torch.utils.data.DataLoader(data, sampler=[cuts], batch_size=None, **options))
    for loader in loaders:
        list(loader)
print(strategy.counts()["stored"])
"""


@pytest.mark.slow
def test_counts_survive_a_change_of_torchs_sharing_strategy(tmp_path, extract):
    CutSet.from_cuts(extract()).to_file(tmp_path / "cuts.jsonl")
    assert python(SHARING, tmp_path / "cuts.jsonl").stdout.split()[-1] == str(3 * (1 + 2 + 3))


TRAINING = """
import json, pathlib, sys
sys.path.insert(0, sys.argv[1])
import train_example as example
from tests.support.archives import flip

folder = pathlib.Path(sys.argv[2])
example.prepare(folder)
module = example.AsrDataModule(folder, workers=2, start_method=sys.argv[3])
loader, model, epochs = module.train_dataloader(), example.TinyModel(), []
for epoch in range(2):
    epochs.append([sorted(example.train_epoch(model, loader, 0)[1]), module.input_strategy.counts()])
    if epoch == 0:
        for offset in range(5000, (folder / "speech-0.lcs").stat().st_size, 50000):
            flip(folder / "speech-0.lcs", offset)
        (folder / "speech-1.lcs").unlink()
print(json.dumps(epochs))
"""


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_training_survives_a_damaged_and_a_deleted_archive(tmp_path, start_method):
    import json

    done = python(TRAINING, ROOT / "scripts", tmp_path, start_method)
    (shapes, before), (shapes_after, after) = json.loads(done.stdout.splitlines()[-1])
    assert shapes == shapes_after and len(shapes) > 3
    assert before["stored"] == sum(before.values()) > 24
    assert after["damaged"] > 0 and after["missing"] == 8 and after["stored"] > before["stored"]
    assert "falls back to its audio" in done.stderr
