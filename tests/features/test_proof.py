"""What the fallback computes is what was stored, or it is refused."""

import contextlib
import functools
import os

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Fbank, FbankConfig, Mfcc, MfccConfig, Recording, Spectrogram, SpectrogramConfig
from lhotse.features.io import get_writer
from lhotse.utils import fastcopy

import lhotse_chunkstore
from lhotse_chunkstore import FeaturesUnavailableError, LosslessChunkStoreWriter, PrecomputedWithFallback

from ..loader.batches import batch, broken, counted, lost
from ..support.cuts import audio_cuts
from ..support.data import assert_near_lhotses, shared


def fbank(**options):
    return Fbank(FbankConfig(**options))


def mfcc_80():
    return Mfcc(MfccConfig(num_ceps=80, num_filters=80))


def retyped(cut, name):
    return fastcopy(cut, features=fastcopy(cut.features, type=name))


class KaldiScale(Fbank):
    def extract(self, samples, sampling_rate):
        return super().extract(samples * 32768, sampling_rate)


class Counting(Fbank):
    calls = 0

    def extract(self, samples, sampling_rate):
        self.calls += 1
        return super().extract(samples, sampling_rate)


@pytest.fixture(params=["made", "real"])
def audio(request, tmp_path):
    if request.param == "made":
        return audio_cuts(tmp_path, 3, seconds=(2, 3))
    return CutSet.from_cuts(Recording.from_file(path).to_cut() for path in sorted(shared("speech").glob("*.flac"))[:3])


def store(audio, path, extractor, backend="chunkstore", **options):
    with get_writer(backend)(path, **options) as writer:
        return [cut.compute_and_store_features(extractor, writer) for cut in audio]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (KaldiScale, "80 of 80 bins its values are typically 20.8 lower"),
        (functools.partial(fbank, high_freq=-2000), "bins its values"),
        (functools.partial(fbank, high_freq=0), "bins its values"),
        (functools.partial(fbank, window_type="hanning"), "higher"),
        (functools.partial(fbank, window_type="hamming"), "bins its values"),
        (functools.partial(fbank, preemph_coeff=0.9), "bins its values"),
        (lambda: Spectrogram(SpectrogramConfig(use_fft_mag=True)), "bins its values"),
    ],
)
def test_a_wrong_setting_is_silent_until_the_fallback_is_needed(tmp_path, audio, caplog, make, difference):
    cuts, strategy = store(audio, tmp_path / "feats", make()), PrecomputedWithFallback(fault_tolerant=True)
    for _ in range(2):
        features, lengths, _ = batch(strategy, *cuts)
        assert np.array_equal(features[0, : lengths[0]], cuts[0].load_features())
    assert not caplog.messages
    for needy in (lost(cuts[0]), cuts[0].drop_features()):
        with pytest.raises(FeaturesUnavailableError, match=f"{needy.id}.*{difference}.*Pass the extractor"):
            batch(strategy, needy)
        with pytest.raises(FeaturesUnavailableError, match=difference):
            batch(PrecomputedWithFallback(), needy, cuts[1])
    assert counted(strategy) == {"stored": 6}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "options", "stored_dither", "given_dither"),
    [
        ("chunkstore", {}, 0, None),
        ("chunkstore", {"tick_power": -1}, 0, None),
        ("lilcom_chunky", {"tick_power": -1}, 0, None),
        ("kaldiio", {}, 0, None),
        ("numpy_files", {}, 1 / 32768, 1 / 32768),
        ("chunkstore", {}, 0.01, 0.01),
    ],
)
def test_ticks_compression_and_dither_are_allowed_for(
    tmp_path, audio, caplog, backend, options, stored_dither, given_dither
):
    torch.manual_seed(0)
    cuts = store(audio, tmp_path / "feats", fbank(dither=stored_dither), backend, **options)
    strategy, state = PrecomputedWithFallback(given_dither and fbank(dither=given_dither)), torch.get_rng_state()
    batch(strategy, *cuts)
    assert not caplog.messages and torch.equal(torch.get_rng_state(), state)
    batch(strategy, lost(cuts[0]))
    assert "falls back" in caplog.text


def test_features_extracted_in_batches_prove_it(tmp_path, audio, caplog):
    cuts = audio.compute_and_store_features_batch(
        Fbank(), tmp_path / "feats", num_workers=0, collate=True, storage_type=LosslessChunkStoreWriter
    )
    for cut in cuts:
        batch(PrecomputedWithFallback(), cut, fastcopy(lost(cut), id="lost"))
    assert "falls back" in caplog.text


def test_it_costs_one_extraction_however_many_batches_follow(extract):
    cuts, extractor = extract(), Counting()
    strategy = PrecomputedWithFallback(extractor)
    for _ in range(20):
        batch(strategy, *cuts)
    assert extractor.calls == 1


def test_a_guess_is_refused_until_it_is_proven(extract):
    cuts, strategy = extract(seconds=(2, 2)), PrecomputedWithFallback()
    for needy in (lost(cuts[0]), cuts[0].drop_features()):
        with pytest.raises(FeaturesUnavailableError, match="guess is unproven.*Pass the extractor"):
            batch(strategy, needy, fastcopy(cuts[1], recording=None))
    batch(strategy, cuts[1])
    assert_near_lhotses(batch(strategy, lost(cuts[0]))[0][0], cuts[0].compute_features(Fbank()))


def test_short_cuts_prove_it_together_and_not_alone(extract):
    needy, *short = extract(count=4, seconds=(0.5, 0.5))
    with pytest.raises(FeaturesUnavailableError, match="unproven"):
        batch(PrecomputedWithFallback(), lost(needy), *short[:2])
    assert len(batch(PrecomputedWithFallback(), lost(needy), *short)[0]) == 4


def test_a_refusal_names_the_track_and_the_file_that_is_lost(extract):
    speech, noise = extract(count=2, seconds=(0.5, 0.5))
    noise = lost(noise)
    with pytest.raises(FeaturesUnavailableError, match="cannot reproduce") as refusal:
        batch(PrecomputedWithFallback(), speech.mix(noise, snr=10))
    assert f"track {noise.id!r}" in str(refusal.value) and noise.features.storage_path in str(refusal.value)


@pytest.mark.slow
def test_any_second_of_real_speech_tells_hamming_from_povey(tmp_path):
    speech = [Recording.from_file(path).to_cut() for path in sorted(shared("speech").glob("*.flac"))]
    for cut in store(speech, tmp_path / "feats", fbank(window_type="hamming")):
        with pytest.raises(FeaturesUnavailableError, match="cannot reproduce"):
            batch(PrecomputedWithFallback(), lost(cut), cut.truncate(offset=0.3, duration=1.1))


@pytest.mark.parametrize(
    ("proven", "needy", "is_covered"),
    [
        ("train/feats-0", "train/feats-12", True),
        ("xl_00000001", "xl_00000734", True),
        ("feats-0123456789ab", "feats-fedcba987654", True),
        ("train/feats-0", "musan/feats-0", False),
        ("feats_train", "feats_musan", False),
        ("feats_cv7", "feats_cv8", False),
        ("migrated-0a1b2c3d-0", "migrated-4a5b6c7d-0", False),
    ],
)
def test_a_proof_covers_only_neighbours(extract, proven, needy, is_covered):
    (intact,), (cut,) = extract(proven, 1, seconds=(2, 2)), extract(needy, 1, seed=1)
    os.remove(cut.features.storage_path)
    with contextlib.nullcontext() if is_covered else pytest.raises(FeaturesUnavailableError, match="unproven"):
        assert len(batch(PrecomputedWithFallback(), intact, cut)[0]) == 2


def test_a_lost_arrays_own_file_outweighs_its_neighbours(extract):
    usual, other = extract("feats-0", seconds=(2, 2)), extract("feats-1", seed=1, extractor=fbank(high_freq=0))
    strategy = PrecomputedWithFallback()
    batch(strategy, *usual)
    with pytest.raises(FeaturesUnavailableError, match="bins its values"):
        batch(strategy, broken(other[0]), other[1], usual[1])
    assert len(batch(strategy, broken(usual[0]))[0]) == 1


def test_past_the_first_groups_tracks_are_kept_for_when_they_are_needed(extract, tune):
    tune(groups_in_advance=0)
    cuts, strategy = extract(seconds=(2, 2)), PrecomputedWithFallback()
    batch(strategy, cuts[0])
    assert len(batch(strategy, lost(cuts[1]))[0]) == 1


@pytest.mark.parametrize("make", [Fbank, functools.partial(fbank, high_freq=0), lambda: fbank(num_filters=40), mfcc_80])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_default_that_stored_features_contradict_stops_the_job(tmp_path, extract, make, is_saved):
    cuts, strategy = extract(extractor=make()), PrecomputedWithFallback()
    if is_saved:
        lhotse_chunkstore.extract(cuts, tmp_path / "out.jsonl", tmp_path / "new", extractor=make(), progress=False)
        cuts = [fastcopy(cut, recording=None) for cut in CutSet.from_file(tmp_path / "out.jsonl")]
    batch(strategy, *audio_cuts(tmp_path, 1, seed=9))
    with contextlib.nullcontext() if make is Fbank else pytest.raises(FeaturesUnavailableError, match="was wrong"):
        assert len(batch(strategy, *cuts)[0]) == 3


def test_silence_proves_nothing(tmp_path, caplog):
    soundfile.write(tmp_path / "quiet.wav", np.zeros(16000), 16000)
    quiet = Recording.from_file(tmp_path / "quiet.wav").to_cut()
    quiet, loud = store([quiet, *audio_cuts(tmp_path, 1)], tmp_path / "feats", KaldiScale())
    strategy = PrecomputedWithFallback()
    with pytest.raises(FeaturesUnavailableError, match="unproven"):
        batch(strategy, quiet, lost(loud))
    with pytest.raises(FeaturesUnavailableError, match="20.8 lower"):
        batch(strategy, loud, lost(quiet))


def test_one_cut_whose_audio_was_replaced_is_outvoted(extract, caplog):
    cuts = extract()
    path = cuts[0].recording.sources[0].source
    soundfile.write(path, soundfile.read(path)[0] / 4, 16000)
    batch(PrecomputedWithFallback(), *cuts)
    assert not caplog.messages
    strategy = PrecomputedWithFallback()
    batch(strategy, cuts[0])
    with pytest.raises(FeaturesUnavailableError, match=f"for cut '{cuts[0].id}'"):
        batch(strategy, cuts[0], lost(cuts[1]))
    assert len(batch(strategy, *cuts[1:], lost(cuts[0]))[0]) == 3


@pytest.mark.parametrize("make", [Fbank, KaldiScale, functools.partial(fbank, high_freq=-2000)])
def test_cuts_that_were_trimmed_between_frames_and_moved_to_memory(tmp_path, audio, caplog, make):
    cuts = [cut.truncate(offset=0.2345, duration=1.7).move_to_memory() for cut in store(audio, tmp_path / "f", make())]
    with contextlib.nullcontext() if make is Fbank else pytest.raises(FeaturesUnavailableError, match="bins"):
        assert len(batch(PrecomputedWithFallback(), *cuts[1:], cuts[0].drop_features())[0]) == 3


def test_audio_out_of_reach_is_seldom_tried_and_stops_nothing(extract, caplog, monkeypatch):
    *unreachable, reachable, needy = extract(count=8, extractor=KaldiScale())
    for cut in unreachable:
        os.remove(cut.recording.sources[0].source)
    loads, load = [], Recording.load_audio
    monkeypatch.setattr(Recording, "load_audio", lambda *given, **named: loads.append(1) or load(*given, **named))
    strategy = PrecomputedWithFallback()
    for _ in range(100):
        batch(strategy, *unreachable)
    assert len(loads) == 3 * 7 and not caplog.messages
    with pytest.raises(FeaturesUnavailableError, match="20.8 lower"):
        batch(strategy, lost(needy), *unreachable, reachable)


def test_an_extractor_that_cannot_run_stops_no_run_that_needs_none(extract):
    class NeedsGpu(Fbank):
        def extract(self, *_):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    strategy = PrecomputedWithFallback(NeedsGpu())
    batch(strategy, *extract())
    assert counted(strategy) == {"stored": 3}


def test_each_backend_answers_for_its_own_features(extract, caplog):
    imported = extract("kaldi", 2, get_writer("numpy_files"), KaldiScale())
    own, strategy = extract("own", 2, seed=1), PrecomputedWithFallback()
    with pytest.raises(FeaturesUnavailableError, match="unproven"):
        batch(strategy, own[0], lost(imported[1]))
    batch(strategy, imported[0], own[0], lost(own[1]))
    with pytest.raises(FeaturesUnavailableError, match="20.8 lower"):
        batch(strategy, lost(imported[1]))


@pytest.mark.parametrize(
    ("given", "name", "reason"),
    [(Fbank, "whisper-fbank", "type is 'kaldi-fbank', and theirs is 'whisper-fbank'"), (None, "ssl", "no extractor")],
)
def test_another_type_is_never_computed(extract, caplog, given, name, reason):
    cut, strategy = retyped(extract()[0], name), PrecomputedWithFallback(given and given())
    with pytest.raises(FeaturesUnavailableError, match=reason):
        batch(strategy, lost(cut))
    batch(strategy, cut)
    assert not caplog.messages
    with pytest.raises(FeaturesUnavailableError, match=reason):
        batch(strategy, cut.drop_features())


@pytest.mark.parametrize("name", ["fbank", "kaldifeat-fbank", "kaldi_native_io"])
def test_kaldi_fbanks_names_are_one_kind(extract, name):
    a, b, c = extract(writer=LosslessChunkStoreWriter)
    strategy = PrecomputedWithFallback(Fbank())
    features = batch(strategy, retyped(lost(a), name).mix(b, snr=10), retyped(c, name))[0]
    assert torch.equal(features, batch(strategy, a.mix(b, snr=10), c)[0])


@pytest.mark.parametrize("make", [mfcc_80, lambda: fbank(num_filters=40), lambda: fbank(frame_shift=0.02)])
def test_a_cut_with_no_features_follows_the_kind_that_was_seen(extract, make):
    a, b = extract(count=2, seconds=(3, 4), extractor=make(), writer=LosslessChunkStoreWriter)
    strategy = PrecomputedWithFallback()
    assert torch.equal(batch(strategy, b.drop_features(), a)[0], batch(strategy, b, a)[0])
    assert np.array_equal(batch(strategy, b.drop_features())[0][0], b.load_features())
    assert strategy.num_frames(b.drop_features()) == b.num_frames


def test_a_batch_of_two_stored_kinds_is_refused(extract):
    (a,), (b,) = extract("a", 1), extract("b", 1, extractor=mfcc_80(), seed=1)
    with pytest.raises(FeaturesUnavailableError, match=f"{a.id}.*kaldi-fbank.*{b.id}.*kaldi-mfcc.*one kind"):
        batch(PrecomputedWithFallback(), a, b)


def test_the_energy_column_counts_in_the_width(extract):
    extractor = fbank(use_energy=True)
    (cut,) = extract(count=1, extractor=extractor, writer=LosslessChunkStoreWriter)
    for each in (cut, lost(cut), cut.drop_features()):
        assert np.array_equal(batch(PrecomputedWithFallback(extractor), each)[0][0], cut.load_features())
