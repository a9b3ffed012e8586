"""``info`` and ``relocate`` on folders of manifests."""

import json
import os
import shutil
from pathlib import Path

import pytest
from lhotse import CutSet
from lhotse.audio import AudioSource

from ..support.corpora import fbank_folder, files_under
from ..support.cuts import audio_cuts, feature_cuts
from ..support.data import assert_same_bits
from ..support.manifests import cli, save


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return fbank_folder(backend="chunkstore")


def info(*paths, status=0):
    return json.loads(cli("info", "--json", *paths, status=status).stdout)


def test_info_counts_a_repeated_cut_once(tree):
    summary = info("data/fbank")
    assert summary["hours"] == summary["stored_hours"] == pytest.approx(6.4 / 3600)
    assert (summary["cuts"], summary["arrays"], summary["unreferenced_archives"]) == (5, 5, [])
    assert summary["bytes_in_use"] == summary["bytes"]


def test_info_shows_where_the_space_goes_and_deletes_nothing(tree, tmp_path):
    feature_cuts(tmp_path / "data/fbank/forgotten", "chunkstore", [500])
    used, _ = feature_cuts(tmp_path / "data/fbank/half", "chunkstore", [360, 360])
    save("data/fbank/cuts_test.jsonl", [used.truncate(duration=1).pad(2)])
    before = files_under(".")
    summary, size = info("data/fbank"), os.path.getsize("data/fbank/forgotten.lcs")
    assert summary["unreferenced_archives"] == [{"path": "data/fbank/forgotten.lcs", "bytes": size}]
    unused = size + os.path.getsize("data/fbank/half.lcs") / 2
    assert summary["bytes"] - summary["bytes_in_use"] == pytest.approx(unused, rel=0.01)
    assert (summary["hours"], summary["stored_hours"]) == pytest.approx((8.4 / 3600, 10 / 3600))
    assert "data/fbank/forgotten.lcs" in cli("info", "data/fbank").stdout and files_under(".") == before


def test_the_archives_of_a_copied_or_moved_folder_are_in_use(tree):
    shutil.copytree("data/fbank", "copy")
    assert info("copy")["unreferenced_archives"] == []
    shutil.rmtree("data")
    assert info("copy")["unreferenced_archives"] == []


def test_a_manifest_that_cannot_be_read_puts_the_list_in_doubt(tree):
    os.truncate("data/fbank/cuts_dev.jsonl.gz", 30)
    result = cli("info", "data/fbank", status=1)
    assert "cuts_dev.jsonl.gz" in result.stderr and "Those that could not be read may" in result.stdout


def test_archives_with_no_manifest_are_not_called_unreferenced(tree):
    for manifest in Path("data").rglob("*.jsonl*"):
        manifest.unlink()
    assert (info("data")["bytes_in_use"], info("data")["unreferenced_archives"]) == (None, [])


@pytest.mark.parametrize("jobs", [1, 2])
def test_relocate_takes_a_folder(tree, jobs):
    expected = {name: [cut.load_features() for cut in cuts] for name, cuts in tree.items()}
    os.rename("data/fbank", "ssd")
    for _ in range(2):
        summary = cli("relocate", "ssd", "data/fbank", "--from", "data/fbank", "--to", "ssd", "-j", jobs).stdout
        assert "9 of 9 storage paths" in summary and "5 manifests" in summary
    for name, arrays in expected.items():
        for cut, values in zip(CutSet.from_file(f"data/fbank/{name}"), arrays, strict=True):
            assert_same_bits(cut.load_features(), values)
    assert os.path.exists("data/fbank/supervisions.jsonl")
    assert "no storage path starts" in cli("relocate", "ssd", "x", "--from", "typo", "--to", "ssd", status=2).output
    assert not os.path.exists("x")


def test_relocate_moves_audio_at_any_depth_and_in_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, piped, target = audio_cuts(tmp_path / "audio", 3)
    piped.recording.sources = [AudioSource("command", [0], f"cat '{piped.recording.sources[0].source}' | cat")]
    plain.target = target.recording
    cuts = [plain, piped, piped.mix(target)]
    expected = [cut.load_audio() for cut in cuts]
    command = ["relocate", save("cuts.jsonl", cuts), "moved.jsonl", "--audio-from", tmp_path / "audio"]
    assert "does not resolve" in cli(*command, "--audio-to", "new place", status=2).output
    os.rename("audio", "new place")
    for _ in range(2):
        assert "5 of 5 audio paths" in cli(*command, "--audio-to", "new place").stdout
    moved = list(CutSet.from_file("moved.jsonl"))
    for cut, samples in zip(moved, expected, strict=True):
        assert_same_bits(cut.load_audio(), samples)
    assert moved[0].target.load_audio().size == target.num_samples
    assert "--audio-to" in cli(*command, status=2).output


@pytest.mark.parametrize(
    ("command", "place", "moves"),
    [
        ("dd status=none if={}", "new", True),
        ("cat <{}", "new", True),
        ("sh -c 'cat {}'", "new", True),
        ("cat {}", "new place", True),
        ("sh -c 'cat {}'", "new place", False),
        ("cat {}*", "new", False),
        ("cat ol\\d/rec-0-0.wav", "new", True),
    ],
)
def test_relocate_moves_a_path_inside_a_word_or_fails(tmp_path, monkeypatch, command, place, moves):
    monkeypatch.chdir(tmp_path)
    (cut,) = audio_cuts(Path("old"), 1)
    cut.recording.sources = [AudioSource("command", [0], command.format(cut.recording.sources[0].source))]
    expected = cut.load_audio()
    os.rename("old", place)
    options = "--audio-from", "old", "--audio-to", place
    cli("relocate", save("cuts.jsonl", [cut]), "moved.jsonl", *options, status=0 if moves else 2)
    if moves:
        assert_same_bits(CutSet.from_file("moved.jsonl")[0].load_audio(), expected)
    assert os.path.exists("moved.jsonl") == moves


def test_relocate_tells_a_folder_from_the_format_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (cut,) = audio_cuts(Path("audio"), 1)
    cut.recording.sources = [
        AudioSource("command", [0], "sox wav/a.flac -t wav - | ffmpeg -i - -i file:wav/b -f wav -")
    ]
    cli("relocate", save("cuts.jsonl", [cut]), "moved.jsonl", "--audio-from", "wav", "--audio-to", "new", "--no-check")
    (source,) = CutSet.from_file("moved.jsonl")[0].recording.sources
    assert source.source == "sox new/a.flac -t wav - | ffmpeg -i - -i file:new/b -f wav -"


def test_relocate_moves_a_file_url_in_a_command_only_to_an_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (cut,) = audio_cuts(Path("audio"), 1)
    cut.recording.sources = [AudioSource("command", [0], "curl file:///old/a.wav")]
    command = "relocate", save("cuts.jsonl", [cut]), "moved.jsonl", "--no-check", "--audio-from", "/old", "--audio-to"
    cli(*command, "new", status=2)
    cli(*command, "/new")
    assert "curl file:///new/a.wav" in Path("moved.jsonl").read_text()
