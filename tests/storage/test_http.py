"""Against a small HTTP server on loopback."""

import os

import numpy as np
import pytest
from lhotse import Fbank
from lhotse.utils import fastcopy

from lhotse_chunkstore import (
    Archive,
    ArchiveIOError,
    ChunkStoreReader,
    ChunkStoreWriter,
    MissingArchiveError,
    PrecomputedWithFallback,
    TruncatedArchiveError,
    UnsupportedFormatError,
    close_handles,
)
from lhotse_chunkstore.archive.names import archive_path, sibling_path

from ..support.archives import store
from ..support.cuts import audio_cuts
from ..support.http import serving

pytest.importorskip("aiohttp")


@pytest.fixture
def server(tmp_path, tune):
    tune(retry_delays=(0, 0, 0))
    with serving(tmp_path) as server:
        (server.key,) = store(tmp_path / "a.lcs", [np.arange(3)])
        yield server


@pytest.mark.parametrize("failures", [1, 2, 3])
def test_a_passing_503_is_not_a_missing_archive(server, failures):
    server.failures = [503] * failures
    assert len(Archive(f"{server.url}/a.lcs")) == 1
    server.failures = [503] * failures
    assert ChunkStoreReader(f"{server.url}/a.lcs").read(server.key).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("status", "kind", "tries"), [(503, ArchiveIOError, 4), (403, ArchiveIOError, 1), (404, MissingArchiveError, 1)]
)
def test_a_lasting_failure_is_named_for_what_it_is(server, status, kind, tries):
    server.failures = [status] * 99
    with pytest.raises(kind) as caught:
        Archive(f"{server.url}/a.lcs")
    assert type(caught.value) is kind and (status == 404 or str(status) in str(caught.value))
    assert len(server.requests) == 2 * tries  # fsspec asks for a size with HEAD, and then with GET


def test_a_range_after_the_end_is_a_cut_short_archive(tmp_path, server):
    os.truncate(tmp_path / "a.lcs", 9)
    with pytest.raises(TruncatedArchiveError):
        ChunkStoreReader(f"{server.url}/a.lcs").read(server.key)


@pytest.mark.slow
def test_a_batch_stops_waiting_for_a_server_that_does_not_answer(tmp_path, server, tune):
    tune(request_seconds=0.3, outage_seconds=0.6)
    cuts = audio_cuts(tmp_path, 9).compute_and_store_features(Fbank(), tmp_path / "b", storage_type=ChunkStoreWriter)
    cuts = [fastcopy(cut, features=fastcopy(cut.features, storage_path=f"{server.url}/{cut.id}.lcs")) for cut in cuts]
    server.failures, strategy = ["hang"] * 99, PrecomputedWithFallback(Fbank())
    strategy(cuts)
    assert len(server.requests) <= 2 and strategy.counts()["unreadable"] == 9


@pytest.mark.parametrize("name", ["a.lcs", "a"])
def test_a_signed_url_keeps_its_query(server, name):
    assert len(Archive(f"{server.url}/{name}?signature=x/y")) == 1
    assert set(server.requests) == {"/a.lcs?signature=x/y"}


def test_where_the_suffix_goes():
    assert archive_path("s3://b/a?versionId=3") == "s3://b/a.lcs?versionId=3"
    assert sibling_path("https://h/a.lcs?as=b.lcs", "1") == "https://h/a-1.lcs?as=b.lcs"
    assert [archive_path(path) for path in ("s3://b/why?.lcs", "why?")] == ["s3://b/why?.lcs", "why?.lcs"]


def test_an_fsspec_that_would_hang_after_a_fork_is_refused(server, monkeypatch):
    close_handles()
    monkeypatch.setattr("fsspec.__version__", "2025.3.0")
    with pytest.raises(UnsupportedFormatError, match=r"needs fsspec 2025\.3\.2 or later"):
        Archive(f"{server.url}/a.lcs")
    monkeypatch.setattr("fsspec.__version__", "2025.3.2")
    assert len(Archive(f"{server.url}/a.lcs")) == 1
