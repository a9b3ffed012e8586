"""The settings that are saved beside the archives, and who relies on them."""

import functools
import logging
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lhotse import CutSet, Fbank, FbankConfig, Mfcc, MfccConfig
from lhotse.dataset import K2SpeechRecognitionDataset

from lhotse_chunkstore import ExtractionError, FeaturesUnavailableError, PrecomputedWithFallback
from lhotse_chunkstore.features.settings import ExtractorSettings

from ..support.cuts import audio_cuts
from ..support.data import assert_same_bits
from ..support.manifests import lines
from .results import Probe, assert_extracted, output

#: A manifest records neither setting, so no guess reproduces them.
UNUSUAL = FbankConfig(low_freq=300, preemph_coeff=0.5)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"extractor": Fbank(UNUSUAL)}),
        ({}, {"tick_power": -9}),
        ({}, {"codec": "rice"}),
        ({"extractor": Mfcc()}, {"extractor": Mfcc(MfccConfig(cepstral_lifter=10))}),
        ({"extractor": Probe(gain=1.0)}, {"extractor": Probe(gain=2.0)}),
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
def test_an_objects_state_counts_among_its_settings(tmp_path, run, cuts, make):
    for amount, extracted in (1, 1), (2, 1), (1, 0), (2, 0):
        assert run(cuts[:1], extractor=make(amount), codec="lossless").extracted == extracted
        assert_same_bits(output(tmp_path)[0].load_features(), cuts[0].compute_features(make(amount)))


def test_a_config_that_was_changed_too_late_is_not_believed(tmp_path, run, cuts):
    late = Fbank()
    late.config.low_freq = 300  # its filters are built already
    run(extractor=late)
    for archive in (tmp_path / "new").glob("*.lcs"):
        archive.unlink()
    with pytest.raises(FeaturesUnavailableError, match="cannot be built from them"):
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
def test_default_settings_are_known_by_their_id_when_the_folder_is_lost(tmp_path, run, extractor, rate, caplog):
    run(audio_cuts(tmp_path / "audio", 1, rate=rate), extractor=extractor, codec="lossless")
    (cut,) = output(tmp_path)
    values = cut.load_features()
    shutil.rmtree(tmp_path / "new")
    features, _ = PrecomputedWithFallback()(CutSet.from_cuts([cut]))
    assert np.allclose(features[0], values, atol=1e-3) and "unproven" not in caplog.text
    run([cut], missing_only=True)
    assert_same_bits(output(tmp_path)[0].load_features(), values)


def test_other_settings_are_not_guessed_when_the_folder_is_lost(tmp_path, run, cuts):
    run(extractor=Fbank(UNUSUAL))
    lost = CutSet.from_cuts(output(tmp_path))
    shutil.rmtree(tmp_path / "new")
    with pytest.raises(FeaturesUnavailableError, match=r"not the defaults, and extractor-x\w+.yaml is lost"):
        PrecomputedWithFallback()(lost)
    assert len(PrecomputedWithFallback(Fbank(UNUSUAL))(lost)[0]) == len(cuts)
    for wrong in None, Fbank():
        with pytest.raises(ExtractionError, match="made with other settings"):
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
