"""Shar as an input, rates as other tools spell them, and the order in which a recording's cuts are dealt."""

import json
import os
import random

import pytest
from lhotse import CutSet, Fbank

from lhotse_chunkstore import ManifestError, extract, migrate
from lhotse_chunkstore.commands.extract import worker

from ...support.corpora import with_custom_arrays
from ...support.cuts import audio_cuts
from ...support.data import assert_same_bits
from ...support.manifests import cli, lines, save
from ...support.versions import needs_lhotse_1_33
from .results import assert_extracted, output

reads_tar_files = needs_lhotse_1_33("which reads audio from inside a tar file")


@pytest.fixture
def shar(tmp_path, cuts, monkeypatch):
    """Writes windows of the cuts to the folder shar, with these fields, and returns them as Lhotse reads them."""
    monkeypatch.chdir(tmp_path)

    def shar(**fields):
        source = CutSet.from_cuts(cuts)
        if "features" in fields:
            source = source.compute_and_store_features(Fbank(), "old", progress_bar=False)
        if "embedding" in fields:
            source = with_custom_arrays(source, tmp_path)
            for cut in source:
                cut.custom = {"embedding": cut.embedding}
        os.mkdir("shar")
        windows = CutSet.from_cuts(cut.truncate(offset=0.25, duration=0.6, preserve_id=True) for cut in source)
        windows.to_shar("shar", fields, shard_size=4)
        return list(CutSet.from_shar(in_dir="shar"))

    return shar


@reads_tar_files
@pytest.mark.parametrize("fields", [{"recording": "flac"}, {"recording": "wav", "features": "lilcom"}], ids=str)
def test_a_shar_folder_of_audio(tmp_path, shar, tune, fields):
    cuts = [cut.drop_features() for cut in shar(**fields)]
    tune(page_cuts=2)
    assert extract("shar", "out.jsonl", "new", dry_run=True, progress=False).extracted == 6
    assert "6 extracted" in cli("extract", "shar", "out.jsonl", "new", "-j", 2).stdout
    assert_extracted(cuts, tmp_path)
    for old, new in zip(cuts, output(tmp_path), strict=True):
        assert_same_bits(new.load_audio(), old.load_audio())
        assert new.supervisions == old.supervisions
    assert extract("shar", "out.jsonl", "new", progress=False).reused == 6
    cli("verify", "out.jsonl")


@reads_tar_files
def test_one_shard_by_itself(tmp_path, shar):
    cuts = shar(recording="flac")
    extract("shar/cuts.000001.jsonl.gz", "out.jsonl", "new", progress=False)
    assert_extracted(cuts[4:], tmp_path)


@reads_tar_files
def test_a_shard_that_is_cut_off_is_named(shar):
    shar(recording="flac")
    os.truncate("shar/recording.000001.tar", 1024)
    message = cli("extract", "shar", "out.jsonl", "new", status=2).output
    assert "shar/recording.000001.tar" in message and "Restore the shard" in message
    assert extract("shar", "out.jsonl", "new", skip_errors=True, progress=False).skipped == 2


@reads_tar_files
@pytest.mark.parametrize(("field", "missing_only"), [("embedding", False), ("features", True)])
def test_arrays_that_would_stay_in_tar_files_are_refused_and_the_advice_works(shar, field, missing_only):
    cuts = shar(recording="flac", **{field: "numpy"})
    with pytest.raises(ManifestError, match=rf"shar/{field}\.000000\.tar.*migrate"):
        extract("shar", "out.jsonl", "new", missing_only=missing_only, progress=False)
    migrate("shar", "migrated.jsonl", "new", progress=False)
    extract("migrated.jsonl", "out.jsonl", "new", missing_only=missing_only, progress=False)
    for old, new in zip(cuts, CutSet.from_file("out.jsonl"), strict=True):
        assert_same_bits(getattr(new, f"load_{field}")(), getattr(old, f"load_{field}")())


@pytest.mark.parametrize("command", [extract, migrate])
def test_a_shard_that_repeats_an_id_is_refused(tmp_path, cuts, command):
    (tmp_path / "shar").mkdir()
    repeating = CutSet([cuts[0].with_id("one"), cuts[1], cuts[2].with_id("one")])
    repeating.to_shar(tmp_path / "shar", {"recording": "flac"})
    with pytest.raises(ManifestError, match=r"cuts\.000000\.jsonl\.gz, line 3, cut 'one'.*distinct ids"):
        command(tmp_path / "shar", tmp_path / "out.jsonl", tmp_path / "new", skip_errors=True, progress=False)


def test_a_shard_without_its_tar_files_says_so(shar):
    shar(recording="flac")
    os.rename("shar/cuts.000000.jsonl.gz", "moved.jsonl.gz")
    message = cli("extract", "moved.jsonl.gz", "out.jsonl", "new", status=2).output
    assert "its audio is in Shar's tar files, which are not beside it" in message


def test_a_shard_cannot_be_the_output_and_any_other_folder_is_refused(shar):
    shar(recording="flac")
    with pytest.raises(ManifestError, match=r"would overwrite shar/cuts\.000001"):
        extract("shar", "shar/cuts.000001.jsonl.gz", "new", overwrite=True, progress=False)
    with pytest.raises(ManifestError, match=r"^audio: it is a folder, and not Shar's"):
        extract("audio", "out.jsonl", "new", progress=False)


def test_a_sampling_rate_may_be_spelt_as_a_float(tmp_path, run, cuts):
    cuts = [cuts[0], cuts[1].perturb_speed(1.1), cuts[2].pad(duration=3)]
    text = save(tmp_path / "in.jsonl", cuts).read_text()
    (tmp_path / "in.jsonl").write_text(text.replace('"sampling_rate": 16000', '"sampling_rate": 16000.0'))
    run()
    assert_extracted(cuts, tmp_path)
    assert {json.dumps(cut["features"]["sampling_rate"]) for cut in lines(tmp_path / "out.jsonl")} == {"16000"}


@pytest.mark.parametrize(("longest_task", "sizes"), [(100, [2] * 5 + [10, 10]), (6, [2] * 5 + [6, 4, 6, 4])])
def test_a_slow_sources_cuts_share_a_task_and_any_files_come_in_order(
    tmp_path, run, tune, monkeypatch, longest_task, sizes
):
    whole = list(audio_cuts(tmp_path / "audio", 3))
    for cut in whole[1:]:
        (source,) = cut.recording.sources
        source.type, source.source = "command", f"cat {source.source}"
    cuts = [cut.truncate(offset=start / 10, duration=0.1) for start in range(10) for cut in whole]
    cuts[3:] = random.Random(0).sample(cuts[3:], 27)
    tasks, compute = [], worker.compute
    monkeypatch.setattr(worker, "compute", lambda *given: tasks.append(given[1]) or compute(*given))
    tune(task_cuts=2, longest_task=longest_task)
    run(cuts)
    assert [len(task) for task in tasks] == sizes
    assert [clip.timing.start for task in tasks for clip in task] == [start / 10 for start in range(10)] * 3
    assert_extracted(cuts, tmp_path)
