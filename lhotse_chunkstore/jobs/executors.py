"""Runs tasks here, on local processes or on a caller's executor, with few enough waiting at a time."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from .job import JobError

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

#: One that is running and one that waits, so that a worker is never idle and memory stays flat.
_TASKS_PER_WORKER = 2


class Workers(NamedTuple):
    executor: Executor | None
    #: Asked each time, since a cluster grows and shrinks.
    count_now: Callable[[], int]

    def map(
        self, function: Callable[[_Task], _Result], tasks: Iterable[_Task], ordered: bool
    ) -> Generator[_Result, None, None]:
        if self.executor is None:
            yield from map(function, tasks)
            return
        tasks = iter(tasks)
        waiting: list[Future[_Result]] = []
        try:
            while True:
                room = max(0, _TASKS_PER_WORKER * self.count_now() - len(waiting))
                waiting += [self.executor.submit(function, task) for task in islice(tasks, room)]
                if not waiting:
                    return
                done = waiting[:1] if ordered else wait(waiting, return_when=FIRST_COMPLETED).done
                # Results first, so that one failure does not lose its neighbours' work.
                for future in sorted(done, key=lambda each: each.cancelled() or each.exception() is not None):
                    waiting.remove(future)
                    yield future.result()
        finally:
            for future in waiting:
                future.cancel()


@contextlib.contextmanager
def open_workers(
    jobs: int, executor: Any = None, scheduler: str | None = None, spawn: bool = False
) -> Iterator[Workers]:
    """``executor`` is a Dask client or a ``concurrent.futures`` executor, and is left running."""
    if scheduler is not None:
        with contextlib.closing(_connect(scheduler)) as client, open_workers(jobs, client) as workers:
            if not client.nthreads():
                logging.getLogger("lhotse_chunkstore").warning("%s has no workers yet. Waiting for one.", scheduler)
            yield workers
    elif hasattr(executor, "get_executor"):
        yield Workers(executor.get_executor(pure=False), lambda: max(jobs, sum(executor.nthreads().values())))
    elif executor is not None:
        yield Workers(executor, lambda: max(jobs, getattr(executor, "_max_workers", 1)))
    elif jobs == 1:
        yield Workers(None, lambda: 1)
    else:
        pool = ProcessPoolExecutor(
            jobs, multiprocessing.get_context("spawn" if spawn else None), initializer=_serve_parent
        )
        try:
            yield Workers(pool, lambda: jobs)
        finally:
            pool.shutdown(cancel_futures=True)


def _connect(scheduler: str) -> Any:
    try:
        from distributed import Client

        return Client(scheduler, set_as_default=False)
    except ImportError:
        raise JobError("A scheduler needs Dask. Install lhotse-chunkstore[dask].") from None
    except (OSError, ValueError) as error:
        raise JobError(f"{scheduler}: cannot reach a Dask scheduler ({error}). Check the address.") from error


def _serve_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends with it, even after ``kill -9``."""

    def follow() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow, daemon=True).start()
