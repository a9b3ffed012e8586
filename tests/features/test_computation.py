"""The values that the fallback computes from audio."""

import numpy as np
import pytest
import torch
from lhotse import CutSet, Fbank, FbankConfig, Features, LogSpectrogram, Mfcc, MonoCut
from lhotse.dataset import PrecomputedFeatures
from lhotse.utils import fastcopy

from lhotse_chunkstore import (
    FeaturesUnavailableError,
    LosslessChunkStoreWriter,
    PrecomputedWithFallback,
    migrate,
)

from ..loader.batches import batch, counted, lost
from ..support.cuts import audio_cuts
from ..support.data import assert_near_lhotses
from ..support.manifests import cli, save


class Normalised(Fbank):
    """Each frame depends on all the others, as in Whisper's features."""

    name = "normalised"

    def extract(self, samples, sampling_rate):
        values = super().extract(samples, sampling_rate)
        return values - values.mean(axis=0)


@pytest.mark.parametrize("which", [0, 1])
def test_a_recomputed_track_is_mixed_like_a_stored_one(extract, which):
    tracks = extract(count=2, writer=LosslessChunkStoreWriter)
    expected = batch(PrecomputedFeatures(), tracks[0].mix(tracks[1], 0.25, snr=10))[0]
    for spoil in (MonoCut.drop_features, lost):
        speech, noise = (spoil(track) if i == which else track for i, track in enumerate(tracks))
        strategy = PrecomputedWithFallback()
        torch.testing.assert_close(batch(strategy, speech.mix(noise, 0.25, snr=10))[0], expected, rtol=0, atol=1e-3)
        assert strategy.counts()["stored"] == 1


def test_a_transform_of_the_whole_mix_is_computed_from_the_mixed_audio(extract):
    from lhotse.augmentation import Volume

    a, b, long = extract(count=2) + extract("long", 1, seconds=(4, 5), seed=1)
    cut, strategy = (
        fastcopy(a.mix(b, snr=10), transforms=[Volume(4).to_dict()]),
        PrecomputedWithFallback(recompute_stale=False),
    )
    features, lengths = batch(strategy, cut, long)
    assert_near_lhotses(features[0, : lengths[0]], cut.compute_features(Fbank()))
    assert counted(strategy) == {"stored": 1, "stale": 1}


@pytest.mark.parametrize(
    ("make", "rate"),
    [(lambda: Fbank(FbankConfig(num_filters=40, frame_shift=0.02, sampling_rate=8000)), 8000), (Mfcc, 16000)],
)
def test_the_extractor_is_built_from_the_manifest(extract, make, rate):
    (cut,) = extract(count=1, extractor=make(), rate=rate, writer=LosslessChunkStoreWriter, seconds=(3, 3))
    assert np.array_equal(batch(PrecomputedWithFallback(), lost(cut), cut.with_id("intact"))[0][0], cut.load_features())


def test_with_nothing_to_go_by_it_is_80_bin_fbank_at_the_cuts_rate(tmp_path):
    (cut,) = audio_cuts(tmp_path, 1, rate=8000)
    expected = cut.compute_features(Fbank(FbankConfig(sampling_rate=8000)))
    assert_near_lhotses(batch(PrecomputedWithFallback(), cut)[0][0], expected)


@pytest.mark.parametrize(
    ("make", "exact"), [(Fbank, True), (Mfcc, True), (LogSpectrogram, True), (Normalised, True), (Fbank, False)]
)
def test_a_trimmed_cut_is_computed_on_the_stored_frames(tmp_path, make, exact):
    """Also when the features start inside the recording, and with audio that is resampled as it is read."""
    (whole,) = audio_cuts(tmp_path, 1, seconds=(4, 4))
    whole = (whole if exact else whole.perturb_speed(1.1)).truncate(offset=0.3337, duration=3.1234)
    with LosslessChunkStoreWriter(tmp_path / "feats") as writer:
        whole = whole.compute_and_store_features(make(), writer)
    rng, strategy = np.random.default_rng(0), PrecomputedWithFallback(make())
    spans = [(0, 1), (0.004, 0.5), (2.5, None), (3.1, None), *rng.uniform(0.02, 1.5, (12, 2)).round(4)]
    for offset, duration in spans:
        cut = whole.truncate(offset=offset, duration=duration)
        np.testing.assert_allclose(batch(strategy, lost(cut))[0][0], cut.load_features(), rtol=0, atol=2e-3)


def test_a_window_of_a_long_recording_reads_little_audio(extract):
    class Measuring(Fbank):
        def extract(self, samples, sampling_rate):
            lengths.append(samples.shape[-1] / sampling_rate)
            return super().extract(samples, sampling_rate)

    lengths, (cut,) = [], extract(count=1, seconds=(30, 30))
    batch(PrecomputedWithFallback(Measuring()), lost(cut.truncate(offset=12.345, duration=2)))
    assert len(lengths) == 1 and 2 < lengths[0] < 3


def test_an_old_manifests_shift_that_is_not_whole_samples(tmp_path):
    (cut,) = audio_cuts(tmp_path, 1, seconds=(2, 2), rate=22050)
    expected = cut.compute_features(Fbank(FbankConfig(sampling_rate=22050)))
    np.save(tmp_path / "a.npy", expected)
    cut.features = Features("kaldi-fbank", 200, 80, 0.01, 22050, 0, 2, "numpy_files", str(tmp_path), "a.npy")
    assert np.array_equal(batch(PrecomputedWithFallback(), lost(cut), cut.with_id("intact"))[0][0], expected)


@pytest.mark.parametrize("sliver", [0.001, 0.005, 0.008, 0.014, 0.016])
def test_a_sliver_of_a_track(extract, sliver):
    a, b = extract(count=2)
    stored, gone = (
        x.append(y).truncate(offset=a.duration - sliver, duration=0.5) for x, y in [(a, b), (lost(a), lost(b))]
    )
    features, expected = batch(PrecomputedWithFallback(Fbank()), gone)[0], batch(PrecomputedFeatures(), stored)[0]
    assert features.shape == expected.shape and (features - expected)[0, 3:-3].abs().max() < 0.02
    assert features.isfinite().all()


def test_a_rate_at_which_10_ms_is_not_whole_samples(tmp_path):
    long, short = (audio_cuts(tmp_path, 1, seconds=(n, n), rate=22050, seed=n)[0] for n in (11, 4))
    features, lengths = batch(PrecomputedWithFallback(), long, short.append(short))
    assert_near_lhotses(features[0], long.compute_features(Fbank(FbankConfig(sampling_rate=22050))))
    assert lengths.tolist() == [1103, 802]


def test_random_speeds_do_not_fill_lhotses_cache_of_resamplers(tmp_path, monkeypatch):
    from lhotse.augmentation import torchaudio as resampling

    monkeypatch.setattr(resampling, "_precompiled_resamplers", {})
    (cut,) = audio_cuts(tmp_path, 1, seconds=(0.3, 0.3))
    batch(PrecomputedWithFallback(), *(cut.perturb_speed(1 + step / 100) for step in range(1, 25)))
    assert len(resampling._precompiled_resamplers) == 16


class LikeWhisper(Fbank):
    """Its floor depends on the loudest frame of all."""

    name = "whisper-fbank"

    def extract(self, samples, sampling_rate):
        values = super().extract(samples, sampling_rate)
        return np.maximum(values, values.max() - 5)


def test_a_window_of_features_that_depend_on_distant_audio_is_the_same_or_refused(extract, tune):
    (whole,) = extract(count=1, seconds=(4, 4), extractor=LikeWhisper(), writer=LosslessChunkStoreWriter)
    window = whole.truncate(offset=1.234, duration=0.1)
    assert np.array_equal(batch(PrecomputedWithFallback(LikeWhisper()), lost(window))[0][0], window.load_features())
    tune(longest_whole_span_seconds=3)
    with pytest.raises(FeaturesUnavailableError, match=f"{window.id}.*window of 4 s.*distant audio"):
        batch(PrecomputedWithFallback(LikeWhisper()), lost(window))


@pytest.mark.parametrize("make", [Fbank, LikeWhisper])
@pytest.mark.parametrize("margin", [None, 0])
def test_a_trimmed_span_is_the_same_to_its_ends(tmp_path, extract, make, margin):
    (whole,) = extract(count=1, seconds=(4, 4), extractor=make(), writer=LosslessChunkStoreWriter)
    manifest = save(tmp_path / "in.jsonl", [whole.truncate(offset=1.234, duration=1.004)])
    migrate(manifest, tmp_path / "out.jsonl", tmp_path / "new", trim=True, margin=margin, progress=False)
    (cut,) = CutSet.from_file(tmp_path / "out.jsonl")
    assert cut.features.num_frames < 115
    assert bool(cut.custom) == (make is LikeWhisper or margin == 0)
    for window in (cut, cut.truncate(offset=0.3027, duration=0.5)):
        features = batch(PrecomputedWithFallback(make()), lost(window))[0][0]
        np.testing.assert_allclose(features, window.load_features(), rtol=0, atol=2e-3)
    if cut.custom:
        shorter = fastcopy(cut, recording=fastcopy(cut.recording, duration=3.0))
        with pytest.raises(FeaturesUnavailableError, match="were trimmed"):
            batch(PrecomputedWithFallback(make()), lost(shorter))


def test_a_segment_from_shar_is_never_computed_from_the_wrong_audio(tmp_path, extract):
    whole, other = extract(count=2, seconds=(3, 3))
    (tmp_path / "shar").mkdir()
    cuts = CutSet.from_cuts([whole, other.truncate(offset=1, duration=1)])
    cuts.to_shar(tmp_path / "shar", fields={"features": "numpy"}, warn_unused_fields=False)
    migrate(tmp_path / "shar", tmp_path / "out.jsonl", tmp_path / "new", progress=False)
    from_shar = list(CutSet.from_shar(in_dir=tmp_path / "shar"))
    placeholders = list(CutSet.from_file(tmp_path / "shar/cuts.000000.jsonl.gz"))
    migrated = list(CutSet.from_file(tmp_path / "out.jsonl"))
    without = [cut.drop_features() for cut in (*from_shar, *migrated)]
    for whole, segment in (map(lost, migrated), placeholders, without[:2], without[2:]):
        assert_near_lhotses(batch(PrecomputedWithFallback(Fbank()), whole)[0][0], whole.compute_features(Fbank()))
        with pytest.raises(FeaturesUnavailableError, match=f"{segment.id}.*comes from Shar"):
            batch(PrecomputedWithFallback(Fbank()), segment)
    cli("extract", tmp_path / "out.jsonl", tmp_path / "again.jsonl", tmp_path / "again", status=2)
