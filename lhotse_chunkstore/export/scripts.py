"""The ``.scp`` file of an export for Kaldi, which gives each cut's frames under its id."""

import os
import sqlite3
from collections.abc import Iterator

from ..errors import ManifestError
from ..jobs.scratch import as_blob
from ..manifests.formats import without_ending
from ..manifests.reading import Entry, Item
from ..manifests.references import Reference
from ..manifests.timing import windows_in


def script_path(output: str, folder: str) -> str:
    """It repeats the way to the output manifest, since ``train/cuts`` and ``dev/cuts`` can share a folder."""
    manifest = os.path.abspath(output)
    top = os.path.commonpath([os.path.dirname(manifest), os.path.abspath(folder)])
    return os.path.join(folder, f"{without_ending(os.path.relpath(manifest, top))}.scp")


def check_scripts(outputs: list[str], folder: str) -> None:
    """Raises if two outputs would have one script."""
    owners: dict[str, str] = {}
    for output in outputs:
        script = script_path(output, folder)
        if owners.setdefault(script, output) != output:
            raise ManifestError(f"{script}: both {owners[script]} and {output} would write it. Rename one's input.")


def is_kaldi_key(text: str) -> bool:
    return text.split() == [text] and text.isprintable()


def _rows_used(item: Item, features: Reference, rows: int) -> range:
    """None, for a cut that Lhotse could not load either."""
    if features.fields is item:  # of a feature set
        return range(rows)
    window = windows_in(item).get(id(features.fields))
    return range(rows)[window.loaded_rows().start : window.loaded_rows().stop] if window else range(0)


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
        if found and is_kaldi_key(key):
            reference, rows = found
            reference.fields["storage_key"] = key
            used = _rows_used(item, reference, rows)
            location = reference.address.path + (f"[{used[0]}:{used[-1]}]" if 0 < len(used) < rows else "")
            row = as_blob(key), os.fsencode(location)
            if used and self._db.execute("INSERT OR IGNORE INTO lines VALUES (?, ?)", row).rowcount:
                return
        self.left_out += "features" in item or "tracks" in item or found is not None

    def take(self, even_if_none: bool) -> Iterator[bytes] | None:
        """Returns the lines of the manifest that was written last, and forgets them once they have been read."""
        if not (even_if_none or self._db.execute("SELECT 1 FROM lines LIMIT 1").fetchone()):
            return None
        self.written += 1
        return self._drain()

    def _drain(self) -> Iterator[bytes]:
        for key, location in self._db.execute("SELECT * FROM lines ORDER BY key"):
            yield b"%s %s\n" % (key, location)
        self._db.execute("DELETE FROM lines")
