"""Runs tasks here, on local processes or on a caller's executor, with few enough waiting at a time."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, TypeVar

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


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
                room = max(0, 2 * self.count_now() - len(waiting))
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
def open_workers(jobs: int, executor: Any = None) -> Iterator[Workers]:
    """``executor`` is a Dask client or a ``concurrent.futures`` executor, and is left running."""
    if hasattr(executor, "get_executor"):
        yield Workers(executor.get_executor(pure=False), lambda: max(jobs, sum(executor.nthreads().values())))
    elif executor is not None:
        yield Workers(executor, lambda: max(jobs, getattr(executor, "_max_workers", 1)))
    elif jobs == 1:
        yield Workers(None, lambda: 1)
    else:
        pool = ProcessPoolExecutor(jobs, initializer=_serve_parent)
        try:
            yield Workers(pool, lambda: jobs)
        finally:
            pool.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    """Leaves Ctrl-C to the parent, and ends with it, even after ``kill -9``."""

    def follow() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow, daemon=True).start()
