"""One archive for each process, so that any number of them can store under one name and never share a file.

Pickled copies of a writer store this way, and so do a job's workers. For ``NAME.lcs`` a process has
``NAME-LABEL.lcs``, which its threads share.
"""

import contextlib
import multiprocessing.util
import os
import secrets
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator

from ..storage.locations import locate
from .names import sibling_path
from .writer import ArchiveWriter

#: The most idle archives that stay open. A long-lived worker may serve any number of names, a few at a time.
_MOST_OPEN = 8


class _ProcessArchives:
    """The archives that this process writes. Safe across threads."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Starts afresh under a new label, as a forked child must."""
        #: The label of this process's archives. It is random, because process ids repeat across the hosts of a cluster.
        self._label = secrets.token_hex(6)
        self._lock = threading.RLock()
        #: The open archives by their shared name, least recently used first.
        self._writers: OrderedDict[str, ArchiveWriter] = OrderedDict()
        self._borrowers: Counter[str] = Counter()
        self._closes_at_exit = False

    def path_for(self, name: str) -> str:
        """Returns the path of the archive that ``borrow`` gives.

        For an object store, where each is new, it is ``name`` itself.
        """
        return sibling_path(name, self._label) if locate(name).appendable else name

    @contextlib.contextmanager
    def borrow(self, name: str, sync: bool = False) -> Iterator[ArchiveWriter]:
        """Gives this process's archive for ``name``, ready to append to.

        With ``sync``, what was stored is durable when the block ends. Otherwise it is when the process ends.
        """
        if not locate(name).appendable:
            # An object exists only once it is closed, and a borrower may never come back. So each gets a new one.
            with ArchiveWriter(sibling_path(name, secrets.token_hex(8))) as writer:
                writer.begin(keep=True)
                yield writer
            return
        with self._lock:
            writer = self._open(name)
            self._borrowers[name] += 1
        try:
            yield writer
        finally:
            with self._lock:
                self._borrowers -= Counter([name])
                if sync:
                    self.close(name)

    def close(self, name: str) -> None:
        """Makes the archive durable. It stays open while another thread has it borrowed."""
        with self._lock:
            if name in self._borrowers:
                self._writers[name].sync()
            elif name in self._writers:
                self._writers.pop(name).close()

    def _open(self, name: str) -> ArchiveWriter:
        if not self._closes_at_exit:
            # Unlike atexit, this also runs in forked multiprocessing workers.
            multiprocessing.util.Finalize(None, self._close_all, exitpriority=0)
            self._closes_at_exit = True
        idle = [each for each in self._writers if each not in self._borrowers]
        if name in idle and not locate(self.path_for(name)).is_file():
            self._writers.pop(name).discard()  # a long-lived worker, and an earlier job's folder is gone
        elif name not in self._writers and len(idle) >= _MOST_OPEN:
            self.close(idle[0])
        if name not in self._writers:
            self._writers[name] = ArchiveWriter(self.path_for(name))
        self._writers.move_to_end(name)
        self._writers[name].begin(keep=True)
        return self._writers[name]

    def _close_all(self) -> None:
        for name in list(self._writers):
            self.close(name)


PROCESS_ARCHIVES = _ProcessArchives()
os.register_at_fork(after_in_child=PROCESS_ARCHIVES.reset)
