import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lhotse_chunkstore import Archive, ArchiveLockedError
from lhotse_chunkstore.archive.per_process import PROCESS_ARCHIVES

from ..support.archives import open_writer, put
from ..support.data import assert_same_bits, logmel


def put_shared(name, seed, sync=False):
    with PROCESS_ARCHIVES.borrow(name, sync) as writer:
        return writer.path, put(writer, logmel(40, 8, seed), tick_power=None)


def is_open(path):
    try:
        with open_writer(path, keep=True):
            return False
    except ArchiveLockedError:
        return True


@pytest.mark.parametrize("sync", [False, True])
def test_threads_share_one_archive(tmp_path, sync):
    name = str(tmp_path / "a.lcs")
    with ThreadPoolExecutor(4) as executor:
        stored = list(executor.map(lambda seed: put_shared(name, seed, sync), range(60)))
    (path,) = tmp_path.iterdir()
    assert is_open(path) != sync
    PROCESS_ARCHIVES.close(name)
    assert len(Archive(path)) == 60
    for seed, (_, key) in enumerate(stored):
        assert_same_bits(Archive(path).read(key), logmel(40, 8, seed))


def test_a_sync_does_not_close_an_archive_that_another_thread_uses(tmp_path):
    name = str(tmp_path / "a.lcs")
    with PROCESS_ARCHIVES.borrow(name, sync=True) as writer:
        other = threading.Thread(target=put_shared, args=(name, 1, True))
        other.start()
        other.join()
        put(writer, logmel(40, 8, 2))
    assert len(Archive(writer.path)) == 2 and not is_open(writer.path)


def test_a_forked_child_has_an_archive_of_its_own(tmp_path):
    name = str(tmp_path / "a.lcs")
    put_shared(name, 0)
    child = multiprocessing.get_context("fork").Process(target=put_shared, args=(name, 1))
    child.start()
    child.join()
    put_shared(name, 2, sync=True)
    assert sorted(len(Archive(path)) for path in tmp_path.iterdir()) == [1, 2]


def test_few_archives_stay_open_and_a_closed_one_is_added_to(tmp_path):
    names = [str(tmp_path / f"{i}.lcs") for i in range(20)]
    for seed in range(2):
        paths = [put_shared(name, seed)[0] for name in names]
    assert sum(map(is_open, paths)) == 8
    for name in names:
        PROCESS_ARCHIVES.close(name)
    assert [len(Archive(path)) for path in paths] == [2] * 20


def test_an_archive_that_was_deleted_is_begun_again(tmp_path):
    name = str(tmp_path / "a.lcs")
    os.remove(put_shared(name, 0)[0])
    path, key = put_shared(name, 1, sync=True)
    assert_same_bits(Archive(path).read(key), logmel(40, 8, 1))
