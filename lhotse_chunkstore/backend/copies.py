"""Archives for copies of a writer, made by pickling it or by a fork.

``lhotse feat extract -j 2`` pickles its writer for every recording and never closes the copies. So
all copies of one writer in a process share an archive, which is closed when the process ends.
"""

import multiprocessing.util
import os
import secrets
import threading
from collections import OrderedDict

from ..archive.paths import local_path, sibling_path
from ..archive.writing import ArchiveWriter

_MOST_OPEN = 8


class _ProcessArchives:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: Random, because process ids repeat across the hosts of a cluster.
        self._label = secrets.token_hex(6)
        self._open: OrderedDict[str, ArchiveWriter] = OrderedDict()
        self._closes_at_exit = False
        #: Hold it from ``open`` until the write is done, or another thread could close the archive.
        self.lock = threading.RLock()

    def path_for(self, original: str) -> str:
        return sibling_path(original, self._label)

    def open(self, original: str) -> ArchiveWriter:
        if not self._closes_at_exit:
            # Unlike atexit, this also runs in forked multiprocessing workers.
            multiprocessing.util.Finalize(None, self._close_all, exitpriority=0)
            self._closes_at_exit = True
        if original in self._open and not os.path.exists(local_path(self.path_for(original))):
            self._open.pop(original).close(sync=False)  # a long-lived worker, and an earlier job's folder is gone
        if original not in self._open:
            if len(self._open) >= _MOST_OPEN:
                self.close(next(iter(self._open)))
            self._open[original] = ArchiveWriter(self.path_for(original))
        self._open.move_to_end(original)
        self._open[original].begin(keep=True)
        return self._open[original]

    def close(self, original: str) -> None:
        with self.lock:
            if original in self._open:
                self._open.pop(original).close()

    def _close_all(self) -> None:
        for original in list(self._open):
            self.close(original)


PROCESS_ARCHIVES = _ProcessArchives()
os.register_at_fork(after_in_child=PROCESS_ARCHIVES.reset)
