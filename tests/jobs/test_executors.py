import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest

from lhotse_chunkstore import Archive

from ..support.clusters import cluster_that_loses_a_worker, written_by_the_lost_worker
from ..support.cuts import feature_cuts
from ..support.manifests import assert_migrated, cli, save
from ..support.processes import python


@pytest.fixture
def cuts(tmp_path, tune):
    tune(task_arrays=4)
    kinds = ["lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_files"]
    parts = [feature_cuts(tmp_path / f"old-{i}", kind, [120] * 10, seed=10 * i) for i, kind in enumerate(kinds)]
    cuts = [cut for trio in zip(*parts, strict=True) for cut in trio]
    save(tmp_path / "in.jsonl", cuts)
    return cuts


class Twice(ThreadPoolExecutor):
    """Runs each task twice at the same moment, as a cluster does when it wrongly gives a worker up."""

    def submit(self, function, task):
        both = threading.Barrier(2, timeout=60)

        def attempt():
            # An attempt that began after the other had closed the archive would store again.
            with task.maker.open([item.unpacked() for item in task.items]):
                both.wait()
                return function(task)

        super().submit(attempt)
        return super().submit(attempt)


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: ThreadPoolExecutor(3), lambda: ProcessPoolExecutor(2, get_context("spawn"))])
def test_any_executor(tmp_path, run, cuts, make):
    with make() as executor:
        assert run(executor=executor).copied == 30
    assert_migrated(cuts, tmp_path / "out.jsonl")
    assert len(list((tmp_path / "new").glob("*.lcs"))) <= 4
    cli("verify", tmp_path / "new")


def test_a_task_that_runs_twice_in_one_process_stores_its_arrays_once(tmp_path, run, cuts):
    with Twice(4) as executor:
        report = run(executor=executor)
    assert report.copied + report.reused == 30  # an array that the other attempt stored first counts as reused
    assert_migrated(cuts, tmp_path / "out.jsonl")
    cli("verify", tmp_path / "new")
    (archive,) = (tmp_path / "new").glob("*.lcs")
    assert len(Archive(archive)) == 30


def test_a_full_archive_is_followed_by_another(tmp_path, run, cuts, tune):
    tune(archive_size=100_000)
    run()
    assert len(list((tmp_path / "new").glob("*.lcs"))) > 2
    assert_migrated(cuts, tmp_path / "out.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("through", ["executor", "scheduler"])
def test_a_dask_cluster_that_loses_a_worker(tmp_path, run, cuts, through):
    with cluster_that_loses_a_worker(tmp_path) as client:
        if through == "executor":
            run(executor=client)
        else:
            cli(
                "migrate",
                tmp_path / "in.jsonl",
                tmp_path / "out.jsonl",
                tmp_path / "new",
                "--scheduler",
                client.scheduler.address,
            )
    assert_migrated(cuts, tmp_path / "out.jsonl")
    # Dask runs the lost worker's task again, and also a finished one whose result it still held. Nothing else repeats.
    by_lost, by_others = [], []
    for path in (tmp_path / "new").glob("*.lcs"):
        names = by_lost if written_by_the_lost_worker(tmp_path, path) else by_others
        names += [record.name for record in Archive(path)]
    assert 0 < len(by_lost) == len(set(by_lost))
    assert len(by_others) == len(set(by_others))
    assert len({*by_lost, *by_others}) == 30
    cli("verify", tmp_path / "new")


CUT_SHORT = """
import multiprocessing, os, signal, sys, time
from multiprocessing.connection import Connection
from lhotse_chunkstore.jobs.executors import open_workers

def send_half(self, data):
    os.write(self.fileno(), data[:100])
    if len(data) > 100:
        os.kill(*{"worker": (os.getpid(), signal.SIGKILL), "ctrl-c": (os.getppid(), signal.SIGINT)}[sys.argv[1]])
        time.sleep(600)

def task(data):
    Connection._send = send_half
    return data

signal.alarm(60)
signal.signal(signal.SIGINT, signal.default_int_handler)
multiprocessing.set_start_method("fork")
try:
    with open_workers(2) as workers:
        list(workers.map(task, [bytes(1 << 20)] * 8, ordered=True))
except BaseException as error:
    print(type(error).__name__)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("blow", "error"), [("worker", "BrokenProcessPool"), ("ctrl-c", "KeyboardInterrupt")])
def test_a_result_that_is_cut_short_does_not_hang_the_pool(blow, error):
    done = python(CUT_SHORT, blow)
    assert (done.stdout, done.stderr) == (f"{error}\n", "")
