"""Pages of a manifest, and what a worker does with one: list its needs in the first pass, and rewrite it in the last.

Parsing a cut, and writing it again, take most of the time of those passes. So the coordinator only deals lines out, and
takes back rows for its work list or text for its output.
"""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

from ..failures import Problem
from ..manifests.formats import checked_format
from ..manifests.items import Entry, digest
from ..manifests.reader import Packed
from ..manifests.references import STORAGE_FIELDS
from ..manifests.writer import item_text
from .arrays import MadeArray, ManifestLine, Need, unpack_outcome
from .job import Editor

#: The most cuts of a page, and the characters at which long cuts end it sooner.
_PAGE_CUTS = 512
_PAGE_SIZE = 1 << 19


class Page(NamedTuple):
    """Neighbouring cuts of one manifest, with the editor for them."""

    editor: Editor
    #: The manifest's position among the job's, and the number of its cuts that come before these.
    manifest: int
    first_position: int
    cuts: list[Packed]

    def entries(self) -> Iterator[Entry]:
        return (self.editor.entry(packed, position) for position, packed in enumerate(self.cuts, self.first_position))

    def digest(self) -> str:
        """Returns a hash of its cuts, by which the last pass knows that they are those of the first."""
        contents = (content.encode() if isinstance(content, str) else content for _, content in self.cuts)
        return xxhash.xxh3_64_hexdigest(b"\n".join(contents))


def pages_of(editor: Editor, manifest: int, cuts: Iterable[Packed]) -> Iterator[Page]:
    """Yields a manifest's pages. One with no cuts has an empty page."""
    page, size = Page(editor, manifest, 0, []), 0
    for packed in cuts:
        if len(page.cuts) >= _PAGE_CUTS or size >= _PAGE_SIZE:
            yield page
            page, size = Page(editor, manifest, page.first_position + len(page.cuts), []), 0
        page.cuts.append(packed)
        size += len(packed[1])
    yield page


# The first pass


class ListedNeed(NamedTuple):
    """A need as the coordinator takes it. It travels as plain tuples, which are several times as quick to pickle."""

    source: tuple[str, str, str]
    span: tuple[int, int | None]
    values: int
    stream: str
    place: int
    #: The digest of its description.
    description: str
    #: The values of its whole source, and the shape that the cut declares for that, if it is a stored array.
    source_values: int
    source_shape: tuple[int, ...] | None
    #: The fields of its source's ``FileState``.
    state: tuple[Any, ...]
    pickled_payload: bytes


class ListedPage(NamedTuple):
    """The needs of a page's cuts."""

    manifest: int
    digest: str
    #: For each cut, its line, its label, and its needs and problems. A need is the fields of a ``ListedNeed``.
    cuts: list[tuple[int, str, list[tuple[Any, ...] | Problem]]]


def list_page(page: Page) -> ListedPage:
    """Finds the needs of a page's cuts, and inspects their sources."""
    listed = ListedPage(page.manifest, page.digest(), [])
    for entry in page.entries():
        found: list[tuple[Any, ...] | Problem] = [entry.problem] if entry.problem else []
        for need in page.editor.needs(entry.item):
            found.append(need if isinstance(need, Problem) else tuple(_listed(page.editor, need)))
        listed.cuts.append((entry.line, entry.label, found))
    return listed


def _listed(editor: Editor, need: Need) -> ListedNeed:
    state, payload = editor.inspect(need)
    reference = need.reference
    return ListedNeed(
        source=need.source[:],
        span=need.span[:],
        values=need.values,
        stream=need.stream,
        place=need.place,
        description=digest(need.description, STORAGE_FIELDS),
        source_values=reference.declared_values if reference else need.values,
        source_shape=reference.declared_shape if reference else None,
        state=state[:],
        pickled_payload=pickle.dumps(payload),
    )


# The last pass


class PageToRewrite(NamedTuple):
    """A page, with what became of its needs."""

    page: Page
    #: For each cut, the packed outcome of each of its needs, or the problem that the first pass found.
    outcomes: list[list[bytes] | Problem]
    #: The path of the output, whose name says its format.
    output: str


class RewrittenPage(NamedTuple):
    """A page's part of the output."""

    #: The ``item_text`` of each cut that is kept.
    texts: list[bytes]
    remarks: list[object]
    skipped: list[tuple[ManifestLine, Problem]]


def rewrite_page(work: PageToRewrite) -> RewrittenPage:
    """Points a page's cuts at their arrays, and leaves out those that lack one."""
    page, form = work.page, checked_format(work.output)
    rewritten = RewrittenPage([], [], [])
    for entry, packed in zip(page.entries(), work.outcomes, strict=True):
        arrays = packed if isinstance(packed, Problem) else _arrays_in(packed)
        if isinstance(arrays, Problem):
            rewritten.skipped.append((ManifestLine(page.manifest, entry.line, entry.label), arrays))
            continue
        if (remark := page.editor.rewrite(entry.item, arrays)) is not None:
            rewritten.remarks.append(remark)
        rewritten.texts.append(item_text(entry.item, work.output, form))
    return rewritten


def _arrays_in(packed: list[bytes]) -> list[MadeArray | None] | Problem:
    """Returns a cut's arrays, or the problem of the first that has failed."""
    arrays = []
    for outcome in map(unpack_outcome, packed):
        if isinstance(outcome, Problem):
            return outcome
        arrays.append(outcome)
    return arrays
