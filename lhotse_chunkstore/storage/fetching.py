"""Makes the requests of many reads together, so that their waits overlap.

Requests are made one after another on the calling thread until one of them has to wait for its storage. Only then are
threads started. So a warm cache pays for none, and a store that is down is found out by one request.
"""

import contextlib
import resource
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from ..errors import ArchiveIOError, MissingArchiveError
from .interfaces import MOST_IN_FLIGHT
from .locations import open_source
from .patience import Patience, current_patience
from .pool import descriptor_share

#: Threads cost more than they save on a wait shorter than this.
_SLOW_SECONDS = 0.0005
#: Ranges of a file this near each other are read as one. The bytes between them cost less than a request.
_LARGEST_GAP = 1 << 15
#: Ranges are joined up to this many bytes, since a store sends several responses faster than one long one.
_LARGEST_JOINED = 1 << 21
#: macOS counts only for the whole process.
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class FileRange(NamedTuple):
    path: str
    offset: int
    size: int


#: Bytes to read, or a function that does its own reading and may be called on any thread.
Request = FileRange | Callable[[], None]
#: One read. It yields each request, and is sent the bytes of a range, which are fewer at the end of a file.
Fetching = Generator[Request, bytes, None]
_Answer = bytes | Exception


def fetch_together(fetchings: Sequence[Fetching]) -> list[Exception | None]:
    """Takes the reads to their ends, in rounds of one request from each. Returns what stopped each, if anything did."""
    errors: list[Exception | None] = [None] * len(fetchings)
    answers: dict[int, _Answer | None] = dict.fromkeys(range(len(fetchings)))
    with contextlib.closing(_Fetcher()) as fetcher:
        while answers:
            requests = {}
            for number, answer in answers.items():
                try:
                    requests[number] = _resume(fetchings[number], answer)
                except StopIteration:
                    pass
                except Exception as error:
                    errors[number] = error
            answers = dict(zip(requests, fetcher.answer(list(requests.values())), strict=True))
    return errors


def _resume(fetching: Fetching, answer: _Answer | None) -> Request:
    if answer is None:
        return next(fetching)
    return fetching.throw(answer) if isinstance(answer, Exception) else fetching.send(answer)


class _Fetcher:
    """Its threads end with it, so a fork between two batches finds none."""

    def __init__(self) -> None:
        self._threads: ThreadPoolExecutor | None = None

    def close(self) -> None:
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)

    def answer(self, requests: list[Request]) -> list[_Answer]:
        answers = list(self._answer_until_slow(requests)) if self._threads is None and requests else []
        if self._threads is not None:
            answers += _answer_on_threads(self._threads, requests[len(answers) :])
        return answers

    def _answer_until_slow(self, requests: list[Request]) -> Iterator[_Answer]:
        """A long copy takes time too, and so does losing the processor. Only a wait puts the thread to sleep."""
        sleeps = _count_sleeps()
        for request in requests:
            started = time.perf_counter()
            yield _answer(request)
            if time.perf_counter() - started > _SLOW_SECONDS and _count_sleeps() > sleeps:
                # It starts a thread only when it has no idle one, so storage that is not very slow gets few.
                self._threads = ThreadPoolExecutor(max(1, min(MOST_IN_FLIGHT, descriptor_share())), "chunkstore-fetch")
                return


def _count_sleeps() -> int:
    return resource.getrusage(_THIS_THREAD).ru_nvcsw


def _answer(request: Request) -> _Answer:
    try:
        if not isinstance(request, FileRange):
            request()
            return b""
        with open_source(request.path) as source:
            return source.read(request.offset, request.size)
    except Exception as error:
        return error


def _answer_on_threads(threads: ThreadPoolExecutor, requests: list[Request]) -> list[_Answer]:
    groups = list(_groups(requests))
    answers: dict[int, _Answer] = {}
    for answered in threads.map(partial(_answer_group, current_patience(), requests), groups):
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


def _answer_group(patience: Patience, requests: list[Request], group: _Group) -> dict[int, _Answer]:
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
