import os
import sys

import numpy as np
import psutil
import pytest

from lhotse_chunkstore import (
    ChunkStoreError,
    MissingArchiveError,
    StaleKeyError,
    close_handles,
    handle_scope,
    handle_stats,
    set_max_open_files,
)
from lhotse_chunkstore.archive.reader import read_array
from lhotse_chunkstore.storage.locations import open_for_reading

from ..support.archives import store
from ..support.processes import python


@pytest.fixture
def archives(tmp_path):
    paths = [str(tmp_path / f"{i}.lcs") for i in range(6)]
    return [(path, store(path, [np.array([i])])[0]) for i, path in enumerate(paths)]


def really_open(tmp_path):
    files = psutil.Process().open_files()
    return sorted(os.path.basename(file.path) for file in files if file.path.startswith(str(tmp_path.resolve())))


def test_the_least_recently_used_goes_first(tmp_path, archives):
    set_max_open_files(3)
    before = handle_stats()
    for i in (0, 1, 2, 0, 3):
        read_array(*archives[i])
    assert really_open(tmp_path) == ["0.lcs", "2.lcs", "3.lcs"]
    assert handle_stats() == (3, 0, 3, before.hits + 1, before.opens + 4, before.evictions + 1)
    set_max_open_files(1)
    assert really_open(tmp_path) == ["3.lcs"]


def test_a_limit_of_zero_keeps_none(tmp_path, archives):
    set_max_open_files(0)
    assert read_array(*archives[4]) == 4
    assert really_open(tmp_path) == []
    with pytest.raises(ValueError, match="0 or more"):
        set_max_open_files(-1)


def test_a_scope_closes_handles_and_restores_the_limit(tmp_path, archives):
    with pytest.raises(ZeroDivisionError), handle_scope(2):
        for archive in archives:
            read_array(*archive)
        assert len(really_open(tmp_path)) == 2
        raise ZeroDivisionError
    assert really_open(tmp_path) == [] and handle_stats().limit == 64


def test_a_handle_in_use_outlives_closing_and_eviction(tmp_path, archives):
    set_max_open_files(1)
    with open_for_reading(archives[0][0]) as file:
        close_handles()
        read_array(*archives[1])
        assert handle_stats().in_use == 1
        assert file.read(1, 3) == b"LCS"
    assert really_open(tmp_path) == []


def test_a_replaced_or_deleted_file_is_not_served(tmp_path, archives):
    (path, old_key), (other, new_key) = archives[:2]
    read_array(path, old_key)
    os.replace(other, path)
    assert read_array(path, new_key) == 1
    with pytest.raises(StaleKeyError):
        read_array(path, old_key)
    os.remove(path)
    with pytest.raises(MissingArchiveError):
        read_array(path, new_key)
    assert handle_stats().open == 0


def test_a_relative_path_follows_the_working_directory(tmp_path, monkeypatch):
    keys = [store(tmp_path / folder / "a.lcs", [np.array([i])])[0] for i, folder in enumerate("xy")]
    for i, folder in enumerate("xy"):
        monkeypatch.chdir(tmp_path / folder)
        assert read_array("a.lcs", keys[i]) == i


def test_the_limit_from_the_environment():
    code = "import lhotse_chunkstore as c; print(c.handle_stats().limit)"
    assert python(code, env={"LHOTSE_CHUNKSTORE_MAX_OPEN_FILES": "5"}).stdout == "5\n"
    failed = python(code, env={"LHOTSE_CHUNKSTORE_MAX_OPEN_FILES": "many"}, status=1)
    assert f"{ChunkStoreError.__name__}: LHOTSE_CHUNKSTORE_MAX_OPEN_FILES is 'many'" in failed.stderr


MANY_ARCHIVES = """
import os, resource, sys, threading
import numpy, psutil
from lhotse_chunkstore import handle_stats, set_max_open_files
from lhotse_chunkstore.archive.reader import read_array
from tests.support.archives import store

os.fsync = lambda descriptor: None
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
set_max_open_files(1000)
ramp = numpy.arange(4000, dtype="f4").reshape(50, 80) % 17
paths = [f"{sys.argv[1]}/{i}.lcs" for i in range(2000)]
keys = [store(path, [ramp + i])[0] for i, path in enumerate(paths)]
right, most = [], []

def is_right(i):
    return abs(read_array(paths[i], keys[i]) - ramp - i).max() < 0.02

def work(seed):
    order = numpy.random.default_rng(seed).permutation(2000)
    right.append(all(is_right(i) and handle_stats().open <= 64 + 8 for i in order))

threads = [threading.Thread(target=work, args=[seed]) for seed in range(8)]
for thread in threads:
    thread.start()
for _ in range(10):  # forks while the threads hold handles, and maybe the pool's lock
    if (child := os.fork()) == 0:
        os._exit(0 if handle_stats().open == 0 and all(map(is_right, range(100))) else 1)
    right.append(os.waitpid(child, 0)[1] == 0)
for thread in threads:
    thread.join()
print(sum(right), handle_stats().limit, psutil.Process().num_fds() < 80)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "darwin", reason="forking a threaded process is unsafe on macOS")
def test_2000_archives_from_8_threads_and_forks_under_a_low_ulimit(tmp_path):
    assert python(MANY_ARCHIVES, tmp_path).stdout == "18 64 True\n"
