"""``relocate --overwrite`` with the input as its output."""

import os
import shutil
import signal
import stat
from pathlib import Path

import pytest
from lhotse import CutSet

from ..support.corpora import fbank_folder, files_under
from ..support.cuts import audio_cuts, feature_cuts
from ..support.data import assert_same_bits
from ..support.manifests import cli, lines, save
from ..support.processes import python


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_place(path, old, new, *options, status=0):
    return cli("relocate", path, path, "--from", old, "--to", new, "--overwrite", *options, status=status).output


def paths_in(manifest):
    return [line["features"]["storage_path"] for line in lines(Path(manifest))]


def manifest_for(name, path):
    (cut,) = feature_cuts(Path("unused/a"), "lilcom_chunky", [10])
    cut.features.storage_path = path
    Path(name).parent.mkdir(exist_ok=True)
    return save(name, [cut])


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_folder_takes_the_place_of_its_source(jobs):
    cuts = fbank_folder("data/fbank")
    expected = {name: [cut.load_features() for cut in each] for name, each in cuts.items()}
    cli("migrate", "data/fbank", "data/new")
    os.rename("data/fbank", "data/old")
    os.rename("data/new", "data/fbank")
    before, untouched = files_under("data"), os.stat("data/fbank/supervisions.jsonl")

    refusal = cli("relocate", "data/fbank", "./data/fbank/", "--from", "data/new", "--to", "data/fbank", status=2)
    assert "--overwrite" in refusal.output and files_under("data") == before
    assert "no storage path starts" in in_place("data/fbank", "typo", "elsewhere", status=2)
    assert "does not resolve" in in_place("data/fbank", "data/new", "typo", "-j", jobs, status=2)
    assert files_under("data") == before

    assert "Rewrote 4 manifests in place: 9 of 9" in in_place("data/fbank", "data/new", "data/fbank", "-j", jobs)
    for name, arrays in expected.items():
        for cut, array in zip(CutSet.from_file(f"data/fbank/{name}"), arrays, strict=True):
            assert_same_bits(cut.load_features(), array)
    after = files_under("data")
    assert after.keys() == before.keys() and os.stat("data/fbank/supervisions.jsonl").st_ino == untouched.st_ino
    assert "5 manifests had no path left" in in_place("data/fbank", "data/new", "data/fbank")
    assert files_under("data") == after


@pytest.mark.parametrize(
    "old, new, path, expected",
    [
        ("data", "data/v2", "data/a.lca", "data/v2/a.lca"),
        ("data/v2", "data", "data/v2/v2/a.lca", "data/v2/a.lca"),
        (".", "ssd", "a.lca", "ssd/a.lca"),
        ("s3://b", "s3://b/v2", "s3://b/a.lca", "s3://b/v2/a.lca"),
    ],
)
def test_a_second_run_moves_nothing(old, new, path, expected):
    manifest_for("cuts.jsonl", path)
    for slash in ("", "/"):
        in_place("cuts.jsonl", old + slash, new + slash, "--no-check")
        assert paths_in("cuts.jsonl") == [expected]
    manifest_for("cuts.jsonl", path)  # as from a backup, which the receipt must not vouch for
    in_place("cuts.jsonl", old, new, "--no-check")
    assert paths_in("cuts.jsonl") == [expected]


def test_a_second_run_moves_no_audio():
    save("cuts.jsonl", audio_cuts(Path("audio"), 1))
    for new in ("audio/v2", "audio/v2", "disk", "disk"):
        old = "audio/v2" if new == "disk" else "audio"
        cli("relocate", "cuts.jsonl", "cuts.jsonl", "--audio-from", old, "--audio-to", new, "--no-check", "--overwrite")
        assert CutSet.from_file("cuts.jsonl")[0].recording.sources[0].source == f"{new}/rec-0-0.wav"


@pytest.mark.parametrize("options", [[], ["--no-check"]])
def test_without_its_receipt_a_second_run_is_refused(options):
    manifest_for("m/cuts.jsonl", "unused/a.lca")
    os.renames("unused/a.lca", "unused/v2/a.lca")
    in_place("m", "unused", "unused/v2", *options)
    (receipt,) = Path("m").glob(".*")
    receipt.unlink()
    in_place("m", "unused", "unused/v2", *options, status=2)
    assert paths_in("m/cuts.jsonl") == ["unused/v2/a.lca"]


def test_links_permissions_and_indexes():
    manifest_for("m/cuts.jsonl", "data/a.lca")
    manifest_for("m/other.jsonl", "elsewhere/a.lca")
    os.symlink("cuts.jsonl", "m/link.jsonl")
    os.link("m/cuts.jsonl", "m/hard.jsonl")
    os.chmod("m/cuts.jsonl", 0o440)
    changed = ["m/cuts.jsonl", "m/link.jsonl", "m/hard.jsonl"]
    for name in [*changed, "m/other.jsonl"]:
        Path(f"{name}.idx").touch()

    assert "Rewrote 2 manifests" in in_place("m", "data", "data/v2", "--no-check")
    assert [paths_in(name) for name in changed] == [["data/v2/a.lca"]] * 3
    assert os.path.islink("m/link.jsonl")
    assert stat.S_IMODE(os.stat("m/cuts.jsonl").st_mode) == 0o440
    assert list(Path().rglob("*.idx")) == [Path("m/other.jsonl.idx")]


@pytest.mark.parametrize("new", ["ssd", "data/v2"])
@pytest.mark.parametrize(
    "link, target, given",
    [
        ("m/musan.jsonl", "../shared/musan.jsonl", "m"),
        ("m/musan.jsonl", "../shared/musan.jsonl", "m/musan.jsonl"),
        ("m/noise", "../shared", "m"),
    ],
)
def test_another_recipes_manifest_is_changed_only_by_its_own_path(link, target, given, new):
    manifest_for("shared/musan.jsonl", "data/a.lca")
    manifest_for("m/cuts.jsonl", "data/a.lca")
    os.symlink(target, link)
    assert os.path.realpath("shared/musan.jsonl") in in_place(given, "data", new, "--no-check", status=2)
    assert paths_in("shared/musan.jsonl") == paths_in("m/cuts.jsonl") == ["data/a.lca"]
    for path in ("shared/musan.jsonl", "m"):
        in_place(path, "data", new, "--no-check")
    assert paths_in("shared/musan.jsonl") == paths_in("m/cuts.jsonl") == [f"{new}/a.lca"]


def test_a_slip_is_not_taken_for_a_finished_move():
    manifest_for("cuts.jsonl", "data/gone/a.lca")
    assert "no storage path starts with 'typo'" in in_place("cuts.jsonl", "typo", "data", status=2)
    save("audio.jsonl", audio_cuts(Path("audio"), 1))
    command = ["relocate", "audio.jsonl", "audio.jsonl", "--audio-from", "typo", "--audio-to", "audio", "--overwrite"]
    assert "no path left" in cli(*command).output
    shutil.rmtree("audio")
    assert "no audio path starts with 'typo'" in cli(*command, status=2).output


def test_a_migration_does_not_take_the_rewritten_manifest_for_its_own(cuts):
    cli("migrate", "cuts.jsonl", "out.jsonl", "new")
    in_place("out.jsonl", "new", "/ssd", "--no-check")
    assert "--overwrite" in cli("migrate", "cuts.jsonl", "out.jsonl", "new", status=2).output
    assert "4 already there" in cli("migrate", "cuts.jsonl", "out.jsonl", "new", "--overwrite").output


#: The command, which is killed just before or just after one of its renamings.
_KILLED = """
import itertools, os, signal, sys
from lhotse_chunkstore.cli import main
fatal, moments, replace = int(sys.argv.pop(1)), itertools.count(), os.replace
def pass_a_moment():
    if next(moments) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
os.replace = lambda *paths: (pass_a_moment(), replace(*paths), pass_a_moment())
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("new, renamings", [("data/v2", 4), ("ssd", 2)])
def test_a_kill_at_any_moment_is_finished_by_the_same_command(tmp_path, new, renamings):
    names = ["m/a.jsonl", "m/b.jsonl"]
    for moment in range(2 * renamings):
        shutil.rmtree("m", ignore_errors=True)
        for name in names:
            manifest_for(name, "data/a.lca")
        command = ["relocate", "m", "m", "--from", "data", "--to", new, "--overwrite", "--no-check"]
        python(_KILLED, moment, *command, cwd=tmp_path, status=-signal.SIGKILL)
        assert all(paths_in(name) in (["data/a.lca"], [f"{new}/a.lca"]) for name in names)
        cli(*command)
        assert [paths_in(name) for name in names] == [[f"{new}/a.lca"]] * 2
        assert not list(Path("m").glob("*.partial"))
