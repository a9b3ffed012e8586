"""Manifests are read in any format, and a bad one is named with its cause."""

import gzip
import json

import numpy as np
import pytest
import yaml
from lhotse import CutSet, MultiCut, SupervisionSegment, load_manifest
from lhotse.features.io import NumpyHdf5Writer
from lhotse.utils import fastcopy

from lhotse_chunkstore import ManifestError, migrate
from lhotse_chunkstore.manifests.reader import read_manifest

from ..support.cuts import audio_cuts, feature_cut, feature_cuts
from ..support.data import assert_same_bits, logmel
from ..support.manifests import assert_migrated, cli, lines, save

STORAGE = ("storage_type", "storage_path", "storage_key")


def without_storage(node):
    if isinstance(node, dict):
        return [(key, None if key in STORAGE else without_storage(value)) for key, value in node.items()]
    return [without_storage(each) for each in node] if isinstance(node, list) else repr(node)


@pytest.fixture
def cuts(tmp_path):
    cuts = list(feature_cuts(tmp_path / "old", "lilcom_chunky", [50, 60]))
    cuts[0].supervisions = [SupervisionSegment("s", cuts[0].id, 0, 0.5, text="naïve 你好 \u2028 😀")]
    return cuts


def test_every_reference_at_any_depth_is_copied_once(tmp_path, run):
    a, b, c = feature_cuts(tmp_path / "old", "lilcom_hdf5", [100, 120, 80])
    with NumpyHdf5Writer(tmp_path / "extras") as writer:
        a.tokens = writer.store_array("tokens", np.arange(100, dtype="i2"), frame_shift=0.01, temporal_dim=0)
        vector = writer.store_array("vector", np.linspace(0, 1, 16))
        channels = feature_cut("channels", logmel(50).reshape(50, 40, 2), writer).features
    a.supervisions = [SupervisionSegment("s", a.id, 0, 1, custom={"speaker_vector": vector})]
    cuts = [
        a,
        b.mix(c, snr=10).append(a).pad(5),
        MultiCut("multi", 0, 0.5, [0, 1], features=channels),
        *audio_cuts(tmp_path, 1),
    ]
    report = run(cuts)
    assert (report.cuts, report.arrays, report.copied) == (4, 6, 6)
    assert "hdf5" not in json.dumps(lines(tmp_path / "out.jsonl")).replace(str(tmp_path), "")
    assert without_storage(lines(tmp_path / "out.jsonl")) == without_storage(lines(tmp_path / "in.jsonl"))
    new = list(CutSet.from_file(tmp_path / "out.jsonl"))
    for before, after in zip(cuts[:3], new, strict=False):
        assert_same_bits(after.load_features(), before.load_features())
    assert_same_bits(new[0].load_tokens(), a.load_tokens())
    assert_same_bits(new[0].supervisions[0].load_speaker_vector(), vector.load())


def test_unknown_fields_and_odd_numbers_survive(tmp_path, run, cuts):
    item = cuts[0].to_dict() | {"later": [2**80, float("nan"), 1.0, 1e-7, "\ud83d", None]}
    item["features"] = {"array": item["features"], "frame_shift": 0.01}
    (tmp_path / "in.jsonl").write_text(json.dumps(item))
    assert run().copied == 1
    assert without_storage(lines(tmp_path / "out.jsonl")) == without_storage([item])


@pytest.mark.parametrize("name", ["in.jsonl", "in.jsonl.gz", "in.json", "in.json.gz", "in.yaml", "in.v1.yaml.gz"])
@pytest.mark.parametrize("output", ["out.jsonl.gz", "sub/out.json", "out.yaml"])
def test_any_format_to_any_other(tmp_path, cuts, name, output):
    migrate(save(tmp_path / name, cuts), tmp_path / output, tmp_path / "new", progress=False)
    assert_migrated(cuts, tmp_path / output)
    assert load_manifest(tmp_path / output)[0].supervisions == cuts[0].supervisions


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.yaml"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: (
            ("\n" + text.replace("\n", "\n  \n") + "\n\n").encode() if "{" in text else f"\n{text}\n\n".encode()
        ),
        lambda text: text.rstrip().encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_byte_order_marks_line_ends_and_blank_lines(tmp_path, cuts, name, resave):
    path = save(tmp_path / name, cuts)
    path.write_bytes(resave(path.read_text(encoding="utf-8")))
    assert [entry.item for entry in read_manifest(str(path))] == [cut.to_dict() for cut in cuts]


def test_in_memory_data_and_yaml_anchors(tmp_path, cuts):
    shared = cuts[0].to_dict()
    items = [
        shared,
        shared | {"id": "twin"},
        fastcopy(cuts[1], features=cuts[1].features.move_to_memory()).to_dict(),
    ]
    (tmp_path / "in.yaml").write_text(yaml.safe_dump(items))
    assert "*id001" in (tmp_path / "in.yaml").read_text()
    assert migrate(tmp_path / "in.yaml", tmp_path / "out.yaml", tmp_path / "new", progress=False).arrays == 1
    for new, old in zip(load_manifest(tmp_path / "out.yaml"), [cuts[0], *cuts], strict=True):
        assert_same_bits(new.load_features(), old.load_features())
    with pytest.raises(ManifestError, match="cannot be written as JSON.*yaml"):
        migrate(tmp_path / "in.yaml", tmp_path / "out.jsonl", tmp_path / "new", progress=False)
    assert not list(tmp_path.glob("*out.jsonl*"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.jsonl", b'{"id": "a"}\n\n{"id": \n', "in.jsonl, line 3: it is not valid JSON"),
        ("in.jsonl", b"[1, 2]\n", "line 1: it is not a cut"),
        ("in.json", b'{"id": "a"}\n{"id": "b"}\n', "line 1: it is not a JSON list.*name the file .jsonl"),
        ("in.json", b"[{},\n{}", "line 2: it is not a JSON list.*column 3"),
        ("in.json", b"[{}]\n[{}]", "line 2: .*Extra data"),
        ("in.yaml", b"- id: [a\n- b", "not valid YAML"),
        ("in.yaml", b"- day: 2024-13-45", "not valid YAML"),
        ("in.yaml", b"id: a", "not a list"),
        ("in.jsonl.gz", gzip.compress(b"{}\n" * 50, mtime=0)[:-9], "in.jsonl.gz: cannot read it"),
        ("in.csv", b"", "must end in .jsonl"),
    ],
)
def test_a_bad_manifest_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ManifestError, match=message):
        migrate(tmp_path / name, tmp_path / "out.jsonl", tmp_path / "new", progress=False)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("name", ["in.jsonl", "in.json", "in.yaml", "in.jsonl.gz"])
@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_text_that_is_not_utf8_is_refused_and_not_passed_over_in_a_folder(tmp_path, cuts, name, encoding):
    folder = tmp_path / "data"
    folder.mkdir()
    save(folder / "good.jsonl", cuts)
    item = cuts[1].to_dict() | {"id": "café"}
    content = json.dumps(item if ".jsonl" in name else [item], ensure_ascii=False).encode(encoding)
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    message = f"{name}: cannot read it: it is not UTF-8 text. Convert the file"
    for manifest, output in [(folder / name, tmp_path / "out.jsonl"), (folder, tmp_path / "out")]:
        assert message in cli("migrate", manifest, output, tmp_path / "new", "--skip-errors", status=2).output
        assert not output.exists()
    assert message in cli("verify", folder, status=1).output


def test_a_late_byte_that_is_not_utf8_is_said_to_follow_the_last_line_read(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes(b'{"id": "a"}\n' * 50_000 + b'{"id": "caf\xe9"}\n')
    entries = []
    with pytest.raises(ManifestError, match="not UTF-8") as refusal:
        entries.extend(read_manifest(str(path)))
    assert f"after line {entries[-1].line}:" in str(refusal.value)


def test_a_file_that_ends_inside_a_character_is_cut_off_and_its_whole_cuts_can_be_saved(tmp_path, cuts):
    path = save(tmp_path / "in.jsonl", cuts)
    path.write_bytes(path.read_bytes() + '{"id": "你'.encode()[:-1])
    assert "it is cut off" in cli("verify", path, "--sound", tmp_path / "out.jsonl", status=1).output
    assert len(lines(tmp_path / "out.jsonl")) == len(cuts)


@pytest.mark.parametrize("shard", ["", ".000000"])
def test_a_field_of_shar_that_is_not_utf8_is_not_dropped(tmp_path, cuts, shard):
    manifest = save(tmp_path / f"cuts{shard}.jsonl", cuts)
    values = "\n".join(json.dumps({"cut_id": cut.id, "label": "a"}) for cut in cuts)
    (tmp_path / f"label{shard}.jsonl").write_bytes(values.encode("utf-16"))
    with pytest.raises(ManifestError, match="label.*not UTF-8"):
        migrate(manifest, tmp_path / "out.jsonl", tmp_path / "new", progress=False)


def test_an_empty_manifest_and_a_stale_index(tmp_path, run):
    (tmp_path / "in.jsonl").touch()
    (tmp_path / "out.jsonl.idx").write_bytes(b"old")
    assert run().cuts == 0
    assert (tmp_path / "out.jsonl").read_text() == "" and not (tmp_path / "out.jsonl.idx").exists()


def test_a_relative_folder_stays_relative(tmp_path, monkeypatch, cuts):
    monkeypatch.chdir(tmp_path)
    migrate(save(tmp_path / "in.jsonl", cuts), "out.jsonl", "new", progress=False)
    assert lines(tmp_path / "out.jsonl")[0]["features"]["storage_path"].startswith("new/migrated-")
