"""The settings that are saved beside the archives, and who relies on them."""

import contextlib
import functools
import logging
import shutil
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Fbank, FbankConfig, Mfcc, MfccConfig
from lhotse.dataset import K2SpeechRecognitionDataset

from lhotse_chunkstore import ExtractionError, FeaturesUnavailableError, PrecomputedWithFallback
from lhotse_chunkstore.features.settings import ExtractorSettings

from ...support.archives import damage
from ...support.cuts import audio_cuts
from ...support.data import assert_same_bits
from ...support.manifests import lines
from .results import assert_extracted, output

#: A manifest records neither setting, so no guess reproduces them.
UNUSUAL = FbankConfig(low_freq=300, preemph_coeff=0.5)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"extractor": Fbank(UNUSUAL)}),
        ({}, {"tick_power": -9}),
        ({}, {"codec": "rice"}),
        ({"extractor": Mfcc()}, {"extractor": Mfcc(MfccConfig(cepstral_lifter=10))}),
    ],
)
def test_other_settings_never_reuse_arrays(tmp_path, run, cuts, first, second):
    run(**first)
    before, values = lines(tmp_path / "out.jsonl"), output(tmp_path)[0].load_features()
    assert run(**second).extracted == len(cuts)
    assert not np.array_equal(output(tmp_path)[0].load_features(), values)
    assert run(**first).extracted == 0 and lines(tmp_path / "out.jsonl") == before
    assert_same_bits(output(tmp_path)[0].load_features(), values)


class Then(Fbank):
    def __init__(self, then):
        super().__init__()
        self.then = then

    def extract(self, samples, sampling_rate):
        return self.then(super().extract(samples, sampling_rate))


class Shift:
    def __init__(self, amount):
        self.state = SimpleNamespace(amount=amount, labels={"a", "b"}, log=logging.getLogger(__name__))

    def __call__(self, values):
        return values + self.state.amount


def with_a_changed_layer(amount):
    extractor = Fbank()
    extractor.extractor.wav2win.preemph_coeff = 0.97 / amount
    return extractor


@pytest.mark.parametrize(
    "make",
    [
        lambda amount: Then(Shift(amount)),
        lambda amount: Then(Shift(amount).__call__),
        lambda amount: Then(functools.partial(np.add, amount)),
        lambda amount: Then(lambda values: values + amount),
        lambda amount: Then((lambda values: values + 1, lambda values: values + 2)[amount - 1]),
        lambda amount: Then((np.abs, np.negative, np.sin)[amount]),
        with_a_changed_layer,
    ],
)
def test_arrays_are_reused_only_if_the_object_still_gives_them(tmp_path, run, cuts, make):
    for amount, extracted in (1, [1]), (1, [0]), (2, [1]), (2, [0]), (1, [0, 1]):
        assert run(cuts[:1], extractor=make(amount), codec="lossless").extracted in extracted
        assert_same_bits(output(tmp_path)[0].load_features(), cuts[0].compute_features(make(amount)))


def test_edited_code_is_noticed_and_unused_state_is_not(tmp_path, run, cuts, monkeypatch):
    def make():
        extractor = Then(np.abs)
        extractor.unused = torch.nn.Linear(4, 4)
        return extractor

    assert (run(extractor=make()).extracted, run(extractor=make()).reused) == (6, 6)
    monkeypatch.setattr(Then, "extract", lambda *given: Fbank.extract(*given) + 0.05)
    assert run(extractor=make()).extracted == 6
    assert_extracted(cuts, tmp_path, make())


def test_each_earlier_run_answers_for_its_own_arrays(tmp_path, run, cuts):
    run(cuts[:3], extractor=Then(np.abs))
    run(cuts[3:], extractor=Then(np.negative))
    report = run(cuts, extractor=Then(np.abs))
    assert (report.reused, report.extracted) == (3, 3)
    assert_extracted(cuts, tmp_path, Then(np.abs))


def test_silence_is_no_sample(tmp_path, run, cuts):
    soundfile.write(cuts[0].recording.sources[0].source, np.zeros(cuts[0].num_samples), 16000)
    run(cuts, extractor=Then(lambda values: values))
    capped = Then(lambda values: np.minimum(values, -3))
    run(extractor=capped)
    assert_extracted(cuts, tmp_path, capped)


def test_an_extractor_with_dither_resumes(run, cuts):
    assert [run(extractor=Fbank(FbankConfig(dither=0.01))).reused for _ in range(2)] == [0, 6]


def test_without_audio_only_lhotses_own_extractors_are_believed(tmp_path, run, cuts):
    run(), run(extractor=Then(np.abs))
    shutil.rmtree(tmp_path / "audio")
    assert run().reused == 6
    with pytest.raises(ExtractionError, match="cannot be checked"):
        run(extractor=Then(np.abs))


def test_a_custom_extraction_of_0_2_0_resumes_and_its_id_still_leads_to_its_settings(tmp_path, run, cuts, monkeypatch):
    as_now = ExtractorSettings.of

    def as_released(extractor, is_as_built=True):
        fields = as_now(extractor, is_as_built).fields()
        return ExtractorSettings.from_fields(fields | {"custom_extractor": "Fbank 0123456789abcdef"})

    with monkeypatch.context() as patch:
        patch.setattr(ExtractorSettings, "of_users", lambda extractor, rate: as_released(extractor))
        run(extractor=Fbank(UNUSUAL))
    with contextlib.closing(sqlite3.connect(next(tmp_path.glob("new/.*.sqlite")))) as journal:
        journal.execute("PRAGMA user_version = 3")
    first, second, *_ = before = output(tmp_path)
    damage(first.features.storage_path, first.features.storage_key)
    features = PrecomputedWithFallback()(CutSet.from_cuts(before))[0][0, : first.num_frames]
    assert np.allclose(features, cuts[0].compute_features(Fbank(UNUSUAL)), atol=1e-4)
    monkeypatch.setattr(ExtractorSettings, "of_users", lambda extractor, rate: as_now(extractor, False))
    assert run(extractor=Fbank(UNUSUAL)).reused == 5 and output(tmp_path)[1].features == second.features


def test_a_config_that_was_changed_too_late_is_not_believed(tmp_path, run, cuts):
    late = Fbank()
    late.config.low_freq = 300  # its filters are built already
    run(extractor=late)
    for archive in (tmp_path / "new").glob("*.lcs"):
        archive.unlink()
    with pytest.raises(FeaturesUnavailableError, match="guess is unproven"):
        PrecomputedWithFallback()(CutSet.from_cuts(output(tmp_path)))
    run(extractor=late)
    right = Fbank(FbankConfig(low_freq=300))
    assert run(extractor=right).extracted == len(cuts)
    assert_extracted(cuts, tmp_path, right)


def test_the_name_of_saved_settings_never_changes():
    """Archives hold it in their names."""
    assert ExtractorSettings.from_fields({"feature_type": "kaldi-fbank", "num_filters": 80}).id == "x68b27d66c5"


def test_the_fallback_uses_the_saved_settings(tmp_path, run, cuts):
    run(extractor=Fbank(UNUSUAL))
    for archive in (tmp_path / "new").glob("*.lcs"):
        archive.unlink()
    strategy = PrecomputedWithFallback()
    features, _ = strategy(CutSet.from_cuts(output(tmp_path)[:1]))
    assert np.allclose(features[0], cuts[0].compute_features(Fbank(UNUSUAL)), atol=1e-4)
    assert strategy.counts()["missing"] == 1


def test_a_cut_without_features_gets_the_settings_of_its_batch(tmp_path, run, cuts):
    run(extractor=Fbank(UNUSUAL))
    faster = cuts[1].perturb_speed(1.1)
    features, lengths = PrecomputedWithFallback()(CutSet.from_cuts([output(tmp_path)[0], faster]))
    assert np.allclose(features[1, : lengths[1]], faster.compute_features(Fbank(UNUSUAL)), atol=1e-4)


def test_edited_settings_are_not_believed(tmp_path, run, cuts):
    run()
    (saved,) = (tmp_path / "new").glob("*.yaml")
    saved.write_text(saved.read_text().replace("low_freq: 20.0", "low_freq: 900.0"))
    next((tmp_path / "new").glob("*.lcs")).unlink()
    features, _ = PrecomputedWithFallback()(CutSet.from_cuts(output(tmp_path)[:1]))
    assert np.allclose(features[0], cuts[0].compute_features(Fbank()), atol=1e-4)


@pytest.mark.parametrize(
    ("extractor", "rate"),
    [(None, 16000), (None, 22050), (Fbank(), 16000), ("kaldi-mfcc", 8000), (Fbank(FbankConfig(num_filters=40)), 16000)],
)
def test_default_settings_are_known_by_their_id_when_the_folder_is_lost(tmp_path, run, extractor, rate):
    run(audio_cuts(tmp_path / "audio", 1, rate=rate), extractor=extractor, codec="lossless")
    (cut,) = output(tmp_path)
    values = cut.load_features()
    shutil.rmtree(tmp_path / "new")
    features, _ = PrecomputedWithFallback()(CutSet.from_cuts([cut]))
    assert np.allclose(features[0], values, atol=1e-3)
    run([cut], missing_only=True)
    assert_same_bits(output(tmp_path)[0].load_features(), values)


def test_other_settings_are_not_guessed_when_the_folder_is_lost(tmp_path, run, cuts):
    run(extractor=Fbank(UNUSUAL))
    lost = CutSet.from_cuts(output(tmp_path))
    shutil.rmtree(tmp_path / "new")
    with pytest.raises(FeaturesUnavailableError, match=r"extractor-x\w+.yaml, and a guess is unproven"):
        PrecomputedWithFallback()(lost)
    assert len(PrecomputedWithFallback(Fbank(UNUSUAL))(lost)[0]) == len(cuts)
    for wrong in None, Fbank():
        with pytest.raises(ExtractionError, match=r"not known to be that of extractor-x\w+.yaml"):
            run(lost, missing_only=True, extractor=wrong)
    assert len(run(missing_only=True, extractor=Fbank(UNUSUAL)).notes) == 1
    assert_extracted(cuts, tmp_path, Fbank(UNUSUAL))


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_workers_of_a_later_epoch_remember_the_settings(tmp_path, run, cuts, start):
    run(extractor=Fbank(UNUSUAL))
    strategy = PrecomputedWithFallback()
    loader = torch.utils.data.DataLoader(
        K2SpeechRecognitionDataset(input_strategy=strategy),
        sampler=[CutSet.from_cuts(output(tmp_path))],
        batch_size=None,
        num_workers=1,
        multiprocessing_context=start,
    )
    (first,) = loader
    shutil.rmtree(tmp_path / "new")
    (second,) = loader
    assert strategy.counts()["stored"] == strategy.counts()["missing"] == len(cuts)
    assert (first["inputs"] - second["inputs"]).abs().max() < 0.017


def test_an_edit_that_changes_only_the_last_frame_is_noticed(run, cuts):
    def then(amount):
        return Then(lambda values: np.vstack([values[:-1], values[-1:] + amount]))

    assert [run(cuts[:1], extractor=then(amount), codec="lilcom").extracted for amount in (0, 0, 1)] == [1, 0, 1]
