import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from lhotse import CutSet

from lhotse_chunkstore.archive.format import parse_key
from lhotse_chunkstore.codec.engine import ENGINE

from ..support.archives import damage, flip, open_writer, put, store
from ..support.cuts import feature_cuts
from ..support.data import assert_same_bits, logmel
from ..support.manifests import assert_migrated, cli, findings, lines, save
from ..support.processes import program, python, run


@pytest.mark.parametrize("jobs", [1, 2])
def test_verify_goes_on_after_damage(cuts, jobs):
    assert "Checked 4 arrays: 0 problems" in cli("verify", "data", "-j", jobs).stdout
    keys = [parse_key(cut.features.storage_key) for cut in cuts]
    flip("data/a.lcs", keys[0].offset + 9)
    damage("data/a.lcs", str(keys[2]))
    report = findings("data/a.lcs", "-j", jobs)
    found = [(each["kind"], each["offset"], each["name"]) for each in report["findings"]]
    assert found == [("corrupt", keys[0].offset, None), ("corrupt", keys[2].offset, "a-2")] and report["arrays"] == 3


@pytest.mark.slow
def test_verify_sees_a_flip_in_any_byte(tmp_path):
    store(tmp_path / "a.lcs", [logmel(2, 5), np.arange(3), np.zeros(0)])
    for offset in range(os.path.getsize(tmp_path / "a.lcs")):
        flip(tmp_path / "a.lcs", offset, offset % 8)
        assert [each["kind"] for each in findings(tmp_path / "a.lcs")["findings"]] == ["corrupt"], offset
        flip(tmp_path / "a.lcs", offset, offset % 8)


def test_verify_tells_an_unfinished_tail_from_corruption(cuts):
    os.truncate("data/a.lcs", os.path.getsize("data/a.lcs") - 100)
    assert [each["kind"] for each in findings("data/a.lcs", status=3)["findings"]] == ["unfinished"]
    assert [(each["kind"], each["name"]) for each in findings("cuts.jsonl")["findings"]] == [("truncated", "a-3")]


@pytest.mark.parametrize("jobs", [1, 2])
def test_verify_names_and_splits_the_cuts(tmp_path, cuts, jobs):
    gone, other = (
        feature_cuts(tmp_path / "gone", "chunkstore", [50])[0],
        feature_cuts(tmp_path / "other", "numpy_files", [50])[0],
    )
    os.remove(gone.features.storage_path)
    damage("data/a.lcs", cuts[1].features.storage_key)
    save(tmp_path / "cuts.jsonl", [*cuts[:3], cuts[3].mix(cuts[1], preserve_id="left"), gone, other])
    result = cli("verify", "cuts.jsonl", "--sound", "ok.jsonl", "--bad", "redo.jsonl", "-j", jobs, status=1)
    assert [line["id"] for line in lines(tmp_path / "ok.jsonl")] == ["a-0", "a-2", "other-0"]
    assert [line["id"] for line in lines(tmp_path / "redo.jsonl")] == ["a-1", "a-3", "gone-0"]
    for text in (
        "corrupt: cuts.jsonl, line 2, cut 'a-1'",
        "missing: cuts.jsonl, line 5",
        "3 of 6 cuts",
    ):
        assert text in result.stdout


def test_verify_notices_an_empty_file_and_a_wrong_frame_count(tmp_path, cuts):
    (tmp_path / "empty.lcs").touch()
    assert findings("empty.lcs", status=3)["unfinished"] == 1
    cuts[0].features.num_frames = 5
    assert "declares shape (5, 80)" in findings(save(tmp_path / "cuts.jsonl", cuts))["findings"][0]["message"]


def test_relocate_looks_inside_a_kaldi_script_and_for_other_backends(tmp_path, cuts):
    moving = ["relocate", "cuts.jsonl", "moved.jsonl", "--from", tmp_path / "old", "--to", "new"]
    kaldi = feature_cuts(tmp_path / "old/k", "kaldiio", [50])
    save(tmp_path / "cuts.jsonl", kaldi)
    os.rename("old", "new")
    assert "Edit the paths in it too" in cli(*moving, status=2).output
    kaldi[0].features.storage_type, kaldi[0].features.storage_path = "custom", f"{tmp_path}/old/else"
    save(tmp_path / "cuts.jsonl", kaldi)
    assert "nothing is there" in cli(*moving, status=2).output


def test_info_and_ls(cuts):
    store("data/b.lcs", [np.arange(40)])
    info = json.loads(cli("info", "data", "--json").stdout)
    size = os.path.getsize("data/a.lcs") + os.path.getsize("data/b.lcs")
    assert (info["arrays"], info["frames"], info["bytes"], info["kernel"]) == (
        5,
        500,
        size,
        ENGINE.kernel_name,
    )
    assert info["bits_per_value"] == size * 8 / (460 * 80 + 40)
    assert info["codecs"][0] == {
        "codec": "lilcom",
        "dtype": "float32",
        "tick_power": -5,
        "max_error": 1 / 64,
        "arrays": 4,
    }
    text = cli("info", "data").stdout
    assert "lossless, int64, exact: 1 array\n" in text and f"bits per value  {info['bits_per_value']:.2f}\n" in text
    listed = json.loads(cli("ls", "data/a.lcs", "--json").stdout)
    assert [(each["name"], each["key"], each["shape"]) for each in listed] == [
        (cut.id, cut.features.storage_key, [cut.num_frames, 80]) for cut in cuts
    ]
    flip("data/a.lcs", 20)
    assert len(cli("ls", "data/a.lcs", status=1).stdout.splitlines()) == 3
    assert "damaged" in cli("info", "data/a.lcs", status=1).stdout


def test_names_cannot_steer_the_terminal(tmp_path):
    with open_writer(tmp_path / "a.lcs") as writer:
        key = put(writer, logmel(50), "é\x1b[2J\nfake\u202e\x9b")
    damage(tmp_path / "a.lcs", key)
    for result in (cli("ls", tmp_path / "a.lcs"), cli("verify", tmp_path / "a.lcs", status=1)):
        assert r"é\x1b[2J\nfake\u202e\x9b" in result.stdout and result.stdout.replace("\n", "").isprintable()


@pytest.mark.slow
def test_show_saves_values_and_pictures(cuts):
    image = pytest.importorskip("matplotlib.image")
    for source, name in [
        ("data/a.lcs", "a-1"),
        ("data/a.lcs", cuts[1].features.storage_key),
        ("cuts.jsonl", "a-1"),
    ]:
        cli("show", source, name, "-o", "out.npy", "--start", 5, "--stop", 90, "--overwrite")
        assert_same_bits(np.load("out.npy"), cuts[1].load_features()[5:90])
        cli("show", source, name, "-o", "out.png", "--overwrite")
        assert image.imread("out.png")[100:300, 200:900, :3].std() > 0.1
    long = np.arange(3_000_000) % 1000
    store("long.lcs", [long])
    assert "--overwrite" in cli("show", "long.lcs", "array-0", "-o", "out.npy", status=2).output
    cli("show", "long.lcs", "array-0", "-o", "long.npy")
    cli("show", "long.lcs", "array-0", "-o", "long.png")
    assert_same_bits(np.load("long.npy"), long)


def test_relocate(tmp_path, cuts):
    other = feature_cuts(tmp_path / "data-other/b", "chunkstore", [50])
    save(tmp_path / "cuts.jsonl", [*cuts, *other])
    moving = ["relocate", "cuts.jsonl", "moved.jsonl", "--from", f"{tmp_path}/data/", "--to", "ssd"]
    assert "line 1, cut 'a-0': the new path does not resolve" in cli(*moving, status=2).output
    store("ssd/a.lcs", [logmel(999)])
    assert "does not hold the array" in cli(*moving, status=2).output and not os.path.exists("moved.jsonl")
    cli(*moving, "--no-check")
    shutil.copy("data/a.lcs", "ssd")
    assert "4 of 5" in cli(*moving).stdout
    assert_migrated([*cuts, *other], "moved.jsonl")
    cli("relocate", "moved.jsonl", "absolute.jsonl", "--from", ".", "--to", tmp_path)
    assert CutSet.from_file("absolute.jsonl")[0].features.storage_path == f"{tmp_path}/ssd/a.lcs"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("info nothing.lcs", "no such file"),
        ("ls /dev/null", "not a regular file"),
        ("ls nothing.jsonl", "cannot read it"),
        ("verify nothing.lcs", "no such file"),
        ("ls data", "not a regular file"),
        ("verify nothing.jsonl", "cannot read it"),
        ("verify empty", "no .lcs archive"),
        ("verify data --bad x.jsonl", "split manifests"),
        ("verify cuts.jsonl --sound cuts.jsonl", "would overwrite"),
        ("verify cuts.jsonl --sound x.jsonl --bad x.jsonl", "would overwrite"),
        ("show data/a.lcs nobody -o x.png", "no record is named"),
        ("show cuts.jsonl nobody -o x.png", "no cut with id"),
        ("show data/a.lcs a-0 -o x.jpg", ".png or a .npy"),
        ("show data/a.lcs a-0 -o x.png --start 500", "nothing to draw"),
        ("show data/a.lcs a-0 -o cuts.jsonl/x.npy", "cannot write it"),
        ("relocate cuts.jsonl x.jsonl --from /elsewhere --to b", "no storage path starts with"),
        ("migrate nothing.jsonl x.jsonl new", "cannot read it"),
        ("migrate cuts.jsonl x.txt new", "must end in"),
        ("migrate cuts.jsonl x.jsonl cuts.jsonl", "cannot open it for writing"),
        ("migrate cuts.jsonl x.jsonl memory://new", "mounted folder"),
        ("migrate cuts.jsonl x.jsonl new --tick-power -8", "goes with --recompress"),
        ("migrate cuts.jsonl x.jsonl new --import no_such_module", "Cannot import"),
        ("migrate cuts.jsonl x.jsonl new --import ./reader.py", "Cannot import"),
        ("migrate cuts.jsonl x.jsonl new -j 0", "--jobs"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(tmp_path, cuts, arguments, message):
    os.mkdir("empty")
    before = sorted(tmp_path.rglob("*"))
    assert message in cli(*arguments.split(), status=2).output
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_commands_import_neither_torch_nor_lhotse(tmp_path, cuts):
    code = """
import sys
from lhotse_chunkstore.cli import main
for line in ["info data", "ls data/a.lcs", "verify data cuts.jsonl", "show data/a.lcs a-0 -o x.npy",
             "migrate cuts.jsonl x.jsonl new"]:
    main(line.split(), standalone_mode=False)
print({"torch", "lhotse"} & set(sys.modules))
"""
    assert python(code, cwd=tmp_path).stdout.endswith("set()\n")


@pytest.mark.slow
def test_the_installed_command_has_help_and_ends_quietly_in_a_pipe(tmp_path):
    assert "Exit status" in run(program("lhotse-chunkstore"), "--help").stdout
    store(tmp_path / "a.lcs", [np.array([i]) for i in range(3000)])
    command = [program("lhotse-chunkstore"), "ls", tmp_path / "a.lcs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as listing:
        listing.stdout.readline()
        listing.stdout.close()
        assert listing.stderr.read() == b""
