"""A child is forked while other threads are busy. It inherits the locks that they hold, and must need none of them."""

import pytest

from .support.cuts import feature_cuts
from .support.manifests import save
from .support.processes import python

pytestmark = pytest.mark.slow

#: Follows code that defines ``is_right``, and ``busy_with``, which has a function for each thread to repeat.
FORK_BESIDE_THREADS = """
import faulthandler, os, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor

def repeat(work):
    while True:
        assert work(), "a thread got a wrong result"
        if done.is_set():
            return

done = threading.Event()
sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(len(busy_with)) as pool:
    threads = [pool.submit(repeat, work) for work in busy_with]
    try:
        for _ in range(25):
            if not (child := os.fork()):
                faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)  # shows where it hangs
                signal.alarm(60)
                try:
                    os._exit(0 if is_right() else 3)
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                    os._exit(1)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            assert status == 0, {-signal.SIGALRM: "a child hung", 3: "a child got a wrong result"}.get(status, status)
    finally:
        done.set()
    for thread in threads:
        thread.result()
"""

#: As IPython's history and some loggers do. This query allocates so often that it mostly holds SQLite's global lock.
USE_SQLITE = """
import sqlite3

database = sqlite3.connect(":memory:", check_same_thread=False)  # kept, since a child that closed it would hang

def use_sqlite():
    numbers = "WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n LIMIT 20000)"
    return database.execute(f"{numbers} SELECT max(upper(hex(i))) FROM n").fetchone()
"""

READ = """
import sys
from lhotse import CutSet
from lhotse_chunkstore import PrecomputedWithFallback

cuts, strategy = CutSet.from_file(sys.argv[1]).to_eager(), PrecomputedWithFallback(strict=True)
expected = strategy(cuts)[0].numpy()

def is_right():
    return (strategy(cuts)[0].numpy() == expected).all()

busy_with = [is_right, is_right, use_sqlite]
"""

WRITE_AGAIN = """
import sys
import numpy as np
from lhotse_chunkstore import ChunkStoreWriter

def write():
    with ChunkStoreWriter(sys.argv[1]) as writer:
        return writer.write("one", np.arange(800).reshape(10, 80))

expected = write()

def is_right():
    return write() == expected

busy_with = [use_sqlite]
"""


@pytest.mark.parametrize("backend", ["chunkstore", "numpy_hdf5", "kaldiio"])
def test_threads_that_read_and_children_forked_among_them_all_get_the_right_values(tmp_path, backend):
    cuts = feature_cuts(tmp_path / "feats", backend, range(100, 400, 20))
    python(USE_SQLITE + READ + FORK_BESIDE_THREADS, save(tmp_path / "cuts.jsonl", cuts))


def test_a_writer_in_a_forked_child_finds_the_arrays_that_its_archive_holds(tmp_path):
    python(USE_SQLITE + WRITE_AGAIN + FORK_BESIDE_THREADS, tmp_path / "feats.lcs")
