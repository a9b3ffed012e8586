"""Runs one task, on whichever worker it lands.

Each thread of each process appends to archives that no other ever opens. So a task that runs twice,
even at the same moment, can waste space but cannot damage anything.
"""

import itertools
import os
import secrets
import threading

from ..archive.format import SUFFIX
from ..archive.writing import ArchiveWriter
from ..errors import ArchiveIOError, ChunkStoreError, UpgradeNeededError
from ..storage.patience import Patience
from .copier import Copier, Unreadable, holds
from .sources import Sources
from .tasks import Outcome, Settings, Task, Wanted

#: An archive takes no further task once it has this size.
ARCHIVE_SIZE = 4 << 30

ARCHIVE_PREFIX = "migrated-"

_threads = threading.local()


def run_prefix(run: str) -> str:
    return f"{ARCHIVE_PREFIX}{run}-"


def run_task(task: Task) -> Outcome:
    """Everything in the outcome has been synced."""
    outcome = Outcome()
    try:
        needed = []
        for wanted in task.arrays:
            if wanted.unchanged and holds(task.settings.folder, *wanted.earlier[0]):
                outcome.confirmed.append(wanted.id)
            else:
                needed.append(wanted)
        if needed:
            _copy(task, needed, outcome)
    except ChunkStoreError as error:
        return Outcome(failure=outcome.failure or str(error))
    return outcome


def _copy(task: Task, arrays: list[Wanted], outcome: Outcome) -> None:
    with ArchiveWriter(_own_archive(task.settings)) as writer, Sources(task.readers) as sources, Patience().shared():
        writer.begin(keep=True)
        copier = Copier(task, sources, writer)
        for wanted in arrays:
            try:
                outcome.copied.append(copier.copy(wanted))
                writer.write_back()
            except Unreadable as problem:
                outcome.unreadable.append((wanted.id, str(problem)))
            except (ArchiveIOError, UpgradeNeededError) as error:
                outcome.failure = str(error)
                break


def _own_archive(settings: Settings) -> str:
    if getattr(_threads, "pid", None) != os.getpid():
        _threads.pid, _threads.label = os.getpid(), secrets.token_hex(4)
    stem = os.path.join(settings.folder, run_prefix(settings.run) + _threads.label)
    paths = (f"{stem}-{number}{SUFFIX}" for number in itertools.count())
    return next(path for path in paths if not os.path.exists(path) or os.path.getsize(path) < ARCHIVE_SIZE)
