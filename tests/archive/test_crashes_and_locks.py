import errno
import fcntl
import itertools
import os
import signal
import subprocess
import time

import numpy as np
import pytest

from lhotse_chunkstore import Archive, ArchiveIOError, ArchiveLockedError, UnsupportedFormatError
from lhotse_chunkstore.archive import format
from lhotse_chunkstore.archive.contents import records_and_gaps
from lhotse_chunkstore.archive.format import parse_key
from lhotse_chunkstore.archive.reader import read_array

from ..support.archives import flip, open_writer, put, store
from ..support.data import ROUNDS, assert_within_half_tick, logmel
from ..support.processes import python, start_python

ENDLESS_WRITER = """
import itertools, os, sys, numpy
from tests.support.archives import open_writer, put
base = numpy.random.default_rng(0).normal(size=(20000, 80)).astype("f4")
with open_writer(sys.argv[1], keep=True) as writer:
    for i in itertools.count(int(sys.argv[2])):
        os.write(1, f"{i} {put(writer, base[: 20000 if i % 3 == 0 else 200] + i)}\\n".encode())
"""


@pytest.mark.slow
def test_every_returned_key_survives_kill_9_and_the_next_append(tmp_path):
    path, rng, keys = str(tmp_path / "a.lcs"), np.random.default_rng(0), {}
    for round in range(6 * min(ROUNDS, 10)):
        with start_python(ENDLESS_WRITER, path, 100 * round) as writer:
            lines = [writer.stdout.readline()]
            time.sleep(rng.uniform(0, 0.03))
            writer.kill()
            keys.update(line.split() for line in lines + writer.stdout.readlines())
    store(path, [np.arange(3)], keep=True)
    base = np.random.default_rng(0).normal(size=(20000, 80)).astype("f4")
    for i, key in keys.items():
        assert_within_half_tick(read_array(path, key), base[: 20000 if int(i) % 3 == 0 else 200] + int(i))
    assert {record.key for record in records_and_gaps(path)} >= set(keys.values())


def test_append_after_a_stop_at_every_byte(tmp_path):
    path = tmp_path / "a.lcs"
    keys = store(path, [logmel(3, 5), np.arange(9)])
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        kept = [key for key in keys if sum(parse_key(key)[:2]) <= size]
        added = store(path, [np.arange(4)], keep=True)
        assert [record.key for record in records_and_gaps(str(path))] == kept + added


def test_append_reads_only_the_ends_of_a_clean_archive(tmp_path, monkeypatch):
    store(tmp_path / "a.lcs", [logmel(50, seed=i) for i in range(100)])
    counts, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, count, offset: counts.append(count) or pread(fd, count, offset))
    store(tmp_path / "a.lcs", [np.arange(3)], keep=True)
    assert 0 < sum(counts) < 100


def test_append_never_removes_damaged_bytes(tmp_path):
    path = tmp_path / "a.lcs"
    keys = store(path, [logmel(20), logmel(30)])
    flip(path, parse_key(keys[1]).offset + 19, 7)  # the last record's size now runs past the end
    before = path.read_bytes()
    (key,) = store(path, [np.arange(3)], keep=True)
    assert path.read_bytes().startswith(before)
    assert read_array(str(path), key).tolist() == [0, 1, 2]


def test_append_refuses_another_kind_of_file(tmp_path):
    (tmp_path / "a.lcs").write_text("notes")
    with pytest.raises(UnsupportedFormatError, match="a.lcs"):
        store(tmp_path / "a.lcs", [], keep=True)
    assert (tmp_path / "a.lcs").read_text() == "notes"


@pytest.mark.slow
@pytest.mark.parametrize("keep", [False, True])
def test_a_second_writer_is_refused_and_changes_nothing(tmp_path, keep):
    path = tmp_path / "a.lcs"
    with open_writer(path) as writer:
        key = put(writer, np.arange(3))
        read_array(str(path), key)
        with pytest.raises(ArchiveLockedError, match="a.lcs: another writer"):
            store(path, [], keep)
        other = python("import sys, tests.support.archives as a; a.store(sys.argv[1], [])", path, status=1)
        assert "ArchiveLockedError" in other.stderr
    assert len(Archive(path)) == 1


def test_a_dead_writer_and_its_living_child_leave_no_lock(tmp_path):
    code = """
import os, sys, numpy
from tests.support.archives import open_writer, put
with open_writer(sys.argv[1]) as writer:
    put(writer, numpy.arange(3))
    if os.fork() == 0:
        print(os.getpid(), flush=True)
    sys.stdin.read()
"""
    with start_python(code, tmp_path / "a.lcs", stdin=subprocess.PIPE) as writer:
        child = int(writer.stdout.readline())
        with pytest.raises(ArchiveLockedError):
            store(tmp_path / "a.lcs", [], keep=True)
        writer.kill()
        writer.wait()
        store(tmp_path / "a.lcs", [np.arange(4)], keep=True)
        os.kill(child, signal.SIGKILL)  # fails if the child was not alive all along
    assert len(Archive(tmp_path / "a.lcs")) == 2


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524])
def test_without_locks_writing_works_and_a_clash_is_noticed(tmp_path, monkeypatch, number):
    def no_locks(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    path = tmp_path / "a.lcs"
    with pytest.raises(ArchiveIOError, match="changed while this writer"), open_writer(path) as first:
        put(first, np.arange(3))
        store(path, [np.arange(4)], keep=True)
        put(first, np.arange(5))
    assert [len(record.read()) for record in Archive(path)] == [3, 4]


def test_a_writer_notices_that_its_archive_was_removed(tmp_path):
    with pytest.raises(ArchiveIOError, match="removed"), open_writer(tmp_path / "a.lcs") as writer:
        (tmp_path / "a.lcs").unlink()
        put(writer, np.arange(3))


@pytest.mark.parametrize("reads_before", range(4))
def test_a_scan_that_meets_a_writer_starting_finds_no_damage(tmp_path, monkeypatch, reads_before):
    path, reads, pread = tmp_path / "a.lcs", itertools.count(), os.pread
    path.touch()

    def racing(*given):
        if next(reads) == reads_before:
            path.write_bytes(format.pack_file_header())
        return pread(*given)

    monkeypatch.setattr(os, "pread", racing)
    assert [gap.unfinished for gap in records_and_gaps(str(path))] == [True]
