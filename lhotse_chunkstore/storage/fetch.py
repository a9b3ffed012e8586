"""Makes the requests of many reads together, so that their waits overlap.

The reads are served one after another on the calling thread until one has to wait for its storage. So a warm cache
pays for nothing more, and a store that is down is found out by one request. After a short wait, as from a cold SSD,
the system is told of all the ranges that will be read. After a long one, they are joined and given to threads.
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

#: Threads cost more than they save on a wait shorter than this.
_LONG_WAIT_SECONDS = 0.0005
#: No disk answers sooner.
_SHORTEST_WAIT_SECONDS = 0.00003
#: Ranges of a file this near each other are read as one. The bytes between them cost less than a request.
_LARGEST_GAP = 1 << 15
#: Ranges are joined up to this many bytes, since a store sends several responses faster than one long one.
_LARGEST_JOINED = 1 << 21


class FileRange(NamedTuple):
    path: str
    offset: int
    size: int


#: Bytes to read, or a function that does its own reading and may be called on any thread.
Request = FileRange | Callable[[], None]
#: One read. It yields each request, and is sent the bytes of a range, which are fewer at the end of a file.
Fetching = Generator[Request, bytes, None]
_Answer = bytes | Exception


class _Read:
    """A ``Fetching`` under way."""

    __slots__ = ("_fetching", "error", "request")

    def __init__(self, fetching: Fetching) -> None:
        self._fetching = fetching
        self.error: Exception | None = None
        #: What it waits for. None once it has ended.
        self.request: Request | None = None
        self.take(None)

    def take(self, answer: _Answer | None) -> None:
        """None starts it."""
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
    """Those of this thread. A long copy takes time too, and so does losing the processor, but only a wait sleeps."""

    def __init__(self) -> None:
        #: In seconds.
        self.longest = 0.0
        self._sleeps = _count_sleeps()

    def note(self, started: float) -> None:
        seconds = time.perf_counter() - started
        if seconds > _SHORTEST_WAIT_SECONDS and (sleeps := _count_sleeps()) > self._sleeps:
            self._sleeps, self.longest = sleeps, max(self.longest, seconds)


def _count_sleeps() -> int:
    """macOS does not count a thread's, so there the result always rises, and time alone decides."""
    this_thread = getattr(resource, "RUSAGE_THREAD", None)
    return time.perf_counter_ns() if this_thread is None else resource.getrusage(this_thread).ru_nvcsw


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


def _serve(read: _Read, request: Request, waits: _Waits) -> None:
    """Answers the read's request, and those that follow in the same file for as long as nothing has had to wait."""
    started = time.perf_counter()
    if not isinstance(request, FileRange):
        read.take(_answer(request))
        waits.note(started)
        return
    try:
        with open_for_reading(request.path) as source:
            while True:
                read.take(source.read(request.offset, request.size))
                waits.note(started)
                if waits.longest or not isinstance(read.request, FileRange) or read.request.path != request.path:
                    return
                request = read.request
    except Exception as error:
        read.take(error)
        waits.note(started)


def _serve_in_rounds(reads: list[_Read], waits: _Waits) -> None:
    """Each round answers one request of every read. The threads end with the call, so a later fork finds none."""
    # It starts a thread only for a request that finds no idle one.
    with ThreadPoolExecutor(max(1, min(MOST_IN_FLIGHT, descriptor_share())), "chunkstore-fetch") as threads:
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
        with open_for_reading(request.path) as source:
            return source.read(request.offset, request.size)
    except Exception as error:
        return error


def _answer_on_threads(threads: ThreadPoolExecutor, requests: list[Request]) -> list[_Answer]:
    answers: dict[int, _Answer] = {}
    answer_group, groups = partial(_answer_group, current_budget(), requests), list(_groups(requests))
    try:
        results = threads.map(answer_group, groups)
    except RuntimeError:  # the process may start no more threads, or its main thread has ended
        results = map(answer_group, groups)
    for answered in results:
        answers.update(answered)
    return [answers[number] for number in range(len(requests))]


class _Group(NamedTuple):
    """Requests that one can stand for."""

    joined: Request
    numbers: list[int]


def _groups(requests: list[Request]) -> Iterator[_Group]:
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


def _answer_group(patience: OutageBudget, requests: list[Request], group: _Group) -> dict[int, _Answer]:
    with patience.shared():
        answer = _answer(group.joined)
        may_be_one_bad_spot = isinstance(answer, ArchiveIOError) and not isinstance(answer, MissingArchiveError)
        if may_be_one_bad_spot and len(group.numbers) > 1:
            return {number: _answer(requests[number]) for number in group.numbers}
    return {number: _part_of(answer, group.joined, requests[number]) for number in group.numbers}


def _part_of(answer: _Answer, joined: Request, request: Request) -> _Answer:
    if isinstance(answer, bytes) and isinstance(joined, FileRange) and isinstance(request, FileRange):
        start = request.offset - joined.offset
        return answer[start : start + request.size]
    return answer
