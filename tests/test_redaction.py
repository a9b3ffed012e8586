"""No password or signature in a URL reaches a message, a log or a journal."""

import contextlib
import logging
import shutil
import sqlite3
import traceback
from pathlib import Path

import pytest
from lhotse import CutSet, Fbank
from lhotse.audio import AudioSource
from lhotse.features.io import get_writer
from lhotse.utils import fastcopy

from lhotse_chunkstore import ChunkStoreError, PrecomputedWithFallback, migrate
from lhotse_chunkstore.redaction import redact

from .jobs.golden.make import make_sources
from .support.cuts import audio_cuts, feature_cuts
from .support.data import ROOT, assert_same_bits
from .support.http import serving
from .support.manifests import cli, save

SECRET = "hush9x"
QUERY = f"X-Amz-Signature={SECRET}%2Fa%3D&b=%7e+c"


@pytest.fixture
def server(tmp_path, monkeypatch, tune):
    monkeypatch.chdir(tmp_path)
    tune(retry_delays=(0,))
    with serving(tmp_path) as server:
        yield server


@pytest.fixture(params=["password", "query", "query with a space"])
def url_of(server, request):
    if request.param == "password":
        return lambda name: f"{server.url}/{name}".replace("://", f"://me:{SECRET}@")
    return lambda name: f"{server.url}/{name}?{'a=b c&' if 'space' in request.param else ''}{QUERY}"


def moved(cut, path):
    return fastcopy(cut, features=fastcopy(cut.features, storage_path=path))


def assert_no_secret_in(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files and [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:p@ss@host/a.lcs: gone", "https://***@host/a.lcs: gone"),
        ("at 's3://bucket/a.lcs?sig=a/b:c&d', twice", "at 's3://bucket/a.lcs?***', twice"),
        ("curl -s https://token@host/a.wav?key=1 | sox", "curl -s https://***@host/a.wav?*** | sox"),
        ("s3://key:se/cr+et@bucket/a.lcs", "s3://***@bucket/a.lcs"),
        ("https://host/bob's dir/a.lcs?n=a b&sig=c: gone", "https://host/bob's dir/a.lcs?*** b&***: gone"),
        ("https://host:80/me@home/a.lcs", "https://host:80/me@home/a.lcs"),
        ("https://host/me@home/a.lcs. Why?", "https://host/me@home/a.lcs. Why?"),
    ],
)
def test_only_the_secret_is_hidden(text, expected):
    assert redact(text) == expected == redact(expected)


@pytest.mark.parametrize("backend", ["chunkstore", "lilcom_chunky"])
@pytest.mark.parametrize("status", [404, 403, 503])
def test_a_failure_is_reported_without_the_secret(tmp_path, server, url_of, caplog, backend, status):
    (cut,) = audio_cuts(tmp_path, 1).compute_and_store_features(Fbank(), "feats", storage_type=get_writer(backend))
    cuts = CutSet.from_cuts([moved(cut, url_of("gone"))])
    save("cuts.jsonl", cuts)
    server.failures = [status] * 500
    texts = [
        cli(*command.split(), status=expected).output
        for command, expected in [
            ("verify cuts.jsonl", 1),
            ("verify cuts.jsonl --json", 1),
            ("migrate cuts.jsonl out.jsonl new --skip-errors", 2),
            ("export cuts.jsonl out.jsonl new --to numpy_files", 2),
            (f"show cuts.jsonl {cut.id} -o out.npy", 2),
        ]
    ]
    with caplog.at_level(logging.DEBUG, "lhotse_chunkstore"):
        PrecomputedWithFallback(Fbank())(cuts)
    with pytest.raises(ChunkStoreError) as raised:
        PrecomputedWithFallback(strict=True)(cuts)
    for text in [*texts, caplog.text, "".join(traceback.format_exception(raised.value))]:
        assert "/gone" in text and SECRET not in text


def test_a_journal_holds_no_secret_and_still_gives_its_reuse(tmp_path, url_of):
    (cut,) = feature_cuts(tmp_path / "feats", "chunkstore", [50])
    save("cuts.jsonl", [moved(cut, url_of("feats.lcs"))])
    assert [migrate("cuts.jsonl", "new/out.jsonl", "new", progress=False).reused for _ in range(2)] == [0, 1]
    assert_no_secret_in("new")


def test_an_audio_command_is_reported_without_its_secret(tmp_path, url_of):
    sound, bad = audio_cuts(tmp_path, 2)
    bad.recording.sources = [AudioSource("command", [0], f"echo '{url_of('a.wav')}' >&2; false")]
    result = cli("extract", save("cuts.jsonl", [sound, bad]), "new/out.jsonl", "new", "--skip-errors", status=1)
    assert "/a.wav" in Path("new/out.jsonl.skipped.txt").read_text() and SECRET not in result.output
    assert_no_secret_in("new")


def test_the_secrets_in_a_journal_of_0_2_0_are_removed(tmp_path, url_of):
    shutil.copytree(ROOT / "tests/jobs/golden/journal-3", "new")
    with contextlib.closing(sqlite3.connect("new/.migration.sqlite", isolation_level=None)) as journal:
        journal.execute("UPDATE sources SET path = ?", [url_of("old")])
    assert SECRET.encode() in Path("new/.migration.sqlite").read_bytes()
    migrate(make_sources(tmp_path), "out.jsonl", "new", progress=False)
    assert_no_secret_in("new")


@pytest.mark.parametrize("backend", ["chunkstore", "lilcom_chunky"])
def test_a_signed_query_is_sent_as_it_is_spelt(tmp_path, server, backend):
    (cut,) = feature_cuts(tmp_path / "feats", backend, [50])
    name = f"{Path(cut.features.storage_path).name}?{QUERY}"
    features, _ = PrecomputedWithFallback(strict=True)(CutSet.from_cuts([moved(cut, f"{server.url}/{name}")]))
    assert_same_bits(features[0].numpy(), cut.load_features())
    assert set(server.requests) == {f"/{name}"}
