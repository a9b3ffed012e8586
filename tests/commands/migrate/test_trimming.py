import shutil

import numpy as np
import pytest
from lhotse import CutSet, Fbank, FeatureSet, validate
from lhotse.utils import fastcopy

from lhotse_chunkstore import PrecomputedWithFallback, RiceChunkStoreWriter, migrate
from lhotse_chunkstore.backends.single_files import LilcomFiles

from ...support.corpora import assert_same_custom_arrays, size_of, with_custom_arrays
from ...support.cuts import audio_cuts, feature_cuts
from ...support.data import assert_same_bits, nearest_multiples
from ...support.manifests import assert_migrated, cli, save
from .folders import stored_arrays

CHUNKED = ["chunked_lilcom_hdf5", "lilcom_chunky", "chunkstore", "chunkstore_rice"]
PLAIN = ["numpy_hdf5", "numpy_files", "kaldiio", "chunkstore_lossless"]


def recording(tmp_path, backend="chunked_lilcom_hdf5", frames=9000, bins=80):
    (cut,) = feature_cuts(tmp_path / "old/feats", backend, [frames], bins)
    return cut


def parts(cut, *times):
    return [fastcopy(cut, id=f"part-{i}", start=start, duration=length) for i, (start, length) in enumerate(times)]


def trimmed(tmp_path):
    return list(CutSet.from_file(tmp_path / "out.jsonl"))


@pytest.mark.parametrize("backend", CHUNKED + PLAIN)
def test_the_same_bits_in_less_space(tmp_path, run, backend):
    cuts = parts(recording(tmp_path, backend, 8950), (0, 1), (4.996, 2), (40.004, 1.5), (88.5, 1))
    report = run(cuts, trim=True)
    assert_migrated(cuts, tmp_path / "out.jsonl")
    assert report.stored_bytes < 0.3 * size_of(tmp_path / "old") * (4 if backend == "kaldiio" else 1)
    assert report.source_bytes <= size_of(tmp_path / "old")
    for cut in trimmed(tmp_path):
        validate(cut.features, read_data=True)
    cli("verify", tmp_path / "out.jsonl")


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100])
@pytest.mark.parametrize("backend", ["chunked_lilcom_hdf5", "numpy_files"])
def test_the_same_bits_whatever_a_start_rounds_to(tmp_path, run, backend, rate):
    """Cuts start on, beside and halfway between frames and samples, at the edges of chunks."""
    cut = recording(tmp_path, backend, 60_000, bins=2)
    rng, hop, origin = np.random.default_rng(rate), round(rate / 100), 1234.567
    cut = with_custom_arrays([cut], tmp_path)[0]
    cut.features = fastcopy(cut.features, sampling_rate=rate, start=origin)
    cut.tokens.start = origin
    samples = [
        0,
        0.5,
        1,
        -0.5,
        -1,
        -1e-9,
        1e-9,
        -16,
        -17,
        *(hop / 2 + each for each in (0, -0.5, 0.5, -hop, -hop - 0.5)),
    ]
    starts = [origin + (chunk * 100 * hop + rng.choice(samples)) / rate for chunk in range(1, 590, 4)]
    cuts = parts(cut, *((float(start), float(rng.choice([0.005, 0.01, 0.015, 0.5, 0.995, 1]))) for start in starts))
    cuts = [each for each in cuts if each.num_frames]
    run(cuts, trim=True)
    assert_migrated(cuts, tmp_path / "out.jsonl")
    assert_same_custom_arrays(cuts, tmp_path / "out.jsonl")
    for new in trimmed(tmp_path):
        frames_dropped = (new.features.start - origin) * rate / hop
        assert new.features.num_frames <= 300 and abs(frames_dropped - round(frames_dropped)) < 1e-3


def test_a_tenth_of_a_recording_takes_at_most_a_fifth(tmp_path, run):
    run(parts(recording(tmp_path), (3.21, 3), (31.57, 3), (70.99, 3)), trim=True)
    assert sum(path.stat().st_size for path in (tmp_path / "new").glob("*.lcs")) <= size_of(tmp_path / "old") / 5


def test_spans_that_overlap_or_share_a_chunk_are_joined_across_manifests(tmp_path):
    cuts = parts(recording(tmp_path), (10, 2), (50, 1), (11, 2.2), (13.8, 1))
    save(tmp_path / "old/a.jsonl", cuts[:2])
    save(tmp_path / "old/b.jsonl", cuts[2:])
    migrate(tmp_path / "old", tmp_path / "new", trim=True, margin=0, progress=False)
    new = [cut.features for name in "ab" for cut in CutSet.from_file(tmp_path / f"new/{name}.jsonl")]
    assert [(each.start, each.num_frames) for each in new] == [(10, 500), (50, 100), (10, 500), (10, 500)]
    assert stored_arrays(tmp_path) == 2


def test_a_margin_lets_a_cut_grow(tmp_path, run):
    whole = recording(tmp_path, "numpy_hdf5")
    run(parts(whole, (0.2, 1), (30, 2), (89, 0.9)), trim=True, margin=0.5)
    assert [(cut.features.start, cut.features.num_frames) for cut in trimmed(tmp_path)] == [
        (0, 170),
        (29.5, 300),
        (88.5, 150),
    ]
    assert_same_bits(trimmed(tmp_path)[1].features.load(29.5, 3), whole.features.load(29.5, 3))


@pytest.mark.parametrize("backend", [*CHUNKED, "lilcom_hdf5", "lilcom_files", "numpy_hdf5"])
def test_recompress_trims_to_the_frame(tmp_path, run, backend):
    cuts = parts(recording(tmp_path, backend, 30_000), (10.37, 8), (140.55, 150))
    run(cuts, trim=True, recompress=True, codec="rice")
    for old, new in zip(cuts, trimmed(tmp_path), strict=True):
        assert new.features.num_frames == old.num_frames + 2 * 4
        assert_same_bits(new.load_features(), nearest_multiples(old.load_features(), -5))


def test_an_array_of_one_chunk_is_kept_once_and_the_summary_says_so(tmp_path, run):
    cuts = parts(recording(tmp_path, "lilcom_hdf5"), (10, 2), (50, 2))
    report = run(cuts, trim=True)
    assert report.copied == 1 and "--recompress trims it" in report.notes[-1]
    assert_migrated(cuts, tmp_path / "out.jsonl")


def test_what_may_be_loaded_whole_stays_whole(tmp_path):
    whole = recording(tmp_path, "numpy_hdf5")
    save(tmp_path / "old/cuts.jsonl", parts(whole, (10, 2)))
    FeatureSet.from_features([whole.features]).to_file(tmp_path / "old/features.jsonl")
    report = migrate(tmp_path / "old", tmp_path / "new", trim=True, progress=False)
    assert report.copied == 1 and "since a feature set" in report.notes[1]
    (features,) = FeatureSet.from_file(tmp_path / "new/features.jsonl")
    assert_same_bits(features.load(), whole.load_features())


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [('"num_frames": 9000', '"num_frames": 9000.0', "keeps 4.4%"), ('"start": 10', '"start": "10"', "not numbers")],
)
def test_numbers_in_other_spellings_are_trimmed_or_named(tmp_path, run, old, new, note):
    manifest = save(tmp_path / "in.jsonl", parts(recording(tmp_path), (10, 2)))
    assert old in manifest.read_text()
    manifest.write_text(manifest.read_text().replace(old, new))
    assert note in run(trim=True).notes[-1]


def test_the_tracks_of_a_mix_are_trimmed(tmp_path, run):
    speech, noise = parts(recording(tmp_path), (10.5, 3), (70.25, 1))
    mix = speech.mix(noise, offset_other_by=1, snr=10).pad(5)
    run([mix], trim=True)
    (new,) = trimmed(tmp_path)
    assert_same_bits(new.load_features(), mix.load_features())
    assert [track.cut.features.num_frames for track in new.tracks[:2]] == [400, 200]


@pytest.mark.parametrize("options", [{}, {"recompress": True, "codec": "rice"}])
@pytest.mark.parametrize("backend", ["chunked_lilcom_hdf5", "numpy_files"])
def test_a_dry_run_foretells_the_size(tmp_path, run, backend, options):
    plan = run(parts(recording(tmp_path, backend), (10.5, 4), (70.25, 4)), trim=True, dry_run=True, **options)
    assert not (tmp_path / "new").exists() and plan.source_bytes == size_of(tmp_path / "old")
    assert plan.stored_bytes == pytest.approx(run(trim=True, **options).stored_bytes, rel=0.05)
    summary = cli("migrate", tmp_path / "in.jsonl", tmp_path / "x.jsonl", tmp_path / "x", "--trim", "--dry-run").stdout
    assert "which saves" in summary


def test_a_trimmed_copy_never_stands_in_for_more(tmp_path, run):
    whole = recording(tmp_path)
    run(parts(whole, (10, 2)), trim=True)
    for cuts, options in [(parts(whole, (10, 5)), {"trim": True}), ([whole], {})]:
        assert run(cuts, overwrite=True, **options).copied == 1
        assert_migrated(cuts, tmp_path / "out.jsonl")
    assert "stay whole" in run(parts(whole, (50, 2)), trim=True, overwrite=True).notes[-1]


def test_a_second_run_needs_no_source(tmp_path, run):
    run(parts(recording(tmp_path), (10.5, 2), (12.7, 1)), trim=True)
    first = (tmp_path / "out.jsonl").read_text()
    shutil.rmtree(tmp_path / "old")
    assert run(trim=True).copied == 0
    assert (tmp_path / "out.jsonl").read_text() == first


def test_the_fallback_computes_the_frames_that_were_trimmed_to(tmp_path, run):
    audio = audio_cuts(tmp_path / "audio", 1, seconds=(9, 10))
    (cut,) = audio.compute_and_store_features(Fbank(), tmp_path / "old", storage_type=RiceChunkStoreWriter)
    run([cut.truncate(offset=4.567, duration=2)], trim=True)
    cuts = CutSet.from_cuts(trimmed(tmp_path))
    stored = PrecomputedWithFallback()(cuts)[0]
    shutil.rmtree(tmp_path / "new")
    assert (PrecomputedWithFallback(Fbank())(cuts)[0] - stored)[:, 2:-2].abs().max() < 0.02


@pytest.mark.parametrize("options", ["--margin 1", "--trim --margin -1", "--trim --margin nan"])
def test_a_margin_that_means_nothing_is_refused(tmp_path, options):
    assert "--margin" in cli("migrate", "in.jsonl", "out.jsonl", tmp_path, *options.split(), status=2).output


def test_a_recording_of_one_stream_is_decoded_once_for_all_its_cuts(tmp_path, run, monkeypatch):
    cuts = parts(recording(tmp_path, "lilcom_files", 60_000, bins=8), *((start, 1) for start in range(0, 600, 5)))
    openings, open_array = [], LilcomFiles.open
    monkeypatch.setattr(LilcomFiles, "open", lambda *given: openings.append(1) or open_array(*given))
    assert run(cuts, trim=True, recompress=True).copied == 120 and len(openings) == 1
