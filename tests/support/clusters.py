"""A real Dask cluster on loopback."""

import contextlib
import os
import signal
import time

import pytest


def die_once_inside_a_write(marker):
    """Runs on a Dask worker. The first process to reach its seventh write leaves half of it, and is killed.

    The marker gets the inode of the file that it was writing.
    """
    real, writes = os.pwrite, []

    def pwrite(descriptor, data, offset):
        writes.append(time.sleep(0.02))
        if len(writes) == 7:
            try:
                with open(marker, "x") as file:
                    file.write(str(os.fstat(descriptor).st_ino))
            except FileExistsError:
                return real(descriptor, data, offset)
            real(descriptor, data[: len(data) // 2], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(descriptor, data, offset)

    os.pwrite = pwrite


@contextlib.contextmanager
def cluster_that_loses_a_worker(folder):
    """Gives a client. One of the two workers must have been killed by the end of the block."""
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        client.run(die_once_inside_a_write, str(folder / "died"))
        yield client
    assert (folder / "died").exists()


def written_by_the_lost_worker(folder, path):
    return path.stat().st_ino == int((folder / "died").read_text())
