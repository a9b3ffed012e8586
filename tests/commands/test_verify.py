import gzip
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet, Fbank, MonoCut
from lhotse.utils import fastcopy

from lhotse_chunkstore import Archive, ChunkStoreWriter, UnsupportedFormatError
from lhotse_chunkstore.archive import reader
from lhotse_chunkstore.codec.chunks import make_chunk

from ..archive.forgery import descriptor, forge
from ..support.archives import damage, store
from ..support.cuts import audio_cuts, feature_cut, feature_cuts
from ..support.data import logmel
from ..support.manifests import cli, findings, lines, save


def test_a_folder_is_followed_through_links_once_and_a_dead_one_is_named(tmp_path, cuts):
    (linked,) = feature_cuts(tmp_path / "ssd/b", "chunkstore", [50])
    for target, name in [("../ssd", "train"), ("../ssd", "again"), (".", "loop"), ("../ssd/b.lcs", "b.lcs")]:
        os.symlink(target, f"data/{name}")
    Path("data/._a.lcs").write_bytes(b"\0\5\26\7 attributes from macOS")
    assert findings("data", status=0)["arrays"] == json.loads(cli("info", "data", "--json").stdout)["arrays"] == 5
    damage("ssd/b.lcs", linked.features.storage_key)
    assert [each["kind"] for each in findings("data")["findings"]] == ["corrupt"]
    shutil.rmtree("ssd")
    for name in ("verify", "info"):
        assert "data/train: it is a link to ../ssd, which is not there" in cli(name, "data", status=1).output


def test_a_folders_manifests_are_checked_and_its_other_files_passed_over(tmp_path, cuts):
    save("data/cuts.jsonl.gz", cuts)
    audio_cuts(tmp_path, 1).decompose()[0].to_file("data/recordings.jsonl.gz")
    Fbank().to_yaml("data/extractor.yaml")
    Path("data/stats.json").write_text('{"mean": 1}')
    Path("data/tokens.json").write_text('["a", "b"]')
    Path("data/empty.json").touch()
    Path("data/log.jsonl").write_text("[1, 0.5]\n")
    Path("data/model.yaml").write_text("- !new:Encoder {}")
    os.symlink("gone", "data/a.wav")
    report = findings("data", status=0)
    assert (report["cuts"], report["arrays"], report["manifests"]) == (4, 4, 2) and "6 files" in report["notes"][0]
    Path("data/broken.json.gz").write_bytes(b"\x1f\x8b" + bytes(99))
    Path("data/begun.jsonl.gz").touch()
    os.remove("data/a.lcs")
    assert [each["kind"] for each in findings("data")["findings"]] == ["manifest"] * 2 + ["missing"] * 4


@pytest.fixture(params=["absolute", "relative"])
def copied(request, tmp_path, monkeypatch):
    """data/fbank holds a manifest and two archives of one name, and backup/fbank is a copy of it."""
    monkeypatch.chdir(tmp_path)
    root = tmp_path if request.param == "absolute" else Path()
    cuts = [
        cut.with_id(f"{name}-{cut.id}")
        for name in ("dev", "train")
        for cut in feature_cuts(root / "data/fbank" / name / "feats-0", "chunkstore", [50, 60], seed=len(name))
    ]
    save("data/fbank/cuts.jsonl", cuts)
    shutil.copytree("data", "backup")
    return cuts


@pytest.mark.parametrize("folder", ["backup", "backup/fbank/"])
@pytest.mark.parametrize("original", ["there", "gone", "without its manifest"])
def test_checking_a_copy_checks_the_copy(copied, folder, original):
    damage("data/fbank/dev/feats-0.lcs", copied[0].features.storage_key)
    if original != "there":
        shutil.rmtree("data") if original == "gone" else os.remove("data/fbank/cuts.jsonl")
    assert "2 files were looked for in the folder" in cli("verify", folder).stdout
    os.truncate("backup/fbank/train/feats-0.lcs", Archive("backup/fbank/train/feats-0.lcs")[1].offset)
    (finding,) = findings(folder)["findings"]
    assert (finding["name"], finding["archive"]) == (copied[3].id, "backup/fbank/train/feats-0.lcs")


def test_an_archive_that_the_copy_lacks_is_not_excused_by_the_original(copied):
    os.remove("backup/fbank/train/feats-0.lcs")
    save("data/fbank/cuts.jsonl", copied[:3])
    assert [each["kind"] for each in findings("backup")["findings"]] == ["missing"] * 2
    assert findings("data", "backup")["bad_cuts"] == 2


def test_a_copy_may_be_laid_out_otherwise(copied):
    os.renames("backup/fbank/cuts.jsonl", "backup/manifests/cuts.jsonl")
    shutil.rmtree("data/fbank/dev")
    assert findings("backup", status=0)["arrays"] == 4


def test_a_folder_fails_for_archives_that_lie_elsewhere(tmp_path, copied):
    os.mkdir("subset")
    save("subset/cuts.jsonl", copied[:2])
    cli("verify", "subset/cuts.jsonl")
    assert {finding["kind"] for finding in findings("subset")["findings"]} == {"missing"}
    feature_cuts(tmp_path / "subset/feats-0", "chunkstore", [70], seed=9)
    assert findings("subset")["bad_cuts"] == 2


def test_the_whole_shape_is_compared(tmp_path, cuts):
    with ChunkStoreWriter("extra") as writer:
        cuts[2].codes = writer.store_array("codes", np.zeros((9, 4, 2), "i2"))
        cuts[3].speaker = writer.store_array("speaker", np.array(7))
        cuts.append(feature_cut("channels", logmel(50).reshape(50, 40, 2), writer))
    cuts[0].features.num_frames += 1
    cli("verify", save("cuts.jsonl", cuts))
    cuts[1].features.num_features, cuts[2].codes.shape, cuts[3].speaker.shape = 128, [9, 4, 3], [1]
    assert [each["name"] for each in findings(save("cuts.jsonl", cuts))["findings"]] == ["a-1", "a-2", "a-3"]


@pytest.mark.parametrize("name", ["verify", "info", "ls"])
def test_one_line_for_an_archive_with_a_count_and_a_few_cuts(tmp_path, cuts, name):
    windows = CutSet.from_cuts(cuts).cut_into_windows(0.1).to_eager()
    save("cuts.jsonl", [cut.mix(cut, preserve_id="left") for cut in windows])
    os.remove("data/a.lcs")
    (line,) = [line for line in cli(name, "cuts.jsonl", status=1).output.splitlines() if "a.lcs" in line]
    assert line.endswith(f"{len(windows)} cuts affected: 'a-0-0', 'a-0-1', 'a-0-2' and {len(windows) - 3} more.")


@pytest.mark.slow
@pytest.mark.parametrize("paths", [["data"], ["data/a.jsonl", "data/b.jsonl"]])
def test_each_array_is_decoded_once_in_any_order(tmp_path, monkeypatch, paths):
    monkeypatch.chdir(tmp_path)
    keys = store("data/a.lcs", [np.array([i]) for i in range(4500)])
    for name, spelling in [("a", "data/a.lcs"), ("b", f"{tmp_path}/data/./a.lcs")]:
        references = [{"storage_type": "chunkstore", "storage_path": spelling, "storage_key": key} for key in keys * 2]
        random.Random(0).shuffle(references)
        Path(f"data/{name}.jsonl").write_text("".join(json.dumps({"id": "x", "y": each}) + "\n" for each in references))
    decoded, decode = [], reader.decode_rows
    monkeypatch.setattr(reader, "decode_rows", lambda *given: decoded.append(given[1].tag) or decode(*given))
    report = findings(*paths, status=0)
    assert len(decoded) == len(set(decoded)) == report["arrays"] == 4500 and report["cuts"] == 18_000


def test_info_and_ls_give_what_a_manifest_refers_to(tmp_path, cuts):
    other = feature_cuts(tmp_path / "old", "numpy_files", [50])[0]
    save("some.jsonl", [cuts[2], cuts[0].mix(cuts[2], preserve_id="left"), other])
    info, records = json.loads(cli("info", "some.jsonl", "--json").stdout), list(Archive("data/a.lcs"))
    assert [info[name] for name in ("cuts", "archives", "arrays", "frames", "other_arrays")] == [3, 1, 2, 220, 1]
    assert info["bytes"] == records[0].size + records[2].size
    assert json.loads(cli("info", "some.jsonl", "data", "--json").stdout)["arrays"] == 4
    listed = json.loads(cli("ls", "some.jsonl", "--json").stdout)
    assert [(each["cut"], each["key"]) for each in listed] == [("a-2", records[2].key), ("a-0", records[0].key)]
    assert "1 array in another backend" in cli("ls", "some.jsonl").stderr


@pytest.mark.parametrize("new", [{"kind": 2}, {"method": 77}])
def test_a_record_from_a_later_release_is_reported_and_passed_over(tmp_path, cuts, new):
    key = forge("later.lcs", descriptor((1, 1), 1), [make_chunk(new.get("method", 0), bytes(4))], 1, new.get("kind", 1))
    store("later.lcs", [logmel(9)], keep=True)
    report = findings("later.lcs")
    assert [(each["kind"], each["too_new"]) for each in report["findings"]] == [("unsupported", True)]
    assert report["arrays"] == (1 if "kind" in new else 2)
    if "kind" in new:
        listing = cli("ls", "later.lcs", status=1)
        assert "array-0" in listing.stdout and "Upgrade" in listing.stderr
        info = json.loads(cli("info", "later.lcs", "--json", status=1).stdout)
        assert (info["arrays"], info["damaged_bytes"]) == (1, 0) and info["too_new_bytes"]
        with pytest.raises(UnsupportedFormatError, match="Upgrade"):
            list(Archive("later.lcs"))
    cuts[0].features = fastcopy(cuts[0].features, storage_path="later.lcs", storage_key=key)
    result = cli("verify", save("cuts.jsonl", cuts), "--sound", "sound.jsonl", "--bad", "bad.jsonl", status=1)
    assert "1 cut needs a later release" in result.stdout
    assert (len(lines(tmp_path / "sound.jsonl")), len(lines(tmp_path / "bad.jsonl"))) == (3, 0)


@pytest.mark.parametrize("kind", ["shar", "shar_ptr_array"])
def test_shar_without_its_tar_files_is_refused_or_fails(cuts, kind):
    Path("shar").mkdir()
    CutSet.from_cuts(cuts).to_shar("shar", fields={"features": "numpy"})
    manifest = Path("shar/cuts.000000.jsonl")
    manifest.write_text(gzip.decompress(Path(f"{manifest}.gz").read_bytes()).decode().replace('"shar"', f'"{kind}"'))
    os.remove("shar/features.000000.tar")
    for line in ["migrate {} out.jsonl new", "relocate {} out.jsonl --from . --to x", "verify {} --sound out.jsonl"]:
        assert "Shar's tar files" in cli(*line.format(manifest).split(), status=2).output
    assert not os.path.exists("out.jsonl")
    report = findings(manifest)
    assert report["bad_cuts"] == 4 and "Shar's tar files" in report["findings"][0]["message"]


@pytest.mark.parametrize("spelling", ["", '"storage_type": null, ', '"storage_type": ["chunkstore"], '])
def test_an_array_without_a_storage_type_is_not_overlooked(cuts, spelling):
    Path("cuts.jsonl").write_text(Path("cuts.jsonl").read_text().replace('"storage_type": "chunkstore", ', spelling, 1))
    for line, status in [("verify", 1), ("info", 1), ("ls", 1), ("migrate out.jsonl new", 2)]:
        name, *rest = line.split()
        assert "line 1, cut 'a-0': its storage_type is" in cli(name, "cuts.jsonl", *rest, status=status).output


@pytest.mark.skipif(not hasattr(MonoCut, "attach_image"), reason="this Lhotse cannot attach images")
def test_an_image_is_not_an_array(tmp_path, cuts):
    image = pytest.importorskip("PIL.Image")
    image.new("RGB", (4, 3)).save("data/slide.png")
    save("cuts.jsonl", [cuts[0].attach_image("slide", tmp_path / "data/slide.png")])
    assert findings("cuts.jsonl", status=0)["unchecked_arrays"] == 0
    cli("migrate", "cuts.jsonl", "out.jsonl", "new")
    assert lines(tmp_path / "out.jsonl")[0]["custom"] == lines(tmp_path / "cuts.jsonl")[0]["custom"]
    os.rename("data", "moved")
    cli("relocate", "cuts.jsonl", "moved.jsonl", "--from", tmp_path / "data", "--to", "moved")
    assert CutSet.from_file("moved.jsonl")[0].load_slide().shape == (3, 4, 3)


@pytest.mark.parametrize("lost", ["aug/feats.h5", "aug"])
def test_a_namesake_does_not_stand_in_for_a_file_that_a_copy_lacks(tmp_path, monkeypatch, lost):
    monkeypatch.chdir(tmp_path)
    for name, place in ("plain", "feats"), ("with_aug", "aug/feats"):
        save(f"{name}.jsonl", feature_cuts(tmp_path / "original" / place, "numpy_hdf5", [20]))
        os.rename(f"{name}.jsonl", f"original/{name}.jsonl")
    shutil.copytree("original", "copy")
    cli("verify", "copy")
    shutil.rmtree("copy/aug") if lost == "aug" else os.remove(f"copy/{lost}")
    assert [(each["kind"], each["manifest"]) for each in findings("copy")["findings"]] == [
        ("missing", "copy/with_aug.jsonl")
    ]
