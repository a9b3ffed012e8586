"""Counts read as English, and the package runs as a module."""

import os
import re
import sys
from pathlib import Path

import pytest

from lhotse_chunkstore.plurals import counted
from lhotse_chunkstore.progress import progress_bar

from ..support.archives import damage
from ..support.cuts import audio_cuts, feature_cuts
from ..support.manifests import assert_migrated, cli, lines, save
from ..support.processes import program, run

#: A count of one with a plural noun or verb, a hedge, or a form that was never chosen.
_NOT_ENGLISH = re.compile(
    r"(?<![\d.,-])\b1 ((other|storage|audio) )?(\w+ (are|were|have)|(?!has|is|was)[a-z]+s)\b|\(s\)|\[s\]|\[[\w ]+\|"
)


@pytest.mark.parametrize(
    "count, text",
    [(0, "0 cuts were read"), (1, "1 cut was read"), (2, "2 cuts were read"), (1001, "1,001 cuts were read")],
)
def test_words_agree_with_their_count(count, text):
    assert counted(count, "cut[s] [was|were] read") == text


@pytest.mark.slow
def test_every_command_on_one_of_everything(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = []

    def command(text, status=0):
        printed.append(cli(*text.split(), status=status).output)

    save("audio.jsonl", audio_cuts(Path("audio"), 1))
    command("extract audio.jsonl cuts.jsonl feats --dry-run")
    command("extract audio.jsonl cuts.jsonl feats")
    command("extract cuts.jsonl same.jsonl feats --missing-only")
    command("export cuts.jsonl plain.jsonl plain --to lilcom_chunky")

    save("old/cuts.jsonl", feature_cuts(Path("old/a"), "lilcom_chunky", [100]))
    Path("old/notes.txt").touch()
    for options in ("--recompress --trim --dry-run", "--recompress --codec rice", "--recompress --codec rice"):
        command(f"migrate old new {options}")
    for each in ("info old", "info new", "verify new", "verify old new --archives-only", "ls old/cuts.jsonl"):
        command(each)
    command("relocate old moved --from old --to /elsewhere --no-check")
    for _ in range(2):
        command("relocate moved moved --from /elsewhere --to /again --no-check --overwrite")

    features = lines(Path("new/cuts.jsonl"))[0]["features"]
    damage(features["storage_path"], features["storage_key"])
    command("verify new", status=1)
    command("migrate new again --skip-errors", status=2)
    command("migrate old new --recompress --codec rice")
    os.remove("old/a.lca")
    command("migrate old none --dry-run", status=1)

    text = "".join(printed)
    assert [line for line in text.splitlines() if _NOT_ENGLISH.search(line)] == []
    for phrase in ("1 manifest, 1 cut, 1 array", "1 other file was", "1 of 1 cut affected", "1 array was copied again"):
        assert phrase in text


@pytest.mark.parametrize("total", [None, 1])
def test_a_progress_bar_at_one(capsys, total):
    with progress_bar("Listing", " cuts", True, total, delay=0) as bar:
        bar.update()
    shown = capsys.readouterr().err
    assert ("1/1" if total else "1 so far") in shown and not _NOT_ENGLISH.search(shown)


@pytest.mark.slow
def test_the_module_is_the_command():
    as_module = run(sys.executable, "-m", "lhotse_chunkstore", "--help").stdout
    as_command = run(program("lhotse-chunkstore"), "--help").stdout
    assert as_module == as_command.replace("Usage: lhotse-chunkstore", "Usage: python -m lhotse_chunkstore")


@pytest.mark.slow
def test_the_module_with_spawned_workers(tmp_path, cuts):
    spawning = (
        "import multiprocessing, runpy; multiprocessing.set_start_method('spawn');"
        "runpy.run_module('lhotse_chunkstore', run_name='__main__', alter_sys=True)"
    )
    done = run(sys.executable, "-c", spawning, "migrate", "cuts.jsonl", "out.jsonl", "new", "-j", 2)
    assert done.stdout.count("4 copied") == 1
    assert_migrated(cuts, "out.jsonl")
