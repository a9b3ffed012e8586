"""What a run does about other runs in its folder: those that are alive, and those that were killed.

1. It takes the folder's lock, which keeps a second run of the job out.
2. It notes in the journal the whole records that no run reported, the *strays*, so that they can be reused.
3. It drops the unfinished records and files of runs that have certainly ended. It never removes a whole record.
"""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator

from ..archive.contents import Record, records_and_gaps
from ..archive.format import FILE_HEADER_SIZE, SUFFIX
from ..archive.reader import checked_key, is_present
from ..archive.scan import Gap
from ..errors import ArchiveIOError, ArchiveLockedError, UnsupportedFormatError
from ..storage.local import LocalWritableFile
from ..storage.locations import FileByPath
from .job import JobError
from .journal import Journal, RunOwner
from .run import Run

#: The end of the name of a file or folder that takes another when it is complete, so that no manifest refers to it.
PARTIAL = ".partial"
#: The time that a run which has just been overtaken gets to finish its commit to the journal.
_HANDOVER_SECONDS = 0.5
#: The strays that go into one commit. It bounds the memory for an archive that the journal knows nothing of.
_RECORDS_PER_COMMIT = 4096
#: The time after which a run on another host is taken for dead, if its unfinished record has not grown.
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def take_lock(path: str, refusal: str) -> Iterator[Callable[[], bool]]:
    """Takes the lock, and gives a function that says whether this run is still the latest to have come.

    It stops being so only where locks are absent, or local to a host.
    """
    token = secrets.token_hex(8).encode()
    try:
        lock = LocalWritableFile(path)
    except ArchiveLockedError:
        raise JobError(f"{os.path.dirname(path)}: {refusal}") from None

    def is_latest() -> bool:
        try:
            with open(path, "rb") as file:  # opened anew, so that NFS asks the server
                return file.read(len(token)) == token
        except FileNotFoundError:
            return False

    try:
        os.pwrite(lock.descriptor, token, 0)
        os.fsync(lock.descriptor)
        if lock.end or not lock.locked:  # a run that ends takes its token away
            time.sleep(_HANDOVER_SECONDS)
        yield is_latest
    finally:
        with contextlib.suppress(OSError):
            if is_latest():
                lock.truncate(0)
        lock.discard()


def run_prefix(run: Run, owner: RunOwner) -> str:
    """Returns what the names of the files that ``owner`` wrote contain."""
    return f"{run.job.files.mark}{owner.run}-"


def recover(run: Run, only: RunOwner | None = None) -> None:
    """Notes the records that no run reported, and drops the unfinished ones that killed workers left."""
    owners = [only] if only else run.journal.unfinished_runs()
    mark = run_prefix(run, only) if only else run.job.files.mark
    still_open: set[RunOwner | None] = set()
    with os.scandir(run.folder) as files:
        for file in files:
            if not file.name.endswith((SUFFIX, PARTIAL)):
                continue
            # An unfinished run may have had other settings, and so another mark.
            owner = next((each for each in owners if f"-{each.run}-" in file.name), None)
            # An archive is empty if its tasks found all their arrays in the folder.
            if file.name.endswith(PARTIAL) or (owner and file.stat().st_size == FILE_HEADER_SIZE):
                if owner and not _drop_leftover(file, owner):
                    still_open.add(owner)
                continue
            if not owner and mark not in file.name:
                continue
            try:
                ending = _catch_up(run.journal, file.path, file.name)
                if owner and ending and not _drop_unfinished(file.path, ending, owner):
                    still_open.add(owner)
            except (ArchiveIOError, UnsupportedFormatError):  # locked, another user's, or not this release's
                still_open.add(owner)
    for owner in owners:
        if owner not in still_open:
            run.journal.end_run(owner.run)


def _drop_leftover(file: os.DirEntry[str], owner: RunOwner) -> bool:
    """Removes a file that holds no finished array, if its run has ended. Returns whether it is gone."""
    if owner.has_ended():
        with contextlib.suppress(OSError):  # another user's
            (shutil.rmtree if file.is_dir(follow_symlinks=False) else os.remove)(file.path)
    return not os.path.lexists(file.path)


def _catch_up(journal: Journal, path: str, name: str) -> Gap | None:
    """Notes an archive's strays. Returns the unfinished record that it ends in, if that could be dropped."""
    archive = FileByPath(path)
    start, last_key = journal.known_end(name)
    if archive.size() == start > 0:
        return None
    has_changed = start > 0 and not is_present(archive, checked_key(path, last_key))
    if has_changed:
        journal.forget_archive(name)
        start = 0
    ending = None
    strays: list[tuple[str, str]] = []
    for stretch in records_and_gaps(path, start):
        if isinstance(stretch, Record):
            strays.append((stretch.name, stretch.key))
        elif isinstance(stretch, Gap) and stretch.unfinished:
            ending = stretch
        if len(strays) == _RECORDS_PER_COMMIT:
            _add_strays(journal, path, strays)
            strays = []
    if strays:
        _add_strays(journal, path, strays)
    # An archive that was cut short ends in a part of a reported record, whose windows can still be read.
    return None if has_changed else ending


def _add_strays(journal: Journal, path: str, strays: list[tuple[str, str]]) -> None:
    """Syncs the archive, which a killed worker did not, and then notes the strays, which a manifest may soon use."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
    journal.add_strays(os.path.basename(path), strays)


def _drop_unfinished(path: str, ending: Gap, owner: RunOwner) -> bool:
    """Cuts an unfinished record off, unless its run may be alive, and returns whether it has.

    A record that is being written now looks the same. The lock alone does not tell, since it may be local to a host.
    """
    archive = LocalWritableFile(path)
    try:
        status = os.fstat(archive.descriptor)
        abandoned = archive.locked and time.time() - status.st_mtime > _ABANDONED_SECONDS
        if not (owner.has_ended() or abandoned) or status.st_size != ending.offset + ending.size:
            return False
        if ending.offset:
            archive.truncate(ending.offset)
        else:  # not even the file's header is whole
            os.remove(path)
        return True
    finally:
        archive.discard()
