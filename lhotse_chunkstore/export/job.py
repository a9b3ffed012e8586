"""Export as a job: it needs every array that a cut refers to, and changes only the storage fields."""

import sqlite3
from collections.abc import Iterable

from .. import storage_types
from ..backends import kaldi
from ..backends.files import FileState
from ..jobs.copying import CopyJob
from ..jobs.corpus import Corpus
from ..jobs.job import FileNames, ManifestPair, Need, Order, Pace, Settings, Stored, Wording
from ..jobs.making import TASK_ARRAYS, TASK_VALUES
from ..jobs.run import Options, Totals
from ..manifests.digests import digest
from ..manifests.problems import Problem
from ..manifests.reading import Item
from . import scripts
from .maker import Exporter, Receipt, address_of
from .targets import Target

#: Each task makes a file, and Lhotse keeps every HDF5 file open. So tasks grow to this many times a migration's.
_GROWTH = 32


class Export(CopyJob):
    wording = Wording(
        noun="export",
        participle="exported",
        activity="Exporting",
        busy="another export is writing here. Wait, or use another folder.",
    )
    files = FileNames(journal=".export.sqlite", lock=".export.lock", mark="exported-")
    pace = Pace(None, TASK_VALUES, _GROWTH * TASK_VALUES, _GROWTH * TASK_ARRAYS)

    def __init__(self, corpus: Corpus, folder: str, options: Options, target: Target, tick_power: int | None) -> None:
        super().__init__(corpus, folder, options)
        # The last word keeps the lilcom of 0.2.0, which reads right on one architecture only, from being reused.
        self.settings = Settings("export", f"{target.storage_type} tick {tick_power} portable")
        self._target = target
        self._tick_power = tick_power
        self._script_lines: scripts.ScriptLines | None = None
        #: The most that any value of the outputs has moved by, in this run or an earlier one.
        self.max_error = 0.0
        if target.storage_type == kaldi.STORAGE_TYPE:
            scripts.check_scripts([each.output for each in corpus.pairs], folder)

    def companion(self, manifests: ManifestPair) -> str | None:
        is_kaldi = self._target.storage_type == kaldi.STORAGE_TYPE
        return scripts.script_path(manifests.output, self.folder) if is_kaldi else None

    def begin(self, scratch: sqlite3.Connection) -> None:
        super().begin(scratch)
        self.db.execute("CREATE TABLE stood_in (type TEXT, file TEXT, key TEXT, PRIMARY KEY (file, key)) WITHOUT ROWID")
        if self._target.storage_type == kaldi.STORAGE_TYPE:
            self._script_lines = scripts.ScriptLines(scratch)

    def needs(self, item: Item) -> list[Need | Problem]:
        """A small array counts as an average one, so that the smallest task has as many as a migration's."""
        least = TASK_VALUES // TASK_ARRAYS
        needs = super().needs(item)
        return [each._replace(values=max(each.values, least)) if isinstance(each, Need) else each for each in needs]

    def inspect(self, need: Need) -> FileState:
        assert need.reference
        state = super().inspect(need)
        if need.array.source.storage_type in storage_types.OURS and not state.problem:
            state = state._replace(stamp=need.array.source.key)  # it holds a hash, and outlasts appends to the archive
        if self._script_lines and state.stamp:  # an .ark holds the cut's id too
            state = state._replace(stamp=f"{state.stamp} {digest(self.role_of(need.reference).cut_id)}")
        return state

    def maker(self, orders: list[Order], run_prefix: str) -> Exporter:
        prefix = self.corpus.label(orders[0].manifest) + run_prefix
        return Exporter(self._target, self._tick_power, self.real_folder, prefix, self.sources_of(orders))

    def rewrite(self, item: Item, results: list[tuple[Need, Stored | None]]) -> None:
        in_target = []
        for need, stored in results:
            assert need.reference and stored
            receipt = Receipt.of(stored)
            need.reference.point_at(address_of(stored, self.folder))
            self.max_error = max(self.max_error, receipt.error)
            if stored.storage_type == self._target.storage_type:
                in_target.append((need.reference, receipt.rows))
            else:
                self.db.execute("INSERT OR IGNORE INTO stood_in VALUES (?, ?, ?)", stored[:3])
        if self._script_lines:
            self._script_lines.add(item, in_target)

    def companion_lines(self, is_there: bool) -> Iterable[bytes] | None:
        return self._script_lines.take(even_if_none=is_there) if self._script_lines else None

    def finish(self, totals: Totals) -> None:
        if not self.options.dry_run:
            self._conclude()
        super().finish(totals)

    def _conclude(self) -> None:
        if self.max_error:
            self.notes.append(f"Encoding again added an error of at most {self.max_error:.6g} to each value.")
        else:
            self.notes.append("No error was added: every value is as it was.")
        for stand_in, count in self.db.execute("SELECT type, count(*) FROM stood_in GROUP BY type"):
            self.notes.append(
                f"{count:,} arrays that {self._target.storage_type} cannot hold exactly went to {stand_in}."
            )
        lines = self._script_lines
        if lines and lines.written:
            one = scripts.script_path(self.corpus.output, self.folder)
            where = f"the .scp files in {self.folder}" if self.corpus.is_tree else one
            self.notes.append(f"Kaldi finds each cut's frames under its id, in {where}.")
        if lines and lines.left_out:
            self.notes.append(
                f"{lines.left_out:,} cuts have no line in a .scp file: a mix has no matrix of its own, Kaldi takes "
                "only float32 matrices, and its ids can neither repeat nor hold spaces."
            )
