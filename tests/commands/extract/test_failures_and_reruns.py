"""What an extraction does about bad input and interruptions, what a second run reuses, and dry runs."""

import contextlib
import importlib.util
import json
import os
import resource
import signal
import subprocess

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Recording

from lhotse_chunkstore import (
    ChunkStoreError,
    ExtractionError,
    FeaturesUnavailableError,
    ManifestError,
    PrecomputedWithFallback,
    extract,
)

from ...support.archives import damage
from ...support.corpora import with_custom_arrays
from ...support.cuts import audio_cuts
from ...support.interruptions import interrupt, slow_command
from ...support.manifests import cli, lines, save
from ...support.processes import program
from ...support.versions import needs_lhotse_1_33
from ..migrate.folders import stored_arrays
from .results import assert_extracted, output


@pytest.fixture
def many(tmp_path):
    cuts = list(audio_cuts(tmp_path / "audio", 40, seconds=(0.5, 0.6)))
    save(tmp_path / "in.jsonl", cuts)
    return cuts


@pytest.mark.slow
def test_the_same_command_carries_on_after_a_kill(tmp_path, run, many, arguments):
    """tests/jobs/test_interruptions.py has the other ways to stop a job."""
    command, arguments = slow_command("task_cuts=3"), [*arguments, "-j", 2]
    assert interrupt(command, arguments, lambda: stored_arrays(tmp_path) >= 14, "command", signal.SIGKILL) == -9
    assert not (tmp_path / "out.jsonl").exists()
    report = run()
    assert report.reused >= 14 and report.extracted + report.reused == 40 == stored_arrays(tmp_path)
    assert_extracted(many, tmp_path)
    cli("verify", tmp_path / "new")


@pytest.mark.slow
@pytest.mark.parametrize("room", [1000, 130_000])
def test_a_full_disk(tmp_path, run, many, arguments, room):
    done = subprocess.run(
        [program("lhotse-chunkstore"), *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # or the limit could cut a .pyc file off
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "run the same command again" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out.jsonl").exists()
    assert run().reused >= (15 if room > 1000 else 0)
    assert stored_arrays(tmp_path) == 40
    assert_extracted(many, tmp_path)


def spoil_audio(cut, how):
    path = cut.recording.sources[0].source
    if how == "missing":
        os.remove(path)
    else:
        os.truncate(path, {"empty": 0, "no header": 10, "short": 9000}[how])
    return path


@pytest.mark.parametrize("batch_duration", [None, 5])
@pytest.mark.parametrize("how", ["missing", "empty", "no header", "short"])
def test_bad_audio_is_named_with_its_file_and_cut(tmp_path, run, cuts, how, batch_duration):
    path = spoil_audio(cuts[3], how)
    with pytest.raises(ExtractionError, match=f"line 4, cut '{cuts[3].id}': {path}: .*--skip-errors"):
        run(batch_duration=batch_duration)
    assert not (tmp_path / "out.jsonl").exists()

    report = run(batch_duration=batch_duration, skip_errors=True)
    assert (report.failed, report.skipped) == (1, 1)
    assert (tmp_path / "out.jsonl.skipped.txt").read_text() == report.problems[0] + "\n" and path in report.problems[0]
    assert [cut.id for cut in output(tmp_path)] == [cut.id for cut in cuts if cut is not cuts[3]]


def test_skipped_cuts_set_the_status_and_return_once_they_are_mended(tmp_path, run, cuts, arguments):
    path = cuts[2].recording.sources[0].source
    os.rename(path, tmp_path / "away")
    assert "out.jsonl.skipped.txt" in cli(*arguments, "--skip-errors", status=1).output
    os.rename(tmp_path / "away", path)
    assert run().extracted == 1 and not (tmp_path / "out.jsonl.skipped.txt").exists()
    assert_extracted(cuts, tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"duration": 0.001}, "0.001 s"),
        ({"duration": 50}, "the cut ends at 50 s, after its recording"),
        ({"duration": -1}, "duration -1"),
        ({"duration": "long"}, "duration 'long'"),
        ({"start": None}, "start None"),
        ({"channel": 3}, "cannot load the audio"),
        ({"recording": None}, "no recording"),
        ({"type": "NewCut"}, "NewCut"),
    ],
)
def test_a_bad_cut_costs_only_itself(tmp_path, run, cuts, change, cause):
    items = lines(tmp_path / "in.jsonl")
    items[1] |= change
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    (problem,) = run(skip_errors=True).problems
    assert "line 2" in problem and cause in problem
    assert_extracted([cuts[0], *cuts[2:]], tmp_path)


def test_changed_audio_is_extracted_again(tmp_path, run, cuts):
    run()
    soundfile.write(cuts[4].recording.sources[0].source, cuts[4].load_audio()[0] / 2, 16000)
    os.utime(cuts[0].recording.sources[0].source)
    assert run().extracted == 1 and stored_arrays(tmp_path) == len(cuts) + 1
    assert_extracted(cuts, tmp_path)


def test_a_file_that_a_command_names_is_watched_too(tmp_path, run, cuts):
    (source,) = cuts[0].recording.sources
    path, samples = source.source, cuts[0].load_audio()[0]
    source.type, source.source = "command", f"cat '{path}' | cat"
    assert (run(cuts[:1]).extracted, run().extracted) == (1, 0)
    soundfile.write(path, samples / 4, 16000)
    assert run().extracted == 1
    assert_extracted(cuts[:1], tmp_path)
    os.unlink(path)
    with pytest.raises(ExtractionError, match=r"cat '.*' \| cat: cannot load the audio"):
        run()


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        *(("command", command) for command in ("cat <{}", "sh -c 'cat {}'", "cat {}*")),
        pytest.param("url", "{}", marks=needs_lhotse_1_33("whose reader of URLs takes a path without smart_open")),
    ],
)
def test_audio_that_can_change_unseen_is_reused_only_to_finish_a_run(tmp_path, run, cuts, kind, source):
    paths = [cut.recording.sources[0].source for cut in cuts]
    for cut, path in zip(cuts, paths, strict=True):
        cut.recording.sources[0].type, cut.recording.sources[0].source = kind, source.format(path)
    os.rename(paths[-1], tmp_path / "away")
    with pytest.raises(ExtractionError, match="the command exited" if kind == "command" else "cannot load"):
        run(cuts)
    os.rename(tmp_path / "away", paths[-1])
    assert run(dry_run=True).reused == 5 and run().extracted == 1
    soundfile.write(paths[3], cuts[3].load_audio()[0] / 4, 16000)  # which is no task's sample
    assert run(dry_run=True).reused == 0 and run().extracted == 1
    assert_extracted(cuts, tmp_path)


def test_a_missing_package_is_not_skipped_as_bad_audio(run, cuts, monkeypatch):
    monkeypatch.setattr(Recording, "load_audio", lambda *arguments, **options: __import__("no_such_resampler"))
    with pytest.raises(ExtractionError, match="package is missing: No module named 'no_such_resampler'. Install it"):
        run([cut.perturb_speed(1.1) for cut in cuts], skip_errors=True)


@pytest.mark.parametrize("seconds", ["0", "nan", "inf"])
def test_a_batch_needs_a_duration(cuts, arguments, seconds):
    assert "--batch-duration" in cli(*arguments, "--batch-duration", seconds, status=2).stderr


def test_new_labels_and_new_cuts_keep_the_work_done(tmp_path, run, cuts):
    run(cuts[:4])
    cuts[0].supervisions[0].text = "CORRECTED"
    assert run(cuts).extracted == 2
    assert output(tmp_path)[0].supervisions[0].text == "CORRECTED"


def test_a_damaged_record_is_made_again(tmp_path, run, cuts):
    run()
    features = output(tmp_path)[2].features
    damage(features.storage_path, features.storage_key)
    assert run().extracted == 1
    assert_extracted(cuts, tmp_path)


def test_audio_that_is_not_a_number_is_named_as_bad_audio(tmp_path, run, cuts):
    samples = cuts[0].load_audio()[0]
    samples[5000] = np.nan
    soundfile.write(cuts[0].recording.sources[0].source, samples, 16000, subtype="FLOAT")
    with pytest.raises(ExtractionError, match=f"{cuts[0].id}.*bad audio.*NaN"):
        run()
    assert run(skip_errors=True).skipped == 1
    with pytest.raises(FeaturesUnavailableError, match=f"{cuts[0].id}.*bad audio.*NaN"):
        PrecomputedWithFallback()(CutSet.from_cuts(cuts[:1]))


def test_neither_the_input_nor_another_manifest_is_replaced(tmp_path, run, cuts):
    with pytest.raises(ManifestError):
        extract(tmp_path / "in.jsonl", tmp_path / "in.jsonl", tmp_path / "new")
    other = save(tmp_path / "out.jsonl", audio_cuts(tmp_path / "other", 3, seed=1)).read_bytes()
    with pytest.raises(ManifestError, match="--overwrite"):
        run()
    assert (tmp_path / "out.jsonl").read_bytes() == other
    run(overwrite=True)
    assert_extracted(cuts, tmp_path)


@pytest.mark.parametrize("codec", ["rice", "lossless"])
def test_a_dry_run_tells_the_size_and_writes_nothing(tmp_path, run, many, codec):
    before = sorted(tmp_path.rglob("*"))
    estimate = run(dry_run=True, codec=codec)
    assert sorted(tmp_path.rglob("*")) == before
    real = run(codec=codec)
    assert (estimate.extracted, estimate.hours) == (real.extracted, real.hours)
    assert estimate.stored_bytes == pytest.approx(real.stored_bytes, rel=0.02)
    again = run(dry_run=True, codec=codec)
    assert (again.extracted, again.reused, again.stored_bytes) == (0, 40, 0)


def test_a_dry_run_with_only_bad_cuts_left_still_reports(run, cuts):
    spoil_audio(cuts[0], "no header")
    run(skip_errors=True)
    report = run(dry_run=True)
    assert (report.extracted, report.reused) == (1, 5)


def test_a_dry_run_lists_missing_audio(cuts, arguments):
    path = spoil_audio(cuts[0], "missing")
    printed = cli(*arguments, "--dry-run", status=1).output
    assert path in printed and "5 to extract" in printed


def test_progress_is_in_hours_of_audio_with_the_time_left(cuts, arguments):
    shown = cli(*arguments).stderr
    assert "hours of audio" in shown and "left]" in shown
    assert cli(*arguments, "-q").stderr == ""


@pytest.mark.skipif(importlib.util.find_spec("torchaudio") is not None, reason="it needs torchaudio to be absent")
def test_a_transform_that_lacks_its_package_is_not_skipped_as_bad_audio(run, cuts):
    with pytest.raises(ChunkStoreError, match="torchaudio"):
        run([cuts[0], cuts[1].reverb_rir()], skip_errors=True)


@pytest.mark.parametrize("offset", [0, 0.5])
def test_cuts_from_shar_are_extracted_unless_they_are_segments(tmp_path, run, cuts, offset):
    (tmp_path / "shar").mkdir()
    (cut,) = with_custom_arrays([cuts[0].truncate(offset=offset)], tmp_path)
    del cut.custom["tokens"]
    CutSet.from_cuts([cut]).to_shar(tmp_path / "shar", {"embedding": "numpy"}, warn_unused_fields=False)
    from_shar = CutSet.from_cuts(each.drop_custom("embedding") for each in CutSet.from_shar(in_dir=tmp_path / "shar"))
    for number, source in enumerate([from_shar, tmp_path / "shar/cuts.000000.jsonl.gz"]):
        with pytest.raises(ChunkStoreError, match="comes from Shar") if offset else contextlib.nullcontext():
            assert extract(source, tmp_path / f"{number}.jsonl", tmp_path / "new", progress=False).extracted == 1
