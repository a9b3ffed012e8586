"""What ``verify`` does, from its arguments to its conclusions. ``verifier.py`` does the checking."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..errors import ChunkStoreError
from ..jobs.executors import open_workers
from ..jobs.scratch import scratch_database
from ..manifests.overwriting import OutputGuard, could_come_from
from ..manifests.problems import CutOff
from ..manifests.reading import Entry, Item, read_manifest
from ..manifests.writing import check_outputs, write_manifest
from ..progress import progress_bar
from ..storage.locations import PathSource
from .findings import Finding
from .inputs import find_inputs, nothing_in
from .ledger import Ledger
from .other_backends import OtherArrays
from .verifier import OnCut, Verifier, VerifyTotals


class NothingToSplit(Exception):
    """Lists of cuts were asked for, of something other than manifests."""


class VerifyReport(NamedTuple):
    totals: VerifyTotals
    notes: list[str]


class Verification:
    """Making one checks the arguments and reads no array. ``sound`` and ``bad`` are manifests to sort cuts into."""

    def __init__(self, paths: Sequence[str], sound: str | None, bad: str | None, overwrite: bool) -> None:
        self._paths = paths
        self._inputs = find_inputs(paths)
        self._check_outputs([path for path in (sound, bad) if path])
        self._sound = self._guard(sound, "sound", overwrite) if sound else None
        self._bad = self._guard(bad, "bad", overwrite) if bad else None
        self._archive_bytes = sum(PathSource(archive.path).size() for archive in self._inputs.archives)

    def run(self, jobs: int, all_backends: bool, progress: bool, on_finding: Callable[[Finding], None]) -> VerifyReport:
        with (
            self._splitting() as on_cut,
            scratch_database() as database,
            open_workers(jobs) as workers,
            progress_bar(
                "Verifying", "B", progress, total=None if all_backends else self._archive_bytes or None
            ) as bar,
        ):
            verifier = Verifier(workers, Ledger(database), OtherArrays(database), all_backends, bar, on_finding, on_cut)
            verifier.verify(self._inputs)
        totals = verifier.totals
        only_folders_were_named = all(manifest.folder for manifest in self._inputs.manifests)
        if only_folders_were_named and not (totals.archives or totals.cuts or totals.problems):
            raise nothing_in(self._paths[0])
        if totals.unchecked_arrays and not (totals.arrays or totals.problems):
            raise ChunkStoreError(
                f"{self._paths[0]}: nothing was checked, since all its arrays are in other backends. Leave out "
                "--archives-only."
            )
        return VerifyReport(totals, [*verifier.notes(), *self._conclusions(totals)])

    def _check_outputs(self, outputs: list[str]) -> None:
        if outputs and (self._inputs.archives or self._inputs.folders):
            raise NothingToSplit("--sound and --bad split manifests. Name a manifest, not its archives or its folder.")
        manifests = [manifest.path for manifest in self._inputs.manifests]
        check_outputs(outputs, manifests)

    def _guard(self, path: str, which: str, overwrite: bool) -> OutputGuard:
        manifests = [manifest.path for manifest in self._inputs.manifests]

        def entries() -> Iterator[Entry]:
            for manifest in manifests:
                with contextlib.suppress(CutOff):
                    yield from read_manifest(manifest)

        guard = OutputGuard(path, ["verify", which, *map(os.path.realpath, manifests)], overwrite)
        guard.check_before(lambda: could_come_from(path, entries(), True, lambda old, new: old.item == new.item))
        return guard

    @contextlib.contextmanager
    def _splitting(self) -> Iterator[OnCut | None]:
        """An empty list of bad cuts is written, since it is the good news. An empty list of sound ones is not."""
        with contextlib.ExitStack() as stack:
            add_sound = stack.enter_context(write_manifest(self._sound, unless_empty=True)) if self._sound else None
            add_bad = stack.enter_context(write_manifest(self._bad)) if self._bad else None

            def on_cut(item: Item, is_sound: bool) -> None:
                add = add_sound if is_sound else add_bad
                if add:
                    add(item)

            yield on_cut if add_sound or add_bad else None

    def _conclusions(self, totals: VerifyTotals) -> Iterator[str]:
        not_sound = totals.bad_cuts + totals.too_new_cuts + totals.unchecked_cuts
        if self._sound and not_sound == totals.cuts:
            yield f"No cut is sound, so {self._sound.path} was not written. Any earlier one is out of date."
        if totals.bad_cuts > totals.other_architecture_cuts:
            yield (
                "To repair, run the command that made them again. Or, for features of cuts that have audio, run: "
                "lhotse-chunkstore extract --missing-only MANIFEST NEW_MANIFEST STORAGE_DIR"
            )
        if totals.problems and totals.archives and totals.cuts and not not_sound:
            yield "Every cut that was checked is sound. Damaged records that no manifest uses need no repair."
