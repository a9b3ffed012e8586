"""Shows that requests are under way together, with no timing."""

import contextlib
import threading
import time


class Rounds:
    """Storage calls ``wait`` in each request, which is held until its round has as many as it should."""

    def __init__(self, *sizes):
        self._barriers = [threading.Barrier(size, timeout=20) for size in sizes]
        self._turns = [barrier for barrier in self._barriers for _ in range(barrier.parties)]
        self._requests, self._lock = 0, threading.Lock()

    def wait(self):
        with self._lock:
            turn, self._requests = self._turns[self._requests : self._requests + 1], self._requests + 1
        # It makes the storage a slow one. On a busy machine, a caller can lose the processor for a few milliseconds,
        # and so would never be seen to wait for a shorter sleep.
        time.sleep(0.1)
        with contextlib.suppress(threading.BrokenBarrierError):
            for barrier in turn:
                barrier.wait()

    def all_met(self):
        return self._requests == len(self._turns) and not any(barrier.broken for barrier in self._barriers)
