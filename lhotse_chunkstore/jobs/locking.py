"""Keeps a second run of a job out of its folder, or where locks cannot do that, tells which runs are alive."""

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..errors import ArchiveLockedError
from ..storage.local_sink import LocalSink
from .job import JobError

#: Long enough for a run that has just been overtaken to finish its commit to the journal.
_HANDOVER_SECONDS = 0.5


@contextlib.contextmanager
def take_lock(path: str, refusal: str) -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether this run is still the latest to have come.

    It stops being so only where locks are absent, or local to a host.
    """
    token = secrets.token_hex(8).encode()
    try:
        lock = LocalSink(path)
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


class RunOwner(NamedTuple):
    """A run and its coordinator, which a journal of version 1 does not name."""

    run: str
    host: str | None
    pid: int | None

    def has_ended(self) -> bool:
        """True only if that is certain. Nothing that its workers write after that can reach a manifest."""
        if self.host != socket.gethostname() or self.pid is None:
            return False
        if self.pid == os.getpid():
            return self.run not in _RUNNING
        try:
            os.kill(self.pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


_RUNNING: set[str] = set()


@contextlib.contextmanager
def new_run() -> Iterator[RunOwner]:
    owner = RunOwner(secrets.token_hex(4), socket.gethostname(), os.getpid())
    _RUNNING.add(owner.run)
    try:
        yield owner
    finally:
        _RUNNING.remove(owner.run)
