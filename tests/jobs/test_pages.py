"""The workers list and rewrite the cuts, a page at a time, and the result is what one process would write."""

import os
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
from lhotse import CutSet, Fbank

from lhotse_chunkstore import ExtractionError, ManifestError, export, extract, migrate
from lhotse_chunkstore.manifests import reader
from lhotse_chunkstore.manifests.reader import read_manifest

from ..commands.extract.results import Probe, assert_extracted
from ..support.cuts import audio_cuts
from ..support.manifests import assert_migrated, lines, save

COMMANDS = {
    "extract": extract,
    "repair": lambda *paths, **options: extract(*paths, missing_only=True, **options),
    "migrate": migrate,
    "trim": lambda *paths, **options: migrate(*paths, trim=True, recompress=True, **options),
    "export": lambda *paths, **options: export(*paths, to="lilcom_chunky", **options),
    "kaldi": lambda *paths, **options: export(*paths, to="kaldiio", **options),
}


@pytest.fixture
def cuts(tmp_path, monkeypatch):
    """Nine windows of three recordings with features, one of each in turn, in in.jsonl."""
    monkeypatch.chdir(tmp_path)
    whole = audio_cuts(tmp_path / "audio", 3).compute_and_store_features(Fbank(), "old", progress_bar=False)
    cuts = [cut.truncate(offset=start, duration=0.3) for start in (0.6, 0, 0.3) for cut in whole]
    save(tmp_path / "in.jsonl", cuts)
    return cuts


@pytest.fixture
def parsed_here(monkeypatch):
    """The lines that this process has parsed."""
    parsed, parse = set(), reader._parse_line
    monkeypatch.setattr(reader, "_parse_line", lambda content: parsed.add(content) or parse(content))
    return parsed


@pytest.mark.parametrize("name", COMMANDS)
def test_pages_and_workers_change_nothing_in_the_output(tmp_path, cuts, tune, name):
    with open("in.jsonl", "a") as manifest:
        manifest.write("\nnot a cut\n" + (tmp_path / "in.jsonl").read_text().splitlines()[0] + "\n")

    def run(**options):
        report = COMMANDS[name]("in.jsonl", "out.jsonl.gz", "new", skip_errors=True, progress=False, **options)
        written = [*tmp_path.glob("out.*"), *tmp_path.glob("new/*.scp")]
        return report, {path: path.read_bytes() for path in written}

    alone, expected = run()
    os.remove("out.jsonl.gz")
    tune(page_cuts=2)
    shared, actual = run(jobs=2)
    assert actual == expected
    assert (shared.cuts, shared.arrays, shared.problems) == (11, alone.arrays, alone.problems)
    assert "line 11" in shared.problems[0]
    assert getattr(shared, "max_error", 0) == getattr(alone, "max_error", 0)


@pytest.mark.parametrize("name", ["extract", "migrate", "export"])
def test_the_coordinator_parses_only_the_first_page(cuts, tune, parsed_here, name):
    tune(page_cuts=2)
    assert COMMANDS[name]("in.jsonl", "out.jsonl", "new", jobs=2, progress=False).cuts == 9
    assert len(parsed_here) == 2


@pytest.mark.parametrize("ending", ["jsonl", "json", "yaml"])
def test_every_format_in_pages(cuts, tune, ending):
    tune(page_cuts=2)
    migrate(save(f"in.{ending}", cuts), f"out.{ending}", "new", jobs=2, progress=False)
    assert_migrated(cuts, f"out.{ending}")


def test_long_cuts_end_a_page_sooner(cuts, tune, parsed_here):
    tune(page_size=1)
    migrate("in.jsonl", "out.jsonl", "new", jobs=2, progress=False)
    assert len(parsed_here) == 1


def test_recordings_are_numbered_through_the_pages(tmp_path, cuts, tune):
    tune(page_cuts=2)
    recordings = audio_cuts(tmp_path / "more", 5).decompose()[0]
    recordings.to_file("recordings.jsonl")
    extract("recordings.jsonl", "out.jsonl", "new", jobs=2, progress=False)
    assert_extracted(list(CutSet.from_manifests(recordings)), tmp_path)


def test_a_tree_of_short_and_empty_manifests(tmp_path, cuts, tune):
    tune(page_cuts=2)
    os.mkdir("tree")
    parts = {"a": [], "b": cuts[:4], "c": [], "d": cuts[3:]}
    for name, part in parts.items():
        save(f"tree/{name}.jsonl", part)
    migrate("tree", "new", jobs=2, progress=False)
    for name, part in parts.items():
        assert [entry.label for entry in read_manifest(f"new/{name}.jsonl")] == [cut.id for cut in part]


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[:-1],
        lambda rows: [*rows, rows[0]],
        lambda rows: [*rows[:6], rows[7], rows[6], rows[8]],
        lambda rows: [*rows[:8], rows[8].replace("A B", "C D")],
    ],
    ids=["shorter", "longer", "swapped", "relabelled"],
)
def test_an_input_that_changes_during_the_run_is_refused_and_the_work_is_kept(tmp_path, cuts, tune, change):
    rows = (tmp_path / "in.jsonl").read_text().splitlines(keepends=True)
    tune(page_cuts=3, delay_per_array=lambda: (tmp_path / "in.jsonl").write_text("".join(change(rows))))
    with pytest.raises(ManifestError, match=r"in\.jsonl: it changed during the migration.*same command"):
        migrate("in.jsonl", "out.jsonl", "new", progress=False)
    assert not os.path.exists("out.jsonl")
    assert migrate("in.jsonl", "out.jsonl", "new", progress=False).reused == 3


def test_an_extractor_that_is_large_or_cannot_be_pickled_stays_with_the_coordinator(cuts, tune, parsed_here):
    tune(page_cuts=2)
    large, locked = Probe(), Probe()
    large.weights, locked.lock = bytes(2 << 20), threading.Lock()
    assert extract("in.jsonl", "large.jsonl", "new", extractor=large, jobs=2, progress=False).cuts == 9
    assert len(parsed_here) == 9
    with ThreadPoolExecutor(2) as threads:
        assert extract("in.jsonl", "out.jsonl", "new", extractor=locked, executor=threads, progress=False).cuts == 9


@pytest.mark.slow
def test_workers_that_start_elsewhere_see_the_same_files(tmp_path, cuts, tune, monkeypatch):
    for cut in cuts:
        cut.recording.sources[0].source = f"audio/{cut.recording_id}.wav"
    (source,) = cuts[-1].recording.sources
    source.type, source.source = "command", f"cat {source.source}"
    save("in.jsonl", cuts)
    assert extract("in.jsonl", "out.jsonl", "new", progress=False).extracted == 9

    tune(page_cuts=2)
    monkeypatch.chdir(tmp_path / "audio")
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        executor.submit(int).result()
        monkeypatch.chdir(tmp_path)
        options = {"executor": executor, "progress": False}
        before = lines(tmp_path / "out.jsonl")
        assert "extracted again" not in " ".join(extract("in.jsonl", "out.jsonl", "new", **options).notes)
        assert lines(tmp_path / "out.jsonl") == before

        migrate("in.jsonl", "copied.jsonl", "copies", **options)
        assert_migrated(cuts, "copied.jsonl")

        shutil.copy("audio/rec-0-0.wav", "audio/rec-0-2.wav")  # which the command names
        assert extract("in.jsonl", "out.jsonl", "new", **options).extracted == 3
        os.remove("audio/rec-0-1.wav")
        with pytest.raises(ExtractionError, match=r"line 2.*rec-0-1\.wav: No such file"):
            extract("in.jsonl", "other.jsonl", "other", **options)
