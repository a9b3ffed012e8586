import os
import shutil
from pathlib import Path

import pytest
from lhotse import CutSet, Fbank, NumpyFilesWriter
from lhotse.shar import JsonlShardWriter

from lhotse_chunkstore import migrate

from ...support.corpora import assert_same_custom_arrays, with_custom_arrays
from ...support.cuts import audio_cuts
from ...support.data import assert_same_bits
from ...support.manifests import assert_migrated, cli, findings, save
from ...support.versions import needs_lhotse_1_33


@pytest.fixture
def shar(tmp_path, monkeypatch):
    """Writes five trimmed cuts to the folder shar, and returns them as Lhotse reads them from there."""
    monkeypatch.chdir(tmp_path)
    cuts = audio_cuts(tmp_path / "audio", 5).compute_and_store_features(Fbank(), "old", storage_type=NumpyFilesWriter)
    cuts = [cut.truncate(offset=0.234, duration=0.6, preserve_id=True) for cut in with_custom_arrays(cuts, tmp_path)]

    def shar(features="lilcom", shard_size=2):
        os.mkdir("shar")
        fields = {"recording": "flac", "features": features, "tokens": "numpy", "embedding": "lilcom"}
        CutSet.from_cuts(cuts).to_shar("shar", fields, shard_size=shard_size)
        shutil.rmtree("old")
        return list(CutSet.from_shar(in_dir="shar"))

    return shar


@pytest.mark.parametrize(("features", "shard_size"), [("lilcom", 2), ("numpy", 2), ("lilcom", None)])
def test_a_shar_folder_becomes_one_manifest_with_the_same_bits(shar, features, shard_size):
    cuts = shar(features, shard_size)
    assert migrate("shar", "cuts.jsonl.gz", "store", progress=False).copied == 15
    assert migrate("shar", "cuts.jsonl.gz", "store", progress=False).reused == 15
    shutil.rmtree("shar")
    assert_migrated(cuts, "cuts.jsonl.gz")
    assert_same_custom_arrays(cuts, "cuts.jsonl.gz")
    cli("verify", "cuts.jsonl.gz")


@needs_lhotse_1_33("which reads audio from inside a tar file")
def test_the_audio_stays_in_its_tar_files_and_loads(shar):
    cuts = shar()
    report = migrate("shar", "cuts.jsonl.gz", "store", progress=False)
    assert report.left_behind == [f"shar/recording.00000{i}.tar" for i in range(3)]
    for old, new in zip(cuts, CutSet.from_file("cuts.jsonl.gz"), strict=True):
        assert_same_bits(new.load_audio(), old.load_audio())


def test_a_folder_keeps_its_shards_with_the_fields_that_were_added_later(shar):
    cuts = shar()
    with JsonlShardWriter("shar/speaker.%06d.jsonl.gz", shard_size=2) as writer:
        for number, cut in enumerate(cuts):
            writer.write({"cut_id": cut.id, "speaker": number})
    assert "mv " not in cli("migrate", "shar", "new").stdout
    shards = sorted(Path("new").glob("*.jsonl.gz"))
    assert [path.name for path in shards] == [f"cuts.00000{i}.jsonl.gz" for i in range(3)]
    assert_migrated(cuts[2:4], shards[1])
    assert [cut.speaker for path in shards for cut in CutSet.from_file(path)] == list(range(5))


def test_a_tar_file_that_is_cut_off_loses_only_the_later_cuts(shar):
    cuts = shar("numpy", shard_size=5)
    os.truncate("shar/features.000000.tar", 50_000)
    assert "features.000000.tar" in cli("migrate", "shar", "cuts.jsonl", "store", status=2).output
    cli("migrate", "shar", "cuts.jsonl", "store", "--skip-errors", status=1)
    assert_migrated(cuts[:2], "cuts.jsonl")
    assert findings("shar", "--all-backends")["bad_cuts"] == 3


@pytest.mark.parametrize("lost", ["features.000001.tar", "recording.000001.tar", "cuts.000001.jsonl.gz"])
def test_a_missing_file_of_one_shard_is_named(shar, lost):
    shar()
    os.remove(f"shar/{lost}")
    assert lost in cli("migrate", "shar", "cuts.jsonl", "store", status=2).output
    assert lost in cli("migrate", "shar", "new", status=2).output
    assert lost in cli("verify", "shar", status=1).stdout
    if lost.endswith(".tar"):
        assert findings("shar")["bad_cuts"] == 2


def test_a_shard_with_fewer_cuts_than_its_tar_is_a_failure(shar):
    shar()
    first, _ = CutSet.from_file("shar/cuts.000001.jsonl.gz")
    save("shar/cuts.000001.jsonl.gz", [first])
    assert "000001" in cli("verify", "shar", status=1).stdout
    for outputs in (["cuts.jsonl", "store"], ["new"]):
        assert "000001" in cli("migrate", "shar", *outputs, status=2).output


def test_verify_finds_that_a_whole_field_is_gone(shar):
    shar()
    for path in Path("shar").glob("features.*"):
        path.unlink()
    assert findings("shar", "--all-backends")["bad_cuts"] == 5


def test_another_shards_tar_file_is_never_taken(shar):
    cuts = shar()
    shutil.copy("shar/features.000001.tar", "shar/features.000000.tar")
    assert f"it has cut {cuts[2].id!r} in this one's place" in cli("migrate", "shar", "new", status=2).output
