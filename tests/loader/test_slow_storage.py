"""A batch's reads go together when the storage makes them wait, and only then."""

import errno
import os
import threading
import time

import numpy as np
import pytest
import torch
from lhotse import Fbank
from lhotse.dataset import PrecomputedFeatures
from lhotse.utils import fastcopy

from lhotse_chunkstore import ArchiveIOError, PrecomputedWithFallback, handle_stats
from lhotse_chunkstore.backends import single_files
from lhotse_chunkstore.storage import fetch
from lhotse_chunkstore.storage.fetch import FileRange, fetch_together

from ..support.cuts import feature_cuts
from ..support.data import ROUNDS
from ..support.http import serving
from ..support.manifests import save
from ..support.processes import python
from ..support.rounds import Rounds
from .batches import batch, counted


@pytest.fixture
def before_each_read(monkeypatch):
    """Gives every local read a first step, which is called with the offset and the count."""
    pread = os.pread

    def install(step):
        monkeypatch.setattr(os, "pread", lambda file, count, offset: step(offset, count) or pread(file, count, offset))

    return install


@pytest.fixture
def server(tmp_path):
    pytest.importorskip("aiohttp")
    with serving(tmp_path) as server:
        yield server


def one_window_from_each_file(folder, backend, count, frames=150):
    (cut,) = feature_cuts(folder / "feats", backend, [frames])
    cuts = []
    for number in range(count):
        path = folder / f"copy-{number}"
        os.link(cut.features.storage_path, path)
        features = fastcopy(cut.features, storage_path=str(path))
        cuts.append(
            fastcopy(cut, id=path.name, start=frames / 100 - 0.9 + number / 100, duration=0.2, features=features)
        )
    return cuts


def at_url(server, cuts):
    def url_of(cut):
        return f"{server.url}/{os.path.basename(cut.features.storage_path)}"

    return [fastcopy(cut, features=fastcopy(cut.features, storage_path=url_of(cut))) for cut in cuts]


def assert_loads_as(cuts, expected, **options):
    assert torch.equal(batch(PrecomputedWithFallback(strict=True, **options), *cuts)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "frames", "sizes"),
    [("chunkstore_rice", 150, (1, 64, 63)), ("chunkstore", 9000, (1, 64, 64, 63)), ("lilcom_chunky", 150, (1, 63))],
)
def test_64_windows_from_an_object_store_wait_for_a_few_round_trips(tmp_path, server, backend, frames, sizes):
    cuts, rounds = one_window_from_each_file(tmp_path, backend, 64, frames), Rounds(*sizes)
    server.before_answering = rounds.wait
    assert_loads_as(at_url(server, cuts), batch(PrecomputedFeatures(), *cuts)[0])
    assert rounds.all_met()


@pytest.mark.parametrize("backend", ["chunkstore", "chunkstore_lossless"])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_mount_is_read_in_rounds_by_every_kernel(tmp_path, before_each_read, kernel, backend, workers):
    cuts, rounds = one_window_from_each_file(tmp_path, backend, 8), Rounds(1, 8, 7)
    expected, threads = batch(PrecomputedFeatures(), *cuts)[0], threading.active_count()
    before_each_read(lambda *_: rounds.wait())
    assert_loads_as(cuts, expected, num_workers=workers)
    assert rounds.all_met() and threading.active_count() <= threads and handle_stats().in_use == 0


@pytest.mark.parametrize(
    ("backend", "owner", "name"), [("lilcom_files", single_files, "_read_whole"), ("numpy_files", np, "load")]
)
def test_so_are_the_backends_with_a_file_for_each_array(tmp_path, monkeypatch, backend, owner, name):
    cuts, rounds = feature_cuts(tmp_path / "feats", backend, [60] * 8), Rounds(1, 7)
    expected, read = batch(PrecomputedFeatures(), *cuts)[0], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: rounds.wait() or read(*arguments, **options))
    assert_loads_as(cuts, expected)
    assert rounds.all_met()


def test_storage_that_never_sleeps_gets_no_thread_and_no_hint_however_long_it_takes(
    tmp_path, before_each_read, monkeypatch
):
    cuts, readers = feature_cuts(tmp_path / "feats", "chunkstore", [60] * 8), []
    monkeypatch.setattr(fetch, "_count_sleeps", lambda: 0)
    monkeypatch.delattr(fetch, "_serve_in_rounds")
    before_each_read(lambda *_: time.sleep(0.001) or readers.append(threading.current_thread()))
    batch(PrecomputedWithFallback(), *cuts)
    assert readers == [threading.current_thread()] * 8


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no hints")
def test_after_a_short_wait_the_disk_is_told_of_the_other_ranges(tmp_path, before_each_read, monkeypatch, tune):
    cuts, events = feature_cuts(tmp_path / "feats", "lilcom_chunky", [60] * 4), []
    tune(long_wait_seconds=999)
    monkeypatch.setattr(os, "posix_fadvise", lambda file, offset, count, _: events.append(("hint", offset, count)))
    before_each_read(lambda *span: time.sleep(0.001) or events.append(("read", *span)))
    batch(PrecomputedWithFallback(), *cuts)
    first, *others = (tuple(map(int, cut.features.storage_key.split(","))) for cut in cuts)
    assert events == [("read", *first), *((kind, *span) for kind in ("hint", "read") for span in others)]


def fetched(ranges):
    """What each range gives: its bytes, or its error."""
    results = {}

    def read(number):
        results[number] = yield ranges[number]

    errors = fetch_together([read(number) for number in range(len(ranges))])
    return [error or results[number] for number, error in enumerate(errors)]


@pytest.mark.parametrize("seed", range(5 * ROUNDS))
def test_joined_ranges_give_what_each_would_alone(tmp_path, before_each_read, tune, seed):
    rng, reads = np.random.default_rng(seed), []
    files = {str(tmp_path / name): rng.bytes(5000) for name in "ab"}
    for path, data in files.items():
        with open(path, "wb") as file:
            file.write(data)
    tune(largest_gap=50, largest_joined=1000)
    before_each_read(lambda offset, count: time.sleep(0.001) or reads.append(count))
    ranges = [FileRange(str(rng.choice(list(files))), *rng.integers([5200, 300]).tolist()) for _ in range(100)]
    assert fetched(ranges) == [files[path][offset : offset + size] for path, offset, size in ranges]
    assert len(reads) < 50 and max(reads) <= 1000


def test_a_bad_spot_in_a_joined_range_fails_only_the_read_that_covers_it(tmp_path, before_each_read):
    def disk(offset, count):
        time.sleep(0.001)
        if offset <= 25 < offset + count:
            raise OSError(errno.EIO, "Input/output error")

    (tmp_path / "file").write_bytes(bytes(range(50)))
    before_each_read(disk)
    results = fetched([FileRange(str(tmp_path / "file"), offset, 10) for offset in range(0, 50, 10)])
    assert isinstance(results.pop(2), ArchiveIOError)
    assert results == [bytes(range(offset, offset + 10)) for offset in (0, 10, 30, 40)]


def test_a_process_that_can_start_no_thread_reads_one_by_one(tmp_path, before_each_read, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    cuts = one_window_from_each_file(tmp_path, "chunkstore", 4)
    expected = batch(PrecomputedFeatures(), *cuts)[0]
    before_each_read(lambda *_: time.sleep(0.001))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert_loads_as(cuts, expected)


def test_no_more_requests_are_under_way_than_the_limit(tune):
    tune(most_in_flight=5)
    rounds, threads = Rounds(1, 5, 5, 5), set()

    def read():
        yield lambda: threads.add(threading.current_thread()) or rounds.wait()

    assert fetch_together([read() for _ in range(16)]) == [None] * 16
    assert rounds.all_met() and len(threads - {threading.current_thread()}) == 5


@pytest.mark.slow
def test_requests_that_are_throttled_at_the_same_time_lose_that_time_once(tmp_path, server, tune):
    tune(retry_delays=(0.3, 0.3, 0.3), outage_seconds=8)
    cuts, strategy = one_window_from_each_file(tmp_path, "lilcom_chunky", 41), PrecomputedWithFallback()
    server.failures, server.before_answering = [503] * 40 + [200], Rounds(1, 40).wait
    batch(strategy, *at_url(server, cuts))
    assert counted(strategy) == {"stored": 41}


def test_proving_the_extractor_does_not_try_missing_objects_one_by_one(tmp_path, extract, server):
    cuts = [
        fastcopy(cut, features=fastcopy(cut.features, storage_path=f"{server.url}/gone-{cut.id}"))
        for cut in extract(count=9, seconds=(0.5, 0.6))
    ]
    proof, strategy = (1, 2, 1, 5), PrecomputedWithFallback(Fbank())
    rounds = Rounds(*proof, 1, 8, 1, 1, 2)  # in advance, the batch itself, and the tracks that were kept for later
    server.before_answering = rounds.wait
    batch(strategy, *cuts)
    assert counted(strategy) == {"missing": 9} and rounds.all_met()


FORKING = """
import sys, threading, torch
from lhotse import Fbank
from lhotse import CutSet
from lhotse_chunkstore import PrecomputedWithFallback

cuts, strategy = CutSet.from_file(sys.argv[1]).to_eager(), PrecomputedWithFallback(strict=True)
expected = strategy(cuts)[0]
assert not any("fetch" in thread.name for thread in threading.enumerate())
options = {"collate_fn": strategy, "batch_size": len(cuts), "num_workers": 2, "multiprocessing_context": "fork"}
batches = [features for features, _ in torch.utils.data.DataLoader(list(cuts) * 4, timeout=60, **options)]
print(sum(torch.equal(each, expected) for each in [*batches, strategy(cuts)[0]]))
"""


@pytest.mark.slow
def test_workers_that_are_forked_after_their_parent_has_fetched(tmp_path, server):
    server.before_answering = lambda: time.sleep(0.005)
    cuts = at_url(server, one_window_from_each_file(tmp_path, "chunkstore_rice", 8))
    assert python(FORKING, save(tmp_path / "cuts.jsonl", cuts)).stdout == "5\n"
