"""Against an S3 server on loopback, with dummy credentials and no metadata look-ups."""

import gc
import itertools
import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest
from lhotse import Fbank
from lhotse.utils import fastcopy

from lhotse_chunkstore import (
    Archive,
    ArchiveIOError,
    ChunkStoreReader,
    ChunkStoreWriter,
    CorruptArchiveError,
    MissingArchiveError,
    PrecomputedWithFallback,
    TruncatedArchiveError,
    UnsupportedArrayError,
    UnsupportedFormatError,
    handle_stats,
    set_max_open_files,
)

from ..support import tuning
from ..support.cuts import audio_cuts, feature_cut
from ..support.data import assert_within_half_tick, logmel
from ..support.manifests import cli
from ..support.rounds import Rounds

pytestmark = pytest.mark.slow

s3fs = pytest.importorskip("s3fs")
moto = pytest.importorskip("moto.server")
_BUCKETS = itertools.count()


class Store:
    """Counts requests, and answers the next few with an error. S3's clients do not retry a 409, and do a 503."""

    failure = "409 Conflict", "OperationAborted"

    def __init__(self):
        self.app, self.requests, self.failures = (
            moto.DomainDispatcherApplication(moto.create_backend_app),
            [],
            0,
        )

    def __call__(self, environ, respond):
        self.requests.append((environ["REQUEST_METHOD"], environ.get("HTTP_RANGE")))
        if self.failures and environ["REQUEST_METHOD"] != "HEAD":
            self.failures -= 1
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(self.failure[0], [("Content-Type", "application/xml")])
            return [f"<Error><Code>{self.failure[1]}</Code><Message>try again</Message></Error>".encode()]
        return self.app(environ, respond)


@pytest.fixture(scope="module")
def server():
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, Store(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "eu-west-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        tuning.tune(patch.setattr, retry_delays=(0, 0, 0))
        files = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        assert files.s3.meta.endpoint_url == settings["AWS_ENDPOINT_URL"]
        server.app.files = files
        yield server.app
    server.shutdown()


@pytest.fixture
def bucket(server):
    return new_bucket(server)


def new_bucket(server):
    name = f"bucket-{next(_BUCKETS)}"
    server.failures = 0
    server.files.mkdir(name, region_name="eu-west-1")
    return f"s3://{name}"


def stored(url, array, mode=None):
    with ChunkStoreWriter(url, mode=mode) as writer:
        return feature_cut("cut", array, writer)


def test_a_whole_array_is_one_range_request_and_a_window_at_most_three(server, bucket):
    array = logmel(12_000)
    cut = stored(f"{bucket}/deep/feats", array)
    assert cut.features.storage_path == f"{bucket}/deep/feats.lcs"
    server.requests.clear()
    assert_within_half_tick(cut.load_features(), array)
    assert [(method, bool(span)) for method, span in server.requests] == [("GET", True)]
    server.requests.clear()
    assert_within_half_tick(cut.truncate(offset=100, duration=2).load_features(), array[10_000:10_200])
    assert [(method, bool(span)) for method, span in server.requests] == [("GET", True)] * 3


def test_it_appears_at_close_and_cannot_be_appended_to(server, bucket):
    with ChunkStoreWriter(f"{bucket}/a") as writer:
        key = writer.write("name", np.arange(3))
        with pytest.raises(MissingArchiveError, match="a.lcs"):
            ChunkStoreReader(writer.storage_path).read(key)
    with pytest.raises(UnsupportedFormatError, match="cannot be appended to"):
        ChunkStoreWriter(f"{bucket}/a", mode="a")
    assert Archive(f"{bucket}/a.lcs").read("name").tolist() == [0, 1, 2]
    assert "Checked 1 array: 0 problems" in cli("verify", f"{bucket}/a.lcs").stdout


@pytest.mark.parametrize("mode", [None, "w"])
def test_the_later_of_two_writers_replaces_the_object_only_if_asked_to(bucket, mode):
    later = ChunkStoreWriter(f"{bucket}/a", mode=mode)
    later.write("later", np.arange(3))
    stored(f"{bucket}/a", logmel(50))
    if mode:
        later.close()
    else:
        with pytest.raises(ArchiveIOError, match="a.lcs: another writer stored it.*path of its own"):
            later.close()
    assert [record.name for record in Archive(f"{bucket}/a.lcs")] == ["later" if mode else "cut"]


def test_an_upload_in_several_parts(server, bucket):
    noise = [np.frombuffer(np.random.default_rng(i).bytes(32 << 20), "u8") for i in range(2)]
    with ChunkStoreWriter(f"{bucket}/a") as writer:
        keys = [writer.write("noise", each) for each in noise]
    assert ("POST", None) in server.requests
    assert np.array_equal(ChunkStoreReader(writer.storage_path).read(keys[1], -9), noise[1][-9:])


@pytest.mark.parametrize("writes_in_place", [False, True])
def test_copy_feats_never_replaces_an_object(bucket, writes_in_place):
    bucket = "memory://bucket" if writes_in_place else bucket
    cut = stored(f"{bucket}/a", logmel(50))
    with pytest.raises(UnsupportedFormatError), ChunkStoreWriter(f"{bucket}/a") as writer:
        cut.features.copy_feats(writer)
    assert_within_half_tick(cut.load_features(), logmel(50))


def test_a_pickled_writer_needs_no_close(bucket):
    with ChunkStoreWriter(f"{bucket}/a") as writer:
        cut = feature_cut("cut", logmel(50), pickle.loads(pickle.dumps(writer)))
        assert_within_half_tick(cut.load_features(), logmel(50))


def test_passing_errors_are_retried_a_few_times(server, bucket):
    cut = stored(f"{bucket}/a", logmel(50))
    server.failures = 3
    assert_within_half_tick(cut.load_features(), logmel(50))
    server.failures = 100
    with pytest.raises(ArchiveIOError, match="a.lcs: cannot read at byte 16"):
        cut.load_features()
    assert server.failures == 96


@pytest.mark.parametrize("threads", [0, 2])
def test_an_outage_costs_a_batch_a_few_requests_and_is_forgotten_after_it(
    tmp_path, server, bucket, monkeypatch, threads
):
    cuts = audio_cuts(tmp_path, 12).compute_and_store_features(Fbank(), f"{bucket}/a", storage_type=ChunkStoreWriter)
    monkeypatch.setattr(server, "failure", ("503 Service Unavailable", "SlowDown"))
    server.failures, strategy = 1000, PrecomputedWithFallback(Fbank(), num_workers=threads)
    strategy(cuts)
    assert 1000 - server.failures == 4 and strategy.counts()["unreadable"] == 12
    server.failures = 0
    strategy(cuts)
    assert strategy.counts()["stored"] == 12


@pytest.mark.parametrize("interruption", [ZeroDivisionError, KeyboardInterrupt, None])
@pytest.mark.parametrize("form", ["{}", "simplecache::{}", "filecache::{}", "memory://bucket"])
def test_a_writer_that_does_not_finish_leaves_the_earlier_object(server, bucket, monkeypatch, form, interruption):
    monkeypatch.setattr(s3fs.S3FileSystem, "default_block_size", 5 << 20)
    url = form.format(bucket) + "/a"
    cut = stored(url, logmel(50), "w")
    writer = ChunkStoreWriter(url, mode="w")
    writer.write("over one part", np.frombuffer(np.random.default_rng(0).bytes(6 << 20), "u8"))
    if interruption:
        with pytest.raises(interruption), writer:
            raise interruption
    del writer
    gc.collect()
    assert_within_half_tick(cut.load_features(), logmel(50))
    assert not server.files.list_multipart_uploads(bucket.removeprefix("s3://"))


def test_a_writer_replaces_an_object_only_in_mode_w_and_by_writing(bucket):
    ChunkStoreWriter(f"{bucket}/a").close()
    assert len(Archive(f"{bucket}/a")) == 0
    stored(f"{bucket}/a", logmel(50))
    with pytest.raises(UnsupportedFormatError, match="a.lcs: it exists.*mode='w'"):
        ChunkStoreWriter(f"{bucket}/a")
    ChunkStoreWriter(f"{bucket}/a", mode="w").close()
    assert [record.shape for record in Archive(f"{bucket}/a")] == [(50, 80)]
    stored(f"{bucket}/a", logmel(60), "w")
    assert [record.shape for record in Archive(f"{bucket}/a")] == [(60, 80)]


@pytest.mark.parametrize("wrapper", ["simplecache", "filecache"])
def test_a_cached_url_is_uploaded_once(server, bucket, wrapper):
    server.requests.clear()
    stored(f"{wrapper}::{bucket}/a", logmel(50))
    assert [method for method, _ in server.requests].count("PUT") == 1
    assert len(Archive(f"{bucket}/a")) == 1


def test_a_cached_url_does_not_share_the_programs_own_client(bucket):
    stored(f"{bucket}/a", logmel(50))
    try:
        s3fs.S3FileSystem().ls(bucket)  # which that client remembers
        stored(f"{bucket}/b", logmel(50))
        with pytest.raises(UnsupportedFormatError, match="it exists"):
            stored(f"simplecache::{bucket}/b", logmel(60))
    finally:
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize(("fixed", "fitting"), [(False, 14), (True, 9)])
def test_parts_grow_and_an_array_that_would_need_too_many_is_refused(server, bucket, monkeypatch, tune, fixed, fitting):
    """With two stages of one part, the first of 5 MiB, in place of ten stages of a thousand."""
    import fsspec

    monkeypatch.setitem(fsspec.config.conf, "s3", {"default_block_size": 5 << 20, "fixed_upload_size": fixed})
    tune(upload_stages=2, parts_per_stage=1)
    rng = np.random.default_rng(0)
    with ChunkStoreWriter(f"{bucket}/a") as writer:
        server.requests.clear()
        with pytest.raises(UnsupportedArrayError, match="it is full.*keeps its arrays"):
            for _ in range(20):
                writer.write("noise", np.frombuffer(rng.bytes(1 << 20), "u8"))
    assert [method for method, _ in server.requests].count("PUT") == 2
    assert len(Archive(f"{bucket}/a")) == fitting


def test_a_failed_upload_surfaces_and_keeps_the_old_object(server, bucket):
    cut = stored(f"{bucket}/a", logmel(50))
    server.failures = 100
    with pytest.raises(ArchiveIOError, match="None of its arrays is stored"):
        stored(f"{bucket}/a", logmel(60), "w")
    server.failures = 0
    assert_within_half_tick(cut.load_features(), logmel(50))


def test_damage_and_truncation(server, bucket):
    first = stored(f"{bucket}/a", logmel(50))
    data = server.files.cat_file(f"{bucket}/a.lcs")
    for content, kind in [
        (data[:999], TruncatedArchiveError),
        (data[:9], TruncatedArchiveError),
        (data[:999] + bytes(9) + data[1008:], CorruptArchiveError),
    ]:
        server.files.pipe_file(f"{bucket}/a.lcs", content)
        with pytest.raises(kind):
            first.load_features()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_clients_are_bounded_and_survive_a_fork(server):
    cuts = [stored(f"{new_bucket(server)}/a", logmel(50)) for _ in range(3)]
    set_max_open_files(2)

    def read_all():
        for cut in cuts:
            assert_within_half_tick(cut.load_features(), logmel(50))
        assert handle_stats().open == 2

    read_all()
    with ChunkStoreWriter(cuts[0].features.storage_path.replace("a.lcs", "b")) as writer:
        before = feature_cut("before", logmel(9), writer)
        child = multiprocessing.get_context("fork").Process(target=read_all)
        child.start()
        child.join(120)
        assert child.exitcode == 0
    read_all()
    assert_within_half_tick(before.load_features(), logmel(9))


def test_a_batch_has_more_requests_under_way_than_botocore_allows_by_default(server, bucket, monkeypatch):
    arrays = [logmel(30, seed=seed) for seed in range(13)]
    cuts = [fastcopy(stored(f"{bucket}/{i}", array), id=str(i)) for i, array in enumerate(arrays)]
    rounds, app = Rounds(1, 12), server.app
    monkeypatch.setattr(server, "app", lambda *request: rounds.wait() or app(*request))
    assert_within_half_tick(PrecomputedWithFallback()(cuts)[0].numpy(), np.stack(arrays))
    assert rounds.all_met()


def test_other_urls(tmp_path):
    for url in ("memory://somewhere/a", f"file://{tmp_path}/a"):
        assert_within_half_tick(stored(url, logmel(50)).load_features(), logmel(50))
    assert (tmp_path / "a.lcs").exists()
    with pytest.raises(UnsupportedFormatError, match="cannot use this URL"):
        Archive("nosuchstore://a/b.lcs")
