"""Runs tasks here, on local processes or on a caller's executor, with few enough waiting at a time."""

import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from ..redaction import LOG
from .job import JobError

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

#: The tasks that a worker has: one that is running and one that waits, so that it is never idle.
_TASKS_PER_WORKER = 2
#: The time between two looks at the workers, while no task ends.
_WATCH_SECONDS = 1
_GUARD = (
    "Worker processes start by importing the main script here, so it must not start the job again as it is imported. "
    'Put the call under `if __name__ == "__main__":`.'
)
#: The modules that ``--import`` named. A worker that was not forked has to import them too.
USER_MODULES: list[str] = []


class Workers(NamedTuple):
    """The places where tasks run."""

    #: None runs them in this process.
    executor: Executor | None
    #: A function that counts the workers. It is asked each time, since a cluster grows and shrinks.
    count_now: Callable[[], int]
    #: A function that is called during a long wait, and makes the tasks fail if they would never end.
    watch: Callable[[], None] = lambda: None
    #: Whether the executor is shut down at the end, which cancels the tasks that wait. Before Python 3.12, a pool that
    #: loses a worker trips over any that were cancelled in another way.
    is_shut_down: bool = False

    def map(
        self, function: Callable[[_Task], _Result], tasks: Iterable[_Task], ordered: bool
    ) -> Generator[_Result, None, None]:
        """Yields the result of each task, and takes new tasks only as the workers have room for them."""
        with contextlib.closing(self.bursts(function, tasks, ordered)) as bursts:
            yield from chain.from_iterable(bursts)

    def bursts(
        self, function: Callable[[_Task], _Result], tasks: Iterable[_Task], ordered: bool
    ) -> Generator[list[_Result], None, None]:
        """Does what ``map`` does, and yields the results that are ready at one time together."""
        if self.executor is None:
            yield from ([function(task)] for task in tasks)
            return
        tasks = map(_if_it_pickles, tasks) if self.is_shut_down else iter(tasks)
        function = functools.partial(_after_imports, tuple(USER_MODULES), function)
        waiting: list[Future[_Result]] = []
        try:
            while True:
                room = max(0, _TASKS_PER_WORKER * self.count_now() - len(waiting))
                waiting += [self.executor.submit(function, task) for task in islice(tasks, room)]
                if not waiting:
                    return
                while not (done := wait(waiting[:1] if ordered else waiting, _WATCH_SECONDS, FIRST_COMPLETED).done):
                    self.watch()
                waiting = [future for future in waiting if future not in done]
                failed = [future for future in done if future.cancelled() or future.exception() is not None]
                # Results first, so that one failure does not lose its neighbours' work.
                yield [future.result() for future in done if future not in failed]
                for future in failed:
                    future.result()
        finally:
            for future in () if self.is_shut_down else waiting:
                future.cancel()


@contextlib.contextmanager
def open_workers(
    jobs: int, executor: Any = None, scheduler: str | None = None, spawn: bool = False
) -> Iterator[Workers]:
    """Gives the workers that the options ask for. A caller's ``executor``, which may be Dask's, is left running."""
    if scheduler is not None:
        with contextlib.closing(_connect(scheduler)) as client, open_workers(jobs, client) as workers:
            if not client.nthreads():
                LOG.warning("%s has no workers yet. Waiting for one.", scheduler)
            yield workers
    elif hasattr(executor, "get_executor"):
        yield Workers(executor.get_executor(pure=False), lambda: max(jobs, sum(executor.nthreads().values())))
    elif executor is not None:
        yield Workers(executor, lambda: max(jobs, getattr(executor, "_max_workers", 1)))
    elif jobs == 1:
        yield Workers(None, lambda: 1)
    else:
        with _local_processes(jobs, spawn) as workers:
            yield workers


def check_not_being_imported() -> None:
    """Raises in a new worker that is importing a script which starts a job. That would run the job a second time."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):  # as multiprocessing's own check has it
        raise JobError(_GUARD)


@contextlib.contextmanager
def _local_processes(jobs: int, spawn: bool) -> Iterator[Workers]:
    context = multiprocessing.get_context("spawn" if spawn else None)
    pool: Any = ProcessPoolExecutor(jobs, context, initializer=_serve_parent)
    processes = pool._processes  # before Python 3.14 there is no public way to end them
    pipes = pool._result_queue._writer, pool._call_queue._reader
    for pipe in pipes:
        _make_closing_take_turns(pipe)

    def kill_all() -> None:
        for process in list(processes.values()):
            process.kill()
        for pipe in pipes:  # or the pool would wait for ever to finish a message that a worker had begun on
            pipe.close()

    def kill_all_if_one_died() -> None:
        if multiprocessing.connection.wait([process.sentinel for process in list(processes.values())], 0):
            kill_all()

    try:
        try:
            if context.get_start_method() != "fork":
                _check_start(pool)
            yield Workers(pool, lambda: jobs, kill_all_if_one_died, is_shut_down=True)
        except Exception:
            kill_all_if_one_died()
            pool.shutdown(cancel_futures=True)
            raise
        pool.shutdown(cancel_futures=True)
    except BaseException:  # after Ctrl-C, a task may be hours from its end
        kill_all()
        pool.shutdown(cancel_futures=True)
        raise


def _make_closing_take_turns(pipe: Any) -> None:
    """Lets two threads close a pipe. A broken pool closes it too, and both at once would close one descriptor twice."""
    close, lock = pipe.close, threading.Lock()

    def close_in_turn() -> None:
        with lock:
            close()

    pipe.close = close_in_turn


def _check_start(pool: Executor) -> None:
    try:
        pool.submit(int).result()
    except BrokenExecutor:
        raise JobError(f"No worker could start. {_GUARD}") from None


def _if_it_pickles(task: _Task) -> _Task:
    """Returns the task, or raises what pickling it does. A pool that finds that out itself can hang as it shuts down.

    The bytes are not kept, since every waiting task would then hold a copy of the extractor's model.
    """
    with open(os.devnull, "wb") as nowhere:
        pickle.dump(task, nowhere)
    return task


def _after_imports(modules: tuple[str, ...], function: Callable[[_Task], _Result], task: _Task) -> _Result:
    for module in modules:
        importlib.import_module(module)
    return function(task)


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

    signal.signal(signal.SIGINT, lambda *_: None)  # SIG_IGN would pass to the commands that give audio
    threading.Thread(target=follow, daemon=True).start()
