import os
import shutil
from pathlib import Path

import pytest
from lhotse import CutSet, Fbank, FbankConfig

from lhotse_chunkstore import Archive, PrecomputedWithFallback, extract, migrate

from ...support.corpora import fbank_folder, files_under
from ...support.cuts import audio_cuts
from ...support.data import assert_same_bits
from ...support.manifests import assert_migrated, cli, lines, save


@pytest.fixture
def cuts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fbank_folder()


def assert_tree_migrated(cuts, top="data/new"):
    for name, each in cuts.items():
        assert_migrated(each, Path(top, name))


@pytest.mark.parametrize("jobs", [1, 2])
def test_the_tree_is_kept_and_each_array_copied_once(cuts, jobs):
    before = files_under("data/fbank")
    report = migrate("data/fbank", "data/new", jobs=jobs, progress=False)
    assert_tree_migrated(cuts)
    assert (report.manifests, report.cuts, report.arrays, report.copied) == (5, 10, 5, 5)
    assert lines(Path("data/new/supervisions.jsonl")) == lines(Path("data/fbank/supervisions.jsonl"))
    assert report.left_behind == ["data/fbank/.librispeech.done", "data/fbank/config.yaml"]
    counts = {path.name.split("-")[0]: len(Archive(path)) for path in Path("data/new").glob("*.lcs")}
    assert counts == {"cuts_dev": 1, "cuts_train": 4}
    assert files_under("data/fbank") == before
    cli("verify", "data/new")


def test_archives_are_named_after_the_way_to_the_first_manifest(cuts):
    os.remove("data/fbank/cuts_train.jsonl.gz")
    migrate("data/fbank", "data/new", "data/store", progress=False)
    names = {path.name.split("-")[0] for path in Path("data/store").glob("*.lcs")}
    assert names == {"cuts_dev", "split_cuts_train.1", "split_cuts_train.2"}


@pytest.mark.parametrize("loses_journal", [False, True])
def test_a_second_run_copies_nothing(cuts, loses_journal):
    migrate("data/fbank", "data/new", progress=False)
    archives = {path: path.read_bytes() for path in Path("data/new").glob("*.lcs")}
    if loses_journal:
        os.remove("data/new/.migration.sqlite")
    assert migrate("data/fbank", "data/new", progress=False).reused == 5
    assert {path: path.read_bytes() for path in Path("data/new").glob("*.lcs")} == archives


def test_the_steps_in_the_docs_switch_the_recipe_over(cuts):
    expected = [cut.load_features() for cut in cuts["cuts_train.jsonl.gz"]]
    summary = cli("migrate", "data/fbank/", "data/new").stdout
    assert "2 other files were left behind" in summary and "--manifest-dir" in summary
    assert "mv " not in summary and "docs/guide/shrinking.md" in summary
    os.rename("data/fbank", "data/fbank.old")
    os.symlink("new", "data/fbank")
    shutil.rmtree("data/fbank.old")
    for cut, values in zip(CutSet.from_file("data/fbank/cuts_train.jsonl.gz"), expected, strict=True):
        assert_same_bits(cut.load_features(), values)
    assert "it is the input folder" in cli("migrate", "data/fbank", "data/new", status=2).output


def test_an_output_inside_the_input_is_not_taken_for_input(cuts):
    for _ in range(2):
        summary = cli("migrate", "data/fbank", "data/fbank/new").stdout
        assert "5 manifests" in summary
    assert_tree_migrated(cuts, "data/fbank/new")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data/fbank out.jsonl store", "the output must be a folder"),
        ("data/fbank data/fbank/.librispeech.done", "cannot be a folder"),
        ("data/fbank/cuts_dev.jsonl.gz out.jsonl", "name a STORAGE_DIR"),
        ("empty data/new", "no manifest in this folder"),
        ("data/fbank other", "cuts_dev.jsonl.gz: it exists"),
    ],
)
def test_slips_are_refused_and_nothing_is_written(cuts, arguments, message):
    os.mkdir("empty")
    os.mkdir("other")
    shutil.copy("data/fbank/cuts_train.jsonl.gz", "other/cuts_dev.jsonl.gz")
    before = files_under(".")
    assert message in cli("migrate", *arguments.split(), status=2).output
    assert files_under(".") == before


def test_the_extractors_settings_come_along(tmp_path):
    audio = audio_cuts(tmp_path / "audio", 2)
    extractor = Fbank(FbankConfig(preemph_coeff=0.5))
    extract(save(tmp_path / "audio.jsonl", audio), tmp_path / "old/cuts.jsonl", tmp_path / "old", extractor=extractor)
    assert migrate(tmp_path / "old", tmp_path / "new", progress=False).left_behind == []
    shutil.rmtree(tmp_path / "old")
    cuts = CutSet.from_file(tmp_path / "new/cuts.jsonl").to_eager()
    stored = PrecomputedWithFallback()(cuts)[0]
    (archive,) = (tmp_path / "new").glob("*.lcs")
    archive.write_bytes(b"")
    assert (PrecomputedWithFallback()(cuts)[0] - stored).abs().max() < 0.02


def test_manifests_in_a_storage_folder_inside_the_input_are_not_passed_over(cuts):
    os.mkdir("data/fbank/store")
    save("data/fbank/store/extra.jsonl", cuts["cuts_dev.jsonl.gz"])
    cli("migrate", "data/fbank", "data/new", "data/fbank/store")
    assert_migrated(cuts["cuts_dev.jsonl.gz"], "data/new/store/extra.jsonl")


@pytest.mark.parametrize("command", ["verify data/fbank", "migrate data/fbank data/new"])
@pytest.mark.parametrize("name", ["cuts_test.jsonl.gz", "train.sp"])
def test_a_dead_link_that_may_hide_manifests_fails_a_folder_run(cuts, command, name):
    Path("data/fbank", name).symlink_to("nowhere")
    assert name in cli(*command.split(), status=1 if "verify" in command else 2).output


@pytest.mark.parametrize("name", ["pipe", "pipe.jsonl", "pipe.lcs"])
def test_a_named_pipe_hangs_no_run(cuts, name):
    os.mkfifo(f"data/fbank/{name}")
    assert name in cli("migrate", "data/fbank", "data/new").stdout
    assert_tree_migrated(cuts)
    cli("verify", "data/fbank")
    cli("info", "data/fbank")
