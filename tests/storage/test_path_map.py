"""LHOTSE_CHUNKSTORE_PATH_MAP."""

import shutil

import numpy as np
import pytest
import torch
from lhotse import CutSet

from lhotse_chunkstore import Archive, ChunkStoreError, MissingArchiveError, PrecomputedWithFallback, migrate
from lhotse_chunkstore.storage.locations import path_to_read

from ..support.archives import damage
from ..support.cuts import feature_cuts
from ..support.manifests import cli, save

VARIABLE = "LHOTSE_CHUNKSTORE_PATH_MAP"


@pytest.mark.parametrize(
    ("setting", "path", "expected"),
    [
        ("/nfs=/ssd", "/nfs/a/b.lcs", "/ssd/a/b.lcs"),
        ("/nfs/=/ssd/", "/nfs//a/./b.lcs", "/ssd/a/b.lcs"),
        ("/nfs=/ssd", "/nfs2/b.lcs", "/nfs2/b.lcs"),
        ("/nfs/a.lcs=/b.lcs", "/nfs/a.lcs", "/b.lcs"),
        ("data/fbank=/ssd", "./data/fbank/b.lcs", "/ssd/b.lcs"),
        (".=/ssd", "data/b.lcs", "/ssd/data/b.lcs"),
        (".=/ssd", "", ""),
        ("/nfs=/one, /nfs/a=/two,", "/nfs/a/b.lcs", "/two/b.lcs"),
        ("/a=/b;/b=/c", "/a/x", "/b/x"),
        ("/a=/b:/c=/d", "/c/x", "/d/x"),
        ("s3://bucket/corpus=/ssd", "s3://bucket/corpus/b.lcs", "/ssd/b.lcs"),
        ("/nfs=http://127.0.0.1:80/x", "/nfs/b.lcs", "http://127.0.0.1:80/x/b.lcs"),
        ("/nfs=/ssd", "file:///nfs/b.lcs", "/ssd/b.lcs"),
        (".=/ssd", "gunzip -c a.ark.gz |", "gunzip -c a.ark.gz |"),
        (" ", "/nfs/b.lcs", "/nfs/b.lcs"),
    ],
)
def test_which_path_is_read(monkeypatch, setting, path, expected):
    monkeypatch.setenv(VARIABLE, setting)
    assert path_to_read(path) == expected


@pytest.mark.parametrize("setting", ["/nfs", "=/ssd", "/nfs=", "a=b c=d"])
@pytest.mark.parametrize("backend", ["chunkstore", "lilcom_chunky"])
def test_a_malformed_map_is_an_error_and_not_a_failed_read(tmp_path, monkeypatch, setting, backend):
    cuts = feature_cuts(tmp_path / "feats", backend, [20])
    monkeypatch.setenv(VARIABLE, setting)
    with pytest.raises(ChunkStoreError, match=f"{VARIABLE} has the entry '{setting}'.*OLD=NEW"):
        PrecomputedWithFallback(fault_tolerant=True)(cuts)


@pytest.fixture
def move(tmp_path, monkeypatch):
    def move(how=shutil.move):
        how(tmp_path / "nfs", tmp_path / "ssd")
        monkeypatch.setenv(VARIABLE, f"{tmp_path}/nfs={tmp_path}/ssd")

    return move


@pytest.mark.parametrize(
    "backend", ["chunkstore", "lilcom_chunky", "lilcom_files", "chunked_lilcom_hdf5", "numpy_hdf5", "numpy_files"]
)
def test_the_strategy_reads_the_copy_in_any_backend(tmp_path, move, backend):
    cuts, strategy = feature_cuts(tmp_path / "nfs/feats", backend, [20, 30]), PrecomputedWithFallback(strict=True)
    expected = strategy(cuts)[0]
    move()
    assert torch.equal(strategy(cuts)[0], expected)


def test_so_do_lhotse_an_archive_and_the_commands(tmp_path, move):
    (cut,) = feature_cuts(tmp_path / "nfs/feats", "chunkstore", [20])
    manifest, expected = save(tmp_path / "cuts.jsonl", [cut]), cut.load_features()
    move()
    assert np.array_equal(cut.load_features(), expected)
    assert np.array_equal(Archive(tmp_path / "nfs/feats")[0].read(), expected)
    assert "ssd/feats.lcs" in cli("ls", manifest).output
    assert VARIABLE in cli("verify", manifest).output
    damage(tmp_path / "ssd/feats.lcs", cut.features.storage_key)
    assert "ssd/feats.lcs" in cli("verify", manifest, status=1).output


def test_a_file_that_the_copy_lacks_is_missing_and_the_error_points_at_the_map(tmp_path, move):
    (cut,) = feature_cuts(tmp_path / "nfs/feats", "chunkstore", [20])
    move(lambda old, new: new.mkdir())
    with pytest.raises(MissingArchiveError, match=f"ssd/feats.lcs.*{VARIABLE}"):
        cut.load_features()


def test_writers_and_migrations_ignore_it(tmp_path, move, monkeypatch):
    cuts = feature_cuts(tmp_path / "nfs/old", "lilcom_chunky", [20])
    move(lambda old, new: new.mkdir())
    written = feature_cuts(tmp_path / "nfs/feats", "chunkstore", [30])
    manifest = save(tmp_path / "in.jsonl", [*cuts, *written])
    for _ in range(2):
        migrate(manifest, tmp_path / "out.jsonl", tmp_path / "nfs/new", progress=False)
    monkeypatch.delenv(VARIABLE)
    assert not list((tmp_path / "ssd").iterdir())
    assert [len(cut.load_features()) for cut in CutSet.from_file(tmp_path / "out.jsonl")] == [20, 30]
