"""Lists and sums up arrays, from their headers alone."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..archive.listing import LaterRecord, Record, record_at, records_and_gaps
from ..archive.scanning import Gap
from ..errors import ChunkStoreError
from ..manifests.problems import CutOff
from ..manifests.reading import Entry, read_manifest
from ..manifests.references import in_other_backend, references, unusable
from ..storage.handles import PathSource
from ..storage.patience import Patience
from .checking import Finding, Verdict, dead_link, finding_for
from .inputs import Inputs
from .ledger import Ledger

#: So many cuts share one wait for an object store that is down.
_CUTS_A_GROUP = 1000


class Referred(NamedTuple):
    """A record, with the first cut of a manifest that refers to it."""

    record: Record
    cut: str


@dataclass
class Summary:
    archives: int = 0
    arrays: int = 0
    frames: int = 0
    values: int = 0
    bytes: int = 0
    damaged_bytes: int = 0
    unfinished_bytes: int = 0
    #: Bytes of records that only a later release can describe.
    too_new_bytes: int = 0
    cuts: int = 0
    #: References of manifests to arrays in other backends.
    other_arrays: int = 0
    #: Arrays by codec, tick_power and dtype.
    codecs: Counter[tuple[str, int | None, str]] = field(default_factory=Counter)

    @property
    def bits_per_value(self) -> float | None:
        return self.bytes * 8 / self.values if self.values else None

    def add(self, item: Record | Gap | LaterRecord) -> None:
        if isinstance(item, Record):
            self.arrays += 1
            self.frames += item.shape[0] if item.shape else 0
            self.values += math.prod(item.shape)
            self.codecs[item.codec, item.tick_power, item.dtype.name] += 1
        elif isinstance(item, LaterRecord):
            self.too_new_bytes += item.size
        elif item.unfinished:
            self.unfinished_bytes += item.size
        else:
            self.damaged_bytes += item.size


def survey(inputs: Inputs, ledger: Ledger, summary: Summary) -> Iterator[Record | Referred | Finding]:
    """Fills in ``summary``, with each array once. A manifest brings only the arrays that it refers to."""
    yield from map(dead_link, inputs.dead_links)
    for path, _ in inputs.archives:
        summary.archives += ledger.first_sight(archive := ledger.archive_id(path))
        summary.bytes += PathSource(path).size()
        for item in records_and_gaps(path):
            summary.add(item)
            if isinstance(item, LaterRecord):
                yield finding_for(item.error, path, item.offset)
            elif isinstance(item, Record):
                if inputs.manifests:
                    ledger.add_verdict(archive, item.key, Verdict(item.shape))
                yield item
    patience = Patience()
    for path, _ in inputs.manifests:
        try:
            for entry in read_manifest(path):
                patience = patience if summary.cuts % _CUTS_A_GROUP else Patience()
                with patience.shared():
                    referred = list(_referred(entry, ledger, summary))
                for found in referred:
                    yield found.in_entry(path, entry) if isinstance(found, Finding) else found
        except CutOff as error:
            yield Finding("manifest", str(error), manifest=path)


def _referred(entry: Entry, ledger: Ledger, summary: Summary) -> Iterator[Referred | Finding]:
    summary.cuts += not entry.problem
    if entry.problem:
        yield Finding("manifest", f"{entry.problem}.")
    for reference in references(entry.item):
        if in_other_backend(reference):
            summary.other_arrays += 1
            continue
        if problem := unusable(reference):
            yield Finding("manifest", f"{problem}.")
            continue
        archive, key = ledger.archive_id(reference["storage_path"]), reference["storage_key"]
        verdict = ledger.verdict(archive, key)
        if verdict is None:
            summary.archives += ledger.first_sight(archive)
            try:
                record = record_at(reference["storage_path"], key)
            except ChunkStoreError as error:
                verdict = Verdict(None, finding_for(error, ledger.path_of(archive), key=key))
            else:
                verdict = Verdict(record.shape)
                summary.add(record)
                summary.bytes += record.size
                yield Referred(record, entry.label)
            ledger.add_verdict(archive, key, verdict)
        if verdict.finding:
            yield verdict.finding
