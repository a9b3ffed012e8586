"""Extraction under ``missing_only``: which features stay, and which extractor may compute the others."""

import json
import os
import shutil

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Fbank, FbankConfig, Mfcc, Recording
from lhotse.features.io import close_cached_file_handles, get_writer

from lhotse_chunkstore import ExtractionError, PrecomputedWithFallback, extract
from lhotse_chunkstore.backends.single_files import LilcomFiles

from ...support.archives import damage
from ...support.manifests import cli, lines, save
from .results import assert_extracted, output

UNUSUAL = FbankConfig(low_freq=300, preemph_coeff=0.5)


def stored(cuts, path, backend="chunkstore", extractor=None):
    with get_writer(backend)(path) as writer:
        return [cut.compute_and_store_features(extractor or Fbank(), writer) for cut in cuts]


def changed_lines(folder):
    pairs = zip(lines(folder / "in.jsonl"), lines(folder / "out.jsonl"), strict=True)
    return [position for position, (old, new) in enumerate(pairs) if old != new]


@pytest.mark.parametrize(
    "backend",
    ["chunkstore_rice", "lilcom_chunky", "lilcom_files", "lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_files"],
)
def test_only_absent_missing_and_damaged_features_are_computed(tmp_path, run, cuts, backend):
    parts = [stored(cuts[i : i + 1], tmp_path / f"old-{i}", backend)[0] for i in (0, 1)]
    files = [next(path for path in tmp_path.glob(f"old-{i}*")) for i in (0, 1)]
    gone, short = (next(each.rglob("*.*")) if each.is_dir() else each for each in files)
    gone.unlink()
    os.truncate(short, short.stat().st_size // 2)
    close_cached_file_handles()
    mixed = [*parts, cuts[2], *stored(cuts[3:], tmp_path / "old-2", backend)]

    estimate, report = run(mixed, missing_only=True, dry_run=True), run(missing_only=True)
    assert (report.extracted, report.kept) == (estimate.extracted, estimate.kept) == (3, 3)
    assert changed_lines(tmp_path) == [0, 1, 2]
    for old, new in zip(cuts, output(tmp_path), strict=True):
        assert np.abs(new.load_features() - old.compute_features(Fbank())).max() < 0.016


def test_the_remedy_that_verify_and_the_fallback_name(tmp_path, run, cuts, arguments, caplog):
    run(extractor=Fbank(UNUSUAL))
    broken = output(tmp_path)[4]
    damage(broken.features.storage_path, broken.features.storage_key)
    os.replace(tmp_path / "out.jsonl", tmp_path / "in.jsonl")
    assert "extract --missing-only" in cli("verify", tmp_path / "in.jsonl", status=1).output
    PrecomputedWithFallback()(CutSet.from_cuts([broken]))
    assert "extract --missing-only" in caplog.text

    assert "1 extracted, 0 already there, 5 kept" in cli(*arguments, "--missing-only").output
    assert changed_lines(tmp_path) == [4]
    cli("verify", tmp_path / "out.jsonl")
    assert_extracted(cuts, tmp_path, Fbank(UNUSUAL))


def test_intact_features_need_no_audio(tmp_path, run, cuts):
    kept = stored(cuts[:4], tmp_path / "old")
    os.remove(kept[0].recording.sources[0].source)
    assert run([kept[0], kept[1].drop_recording(), *kept[2:], cuts[4]], missing_only=True).kept == 4
    assert changed_lines(tmp_path) == [4]


def test_lost_features_with_no_audio_are_named(tmp_path, run, cuts):
    lost = stored(cuts[:1], tmp_path / "old-1")[0].drop_recording()
    (tmp_path / "old-1.lcs").unlink()
    with pytest.raises(ExtractionError, match="line 1.*not usable, and it has no recording"):
        run([lost, *stored(cuts[1:], tmp_path / "old-2")], missing_only=True)


@pytest.mark.parametrize("batch_duration", [None, 5])
@pytest.mark.parametrize(("offset", "duration"), [(0.3037, 0.5), (0, 0.2), (0.5, None)])
def test_a_window_of_lost_features_gets_the_same_frames(tmp_path, run, cuts, offset, duration, batch_duration):
    window = stored(cuts[:1], tmp_path / "lost", "chunkstore_lossless")[0].truncate(offset=offset, duration=duration)
    expected = window.load_features()
    (tmp_path / "lost.lcs").unlink()
    run([window], missing_only=True, extractor=Fbank(), batch_duration=batch_duration)
    (repaired,) = output(tmp_path)
    np.testing.assert_allclose(repaired.load_features(), expected, rtol=0, atol=2e-3)
    shutil.rmtree(tmp_path / "new")
    run([repaired], missing_only=True, extractor=Fbank(), batch_duration=batch_duration)
    np.testing.assert_allclose(output(tmp_path)[0].load_features(), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("made", ["first", "mix"])
@pytest.mark.parametrize("given", [None, "first", "mix"])
def test_lost_features_get_the_channels_that_they_had(tmp_path, run, made, given):
    soundfile.write(tmp_path / "two.wav", np.random.default_rng(0).uniform(-0.5, 0.5, (16000, 2)), 16000)
    run([Recording.from_file(tmp_path / "two.wav").to_cut()], mono=made)
    (cut,) = output(tmp_path)
    expected = cut.load_features()
    shutil.rmtree(tmp_path / "new")
    run([cut], missing_only=True, extractor=Fbank(), mono=given)
    (repaired,) = output(tmp_path)
    assert np.abs(repaired.load_features() - expected).max() < 0.04 and repaired.custom == cut.custom


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_guess_needs_a_proof_on_the_lost_file_or_its_neighbours(tmp_path, run, cuts, dry_run):
    other, neighbour = stored(cuts[:2], tmp_path / "noise"), stored(cuts[2:4], tmp_path / "speech-0")
    lost = stored(cuts[4:], tmp_path / "speech-1")
    (tmp_path / "speech-1.lcs").unlink()
    with pytest.raises(ExtractionError, match="guess is unproven.*Give --extractor"):
        run([*other, *lost], missing_only=True, dry_run=dry_run)
    assert not list(tmp_path.glob("new/*.lcs"))
    assert run([*other, *neighbour, *lost], missing_only=True, dry_run=dry_run).extracted == 2


def test_one_long_stream_is_read_once_for_all_its_cuts(tmp_path, run, cuts, monkeypatch, tune):
    (whole,) = stored(cuts[:1], tmp_path / "old", "lilcom_files")
    windows = [whole.truncate(offset=n / 100, duration=0.1) for n in range(40)]
    openings, open_array = [], LilcomFiles.open
    monkeypatch.setattr(LilcomFiles, "open", lambda *given: openings.append(1) or open_array(*given))
    tune(task_cuts=4)
    assert run(windows, missing_only=True).kept == 40 and len(openings) == 1


def test_a_mix_keeps_its_tracks_and_the_intact_one_its_features(tmp_path, run, cuts):
    speech, noise = stored(cuts[:1], tmp_path / "speech")[0], stored(cuts[1:2], tmp_path / "noise")[0]
    mix = speech.mix(noise, snr=10).pad(3.0)
    expected = mix.load_features()
    (tmp_path / "noise.lcs").unlink()
    report = run([mix], missing_only=True, extractor=Fbank())
    assert (report.extracted, report.kept) == (1, 1)
    (repaired,) = output(tmp_path)
    assert repaired.tracks[0].cut.features == speech.features
    assert np.allclose(repaired.load_features(), expected, atol=0.04)


def test_stale_features_are_computed_once_and_then_trusted(tmp_path, run, cuts):
    old = stored(cuts, tmp_path / "old")
    if not hasattr(old[0], "clip_amplitude"):
        pytest.skip("this Lhotse has no transform that keeps stale features")
    clipped = old[0].clip_amplitude(hard=True, gain_db=20, oversampling=None)
    assert run([clipped, *old[1:]], missing_only=True).extracted == 1
    assert_extracted([clipped, *old[1:]], tmp_path)

    again = extract(tmp_path / "out.jsonl", tmp_path / "again.jsonl", tmp_path / "new", missing_only=True)
    assert again.kept == len(cuts)
    fresh, strategy = output(tmp_path)[0], PrecomputedWithFallback()
    strategy(CutSet.from_cuts([fresh, fresh.clip_amplitude(hard=True, gain_db=30, oversampling=None)]))
    assert strategy.counts()["stored"] == strategy.counts()["stale"] == 1


def test_the_extractor_is_guessed_from_the_manifest(tmp_path, run, cuts):
    run([*stored(cuts[:5], tmp_path / "old", extractor=Mfcc()), cuts[5]], missing_only=True)
    assert_extracted(cuts, tmp_path, Mfcc())


@pytest.mark.parametrize("given", [None, "kaldi-mfcc", Fbank(FbankConfig(num_filters=40))])
def test_features_that_would_not_match_the_rest_are_refused(tmp_path, run, cuts, given):
    save(tmp_path / "in.jsonl", [*stored(cuts[:5], tmp_path / "old", extractor=Fbank(UNUSUAL)), cuts[5]])
    with pytest.raises(ExtractionError, match="new features .*not match.*Give --extractor"):
        run(missing_only=True, extractor=given)
    assert not list(tmp_path.glob("new/*.lcs"))
    run(missing_only=True, extractor=Fbank(UNUSUAL))
    assert_extracted(cuts, tmp_path, Fbank(UNUSUAL))


def test_a_restored_file_is_used_again(tmp_path, run, cuts):
    old = stored(cuts, tmp_path / "old")
    shutil.move(tmp_path / "old.lcs", tmp_path / "away")
    assert run(old, missing_only=True, extractor=Fbank()).extracted == len(cuts)
    shutil.move(tmp_path / "away", tmp_path / "old.lcs")
    assert run(missing_only=True).kept == len(cuts) and changed_lines(tmp_path) == []


@pytest.mark.parametrize(
    ("writer", "precision"),
    [
        (get_writer("numpy_files"), ("lossless", None)),
        (get_writer("chunkstore_lossless"), ("lossless", None)),
        (get_writer("chunkstore_rice").with_precision(-9), ("rice", -9)),
        (get_writer("lilcom_chunky"), ("lilcom", -5)),
    ],
)
def test_a_repair_keeps_the_precision_of_the_rest(tmp_path, run, cuts, writer, precision):
    with writer(tmp_path / "old") as storage:
        old = cuts[0].compute_and_store_features(Fbank(), storage)
    report = run([old, cuts[1]], missing_only=True)
    assert (report.codec, report.tick_power) == precision
    assert run(missing_only=True, tick_power=-3).tick_power == -3


def test_a_padded_cut_is_repaired_by_the_extraction_that_made_it(tmp_path, run, cuts):
    run([cuts[0].pad(3.0)])
    next((tmp_path / "new").glob("*.lcs")).unlink()
    with pytest.raises(ExtractionError, match="run that extraction again"):
        extract(tmp_path / "out.jsonl", tmp_path / "repaired.jsonl", tmp_path / "new", missing_only=True)
    assert run().extracted == 1


@pytest.mark.parametrize("path", [None, 7, ["a"]])
def test_features_whose_path_is_not_text_are_computed_again(tmp_path, run, cuts, path):
    run()
    items = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    items[0]["features"]["storage_path"] = path
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    report = run(missing_only=True, overwrite=True)
    assert (report.kept, report.extracted + report.reused) == (5, 1)
