"""The ``.scp`` file of an export for Kaldi, which gives each cut's frames under its id."""

import os
import sqlite3

from ..errors import ManifestError
from ..jobs.corpus import label_for
from ..jobs.scratch import as_blob
from ..manifests.reading import Entry, Item
from ..manifests.references import Reference
from ..manifests.timing import windows_in
from ..manifests.writing import replacing

#: More than a line of an id and a path.
_LONGEST_LINE = 1 << 14


def script_path(output: str, folder: str) -> str:
    """Named after the way to the output manifest, since ``train/cuts`` and ``dev/cuts`` can share a folder."""
    manifest = os.path.abspath(output)
    top = os.path.commonpath([os.path.dirname(manifest), os.path.abspath(folder)])
    return os.path.join(folder, f"{label_for(manifest, top)}.scp")


def check_replaceable(script: str, mark: str) -> None:
    """The names of exported files contain ``mark``."""
    if os.path.isfile(script):
        with open(script, "rb") as file:
            line = file.readline(_LONGEST_LINE)
        if line and mark.encode() not in line:
            raise ManifestError(
                f"{script}: it exists, and no export wrote it. Name the output otherwise, or give --overwrite."
            )


class ScriptLines:
    """Holds one manifest's lines, since Kaldi wants them sorted."""

    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._db = scratch
        self._db.execute("CREATE TABLE lines (key BLOB PRIMARY KEY, location BLOB) WITHOUT ROWID")
        self.written = self.left_out = 0

    def add(self, item: Item, matrices: list[tuple[Reference, int]]) -> None:
        """Takes the item's references to Kaldi matrices, each with its number of rows."""
        features, key = item.get("features", item), Entry(0, item).label
        found = next((each for each in matrices if each[0].fields is features), None)
        if found and key.split() == [key] and key.isprintable():
            reference, rows = found
            reference.fields["storage_key"] = key
            window = windows_in(item).get(id(features))
            used = range(rows)[window.loaded_rows().start : window.loaded_rows().stop] if window else range(rows)
            location = reference.address.path + (f"[{used[0]}:{used[-1]}]" if 0 < len(used) < rows else "")
            row = as_blob(key), os.fsencode(location)
            if used and self._db.execute("INSERT OR IGNORE INTO lines VALUES (?, ?)", row).rowcount:
                return
        self.left_out += "features" in item or "tracks" in item or found is not None

    def write(self, script: str) -> None:
        if self._db.execute("SELECT 1 FROM lines LIMIT 1").fetchone() or os.path.exists(script):
            with replacing(script) as write:
                for key, location in self._db.execute("SELECT * FROM lines ORDER BY key"):
                    write(b"%s %s\n" % (key, location))
            self.written += 1
        self._db.execute("DELETE FROM lines")
