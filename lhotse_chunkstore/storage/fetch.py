"""Fetching the bytes of many reads together, so that their waits overlap.

1. The reads are served one after another on the calling thread, until one has to wait for its storage. So a warm cache
   pays for nothing more, and a store that is down is found out by one request.
2. After a short wait, as from a cold SSD, the system is told of all the ranges that will be read.
3. After a long one, the ranges are joined and given to threads.
"""

import resource
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from ..errors import ArchiveIOError, MissingArchiveError, forget_traceback
from .files import MOST_IN_FLIGHT
from .locations import locate, open_for_reading
from .outages import OutageBudget, current_budget
from .pool import descriptor_share

#: The shortest wait that is worth threads. On a shorter one they cost more than they save.
_LONG_WAIT_SECONDS = 0.0005
#: The shortest time that can be a wait, since no disk answers sooner.
_SHORTEST_WAIT_SECONDS = 0.00003
#: The largest gap between two ranges of a file that are read as one. The bytes in it cost less than a request.
_LARGEST_GAP = 1 << 15
#: The most bytes that ranges are joined into, since a store sends several responses faster than one long one.
_LARGEST_JOINED = 1 << 21


class FileRange(NamedTuple):
    """Some consecutive bytes of a file."""

    path: str
    offset: int
    size: int


#: Bytes to read, or a function that does its own reading and may be called on any thread.
Request = FileRange | Callable[[], None]
#: One read. It yields each request, and is sent the bytes of a range, which are fewer at the end of a file.
Fetching = Generator[Request, bytes, None]
_Answer = bytes | Exception


def fetch_together(fetchings: Sequence[Fetching]) -> list[Exception | None]:
    """Takes the reads to their ends. Returns what stopped each, if anything did."""
    reads = list(map(_Read, fetchings))
    waits = _Waits()
    for read in reads:
        while read.request is not None and not waits.longest:
            _serve(read, read.request, waits)
    if waits.longest:
        _serve_in_rounds(reads, waits)
    errors = [read.error for read in reads]
    for error in filter(None, errors):
        forget_traceback(error)
    return errors


class _Read:
    """A ``Fetching`` under way."""

    __slots__ = ("_fetching", "error", "request")

    def __init__(self, fetching: Fetching) -> None:
        self._fetching = fetching
        self.error: Exception | None = None
        #: The request that it waits for. It is None once the read has ended.
        self.request: Request | None = None
        self.take(None)

    def take(self, answer: _Answer | None) -> None:
        """Gives the read the answer to its request, and notes its next one. An answer of None starts the read."""
        self.request = None
        if isinstance(answer, Exception):
            self.error = answer
            return
        try:
            self.request = next(self._fetching) if answer is None else self._fetching.send(answer)
        except StopIteration:
            pass
        except Exception as error:
            self.error = error


class _Waits:
    """The waits of this thread for its storage.

    A long copy takes time too, and so does losing the processor, but only a wait sleeps.
    """

    def __init__(self) -> None:
        #: The longest wait so far, in seconds.
        self.longest = 0.0
        self._sleeps = _count_sleeps()

    def note(self, started: float) -> None:
        """Counts the time since ``started`` as a wait, if the thread has slept in it."""
        seconds = time.perf_counter() - started
        if seconds > _SHORTEST_WAIT_SECONDS and (sleeps := _count_sleeps()) > self._sleeps:
            self._sleeps = sleeps
            self.longest = max(self.longest, seconds)


def _count_sleeps() -> int:
    """Returns how often this thread has slept.

    macOS does not count that, so there the result always rises, and time alone decides.
    """
    this_thread = getattr(resource, "RUSAGE_THREAD", None)
    return time.perf_counter_ns() if this_thread is None else resource.getrusage(this_thread).ru_nvcsw


def _serve(read: _Read, request: Request, waits: _Waits) -> None:
    """Answers the read's request, and those that follow in the same file for as long as nothing has had to wait."""
    started = time.perf_counter()
    if not isinstance(request, FileRange):
        read.take(_answer(request))
        waits.note(started)
        return
    try:
        with open_for_reading(request.path) as file:
            while True:
                read.take(file.read(request.offset, request.size))
                waits.note(started)
                if waits.longest or not isinstance(read.request, FileRange) or read.request.path != request.path:
                    return
                request = read.request
    except Exception as error:
        read.take(error)
        waits.note(started)


def _serve_in_rounds(reads: list[_Read], waits: _Waits) -> None:
    """Answers one request of every read in each round, until all have ended.

    The threads end with the call, so a later fork finds none.
    """
    most_threads = max(1, min(MOST_IN_FLIGHT, descriptor_share()))
    # The executor starts a thread only for a request that finds no idle one.
    with ThreadPoolExecutor(most_threads, "chunkstore-fetch") as threads:
        while waiting := deque((read, read.request) for read in reads if read.request is not None):
            if waits.longest < _LONG_WAIT_SECONDS:
                for _, request in waiting:
                    if isinstance(request, FileRange):
                        locate(request.path).expect_read(request.offset, request.size)
            while waiting and waits.longest < _LONG_WAIT_SECONDS:
                _serve(*waiting.popleft(), waits)
            answers = _answer_on_threads(threads, [request for _, request in waiting])
            for (read, _), answer in zip(waiting, answers, strict=True):
                read.take(answer)


def _answer(request: Request) -> _Answer:
    try:
        if not isinstance(request, FileRange):
            request()
            return b""
        with open_for_reading(request.path) as file:
            return file.read(request.offset, request.size)
    except Exception as error:
        return error


def _answer_on_threads(threads: ThreadPoolExecutor, requests: list[Request]) -> list[_Answer]:
    answers: dict[int, _Answer] = {}
    answer_group = partial(_answer_group, current_budget(), requests)
    groups = list(_groups(requests))
    try:
        results = threads.map(answer_group, groups)
    except RuntimeError:  # the process may start no more threads, or its main thread has ended
        results = map(answer_group, groups)
    for answered in results:
        answers.update(answered)
    return [answers[number] for number in range(len(requests))]


class _Group(NamedTuple):
    """Some requests, by their numbers, and the one request that stands for them."""

    joined: Request
    numbers: list[int]


def _groups(requests: list[Request]) -> Iterator[_Group]:
    """Yields the requests in groups, joining the ranges that lie near each other in a file."""
    ranges = []
    for number, request in enumerate(requests):
        if isinstance(request, FileRange):
            ranges.append((request, number))
        else:
            yield _Group(request, [number])
    ranges.sort(reverse=True)
    while ranges:
        (path, start, size), number = ranges.pop()
        numbers = [number]
        while ranges:
            following = ranges[-1][0]
            grown = max(size, following.offset + following.size - start)
            is_near = following.path == path and following.offset <= start + size + _LARGEST_GAP
            if not is_near or grown > max(size, _LARGEST_JOINED):
                break
            size = grown
            numbers.append(ranges.pop()[1])
        yield _Group(FileRange(path, start, size), numbers)


def _answer_group(budget: OutageBudget, requests: list[Request], group: _Group) -> dict[int, _Answer]:
    """Returns the answer to each request of the group, by its number."""
    with budget.shared():
        answer = _answer(group.joined)
        may_be_one_bad_spot = isinstance(answer, ArchiveIOError) and not isinstance(answer, MissingArchiveError)
        if may_be_one_bad_spot and len(group.numbers) > 1:
            return {number: _answer(requests[number]) for number in group.numbers}
    return {number: _part_of(answer, group.joined, requests[number]) for number in group.numbers}


def _part_of(answer: _Answer, joined: Request, request: Request) -> _Answer:
    """Returns one request's part of the answer to a joined one."""
    if isinstance(answer, bytes) and isinstance(joined, FileRange) and isinstance(request, FileRange):
        start = request.offset - joined.offset
        return answer[start : start + request.size]
    return answer
