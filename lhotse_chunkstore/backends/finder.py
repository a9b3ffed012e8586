"""Follows many references to their files, without opening an array, and without asking the same thing twice."""

import functools
import pickle
import sqlite3

from ..failures import Failure, Problem
from ..manifests.references import Address
from . import kaldi
from .files import FileState, look_at
from .formats import format_for
from .sources import Role, SourceArray, SourceGroup


class Finder:
    """Serves one run. The caches hold the last few answers, since a manifest's neighbours share their files."""

    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._db = scratch
        self._db.execute(
            "CREATE TABLE largest (type TEXT, path TEXT, key TEXT, size INTEGER, PRIMARY KEY (type, path)) "
            "WITHOUT ROWID"
        )
        self._db.execute("CREATE TABLE roles (type TEXT, path TEXT, key TEXT, role BLOB, UNIQUE (type, path, key))")
        self._format_for = functools.lru_cache(64)(format_for)
        self._look_at = functools.lru_cache(256)(look_at)
        self._scripts = kaldi.Scripts(self._look_at)
        self._canonical_path = functools.lru_cache(1024)(self._find_canonical_path)

    def canonical(self, address: Address) -> Address:
        """One spelling for each array. The other methods take this."""
        return Address(address.storage_type, self._canonical_path(address.storage_type, address.path), address.key)

    def state(self, address: Address) -> FileState:
        form = self._format_for(address.storage_type)
        form.find_reader()
        state = form.state(address.path, address.key, self._look_at)
        if state.problem or not kaldi.is_script(address):
            return state
        location = self._canonical_location(address)
        if location is None:
            text = f"{address.path}: it has no key {address.key[:80]!r}. Restore it, or extract the cut again"
            return FileState(problem=Problem(Failure.UNREADABLE, text))
        return form.state(location, address.key, self._look_at)

    def source_array(self, address: Address) -> SourceArray:
        form = self._format_for(address.storage_type)
        form.find_reader()
        location = self._canonical_location(address) if kaldi.is_script(address) else None
        return SourceArray(form, location or address.path, address.key)

    def script_location(self, address: Address) -> str | None:
        """Returns what a Kaldi script file says for the key, as it is spelt there."""
        try:
            return self._scripts.location(address.path, address.key)
        except OSError:  # its keys are then reported as absent
            return None

    def note(self, address: Address, role: Role, values: int) -> None:
        """Call it at an array's first mention, so that a group can give its role, and the largest array beside it."""
        self._db.execute("INSERT OR IGNORE INTO roles VALUES (?, ?, ?, ?)", (*address, pickle.dumps(role)))
        self._db.execute(
            "INSERT INTO largest VALUES (?, ?, ?, ?) ON CONFLICT (type, path) DO UPDATE "
            "SET key = excluded.key, size = excluded.size WHERE excluded.size > size",
            (*address, values),
        )

    def group(self, addresses: dict[int, Address]) -> SourceGroup:
        one_per_path = {address.path: address for address in addresses.values()}
        return SourceGroup(
            arrays={number: self.source_array(address) for number, address in addresses.items()},
            largest_keys={path: self._largest_key_beside(address) for path, address in one_per_path.items()},
            roles={number: self._role_of(address) for number, address in addresses.items()},
        )

    def _role_of(self, address: Address) -> Role:
        query = "SELECT role FROM roles WHERE type = ? AND path = ? AND key = ?"
        role: Role = pickle.loads(self._db.execute(query, address).fetchone()[0])
        return role

    def _largest_key_beside(self, address: Address) -> str:
        query = "SELECT key FROM largest WHERE type = ? AND path = ?"
        row = self._db.execute(query, (address.storage_type, address.path)).fetchone()
        return str(row[0]) if row else address.key

    def _find_canonical_path(self, storage_type: str, path: str) -> str:
        return self._format_for(storage_type).canonical_path(path)

    def _canonical_location(self, address: Address) -> str | None:
        location = self.script_location(address)
        return location and self._find_canonical_path(address.storage_type, location)
