"""Rewrites the paths in manifests after the arrays or the audio have moved."""

import functools
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from ..errors import ManifestError
from ..jobs.corpus import Corpus
from ..jobs.executors import open_workers
from ..jobs.job import ManifestPair
from ..manifests.overwriting import KEPT_FIELDS, check_replaceable, overlap, same_cuts
from ..manifests.problems import name_line
from ..manifests.reading import Entry, Item, read_manifest
from ..manifests.references import Address, all_references, audio_sources
from ..manifests.writing import check_outputs, write_manifest
from ..progress import ProgressBar, progress_bar
from ..storage.path_map import with_new_prefix
from .finding_moved import PathChecker

#: A word of a shell command, which may be in quotes.
_WORD = re.compile(r""""[^"]*"|'[^']*'|[^\s|;&<>()"']+""")


class Move(NamedTuple):
    """Two prefixes."""

    old: str
    new: str


class Moves(NamedTuple):
    arrays: Move | None
    audio: Move | None


@dataclass
class Relocated:
    """How many paths changed, and how many there are."""

    manifests: int = 0
    moved_arrays: int = 0
    arrays: int = 0
    moved_audio: int = 0
    audio: int = 0


def relocate(corpus: Corpus, moves: Moves, check: bool, overwrite: bool, jobs: int, progress: bool) -> Relocated:
    """A manifest with any error has no output."""
    pairs = corpus.pairs
    check_outputs((each.output for each in pairs), (each.input for each in pairs))
    for each in [] if overwrite else pairs:
        check_replaceable(each.output, functools.partial(_is_earlier_output, each, moves))
    _check_prefixes(corpus, moves)
    with progress_bar("Relocating", " cuts" if len(pairs) == 1 else " manifests", progress) as bar:
        if len(pairs) == 1:
            return _relocate_manifest(moves, check, pairs[0], bar)
        totals: Counter[str] = Counter()
        with open_workers(jobs) as workers:
            for counts in workers.map(functools.partial(_relocate_manifest, moves, check), pairs, ordered=False):
                totals.update(vars(counts))
                bar.update()
    return Relocated(**totals)


def _check_prefixes(corpus: Corpus, moves: Moves) -> None:
    """A prefix that matches nothing is a slip. This stops at the first match."""

    def items() -> Iterator[Item]:
        return (_checked(each.input, entry) for each in corpus.pairs for entry in read_manifest(each.input))

    paths = (reference.address.path for item in items() for reference in all_references(item))
    audio = (source for item in items() for source in _audio_in(item))
    if moves.arrays and not any(with_new_prefix(path, *moves.arrays) for path in paths):
        first = next((reference.address.path for item in items() for reference in all_references(item)), None)
        raise _no_match(corpus.source, "storage", moves.arrays, first)
    if moves.audio and not any(_moved_audio(source, moves.audio)[1] for source in audio):
        first = next((source["source"] for item in items() for source in _audio_in(item)), None)
        raise _no_match(corpus.source, "audio", moves.audio, first)


def _no_match(source: str, kind: str, move: Move, first: str | None) -> ManifestError:
    hint = f"Its first is {first!r}." if first else "It has none."
    return ManifestError(f"{source}: no {kind} path starts with {move.old!r}. {hint} Nothing was written.")


def _checked(manifest: str, entry: Entry) -> Item:
    if problem := entry.problem or next(filter(None, (each.problem for each in all_references(entry.item))), None):
        raise ManifestError(f"{name_line(manifest, entry.line, entry.label)}: {problem}.")
    return entry.item


def _relocate_manifest(moves: Moves, check: bool, manifests: ManifestPair, bar: ProgressBar | None = None) -> Relocated:
    checker, counts = PathChecker(), Relocated(manifests=1)
    with write_manifest(manifests.output) as add:
        for entry in read_manifest(manifests.input):
            item = _checked(manifests.input, entry)
            addresses, files = _move_arrays(item, moves.arrays, counts), _move_audio(item, moves.audio, counts)
            problems = chain(map(checker.problem, addresses), map(checker.audio_problem, files))
            if check and (problem := next(filter(None, problems), None)):
                raise ManifestError(
                    f"{name_line(manifests.input, entry.line, entry.label)}: the new path does not resolve. "
                    f"{problem}. {manifests.output} was not written; --no-check writes it regardless."
                )
            add(item)
            if bar is not None:
                bar.update()
    return counts


def _move_arrays(item: Item, move: Move | None, counts: Relocated) -> list[Address]:
    """Returns the new addresses."""
    moved = []
    for reference in all_references(item):
        counts.arrays += 1
        if move and (path := with_new_prefix(reference.address.path, *move)):
            reference.point_at(reference.address._replace(path=path))
            moved.append(reference.address)
    counts.moved_arrays += len(moved)
    return moved


def _move_audio(item: Item, move: Move | None, counts: Relocated) -> list[str]:
    """Returns the new paths."""
    moved = []
    for source in _audio_in(item) if move else ():
        assert move
        source["source"], paths = _moved_audio(source, move)
        counts.audio += 1
        counts.moved_audio += bool(paths)
        moved += paths
    return moved


def _audio_in(item: Item) -> list[Item]:
    """Each once, though YAML can share a node."""
    sources = {id(each): each for each in audio_sources(item, ("file", "url", "command"))}
    return [each for each in sources.values() if isinstance(each["source"], str)]


def _moved_audio(source: Item, move: Move) -> tuple[str, list[str]]:
    """Its new text, and the paths in that which changed."""
    text: str = source["source"]
    if source["type"] != "command":
        path = with_new_prefix(text, *move)
        return (path, [path]) if path else (text, [])
    paths = []

    def moved(word: re.Match[str]) -> str:
        """Without a slash it may be a program or an option, which the prefix "." would match."""
        path = with_new_prefix(word[0].strip("\"'"), *move) if "/" in word[0] else None
        if path:
            paths.append(path)
        return shlex.quote(path) if path else word[0]

    return _WORD.sub(moved, text), paths


def _is_earlier_output(manifests: ManifestPair, moves: Moves) -> bool:
    """It is the input with other paths, or has many of the same cuts and paths under a new prefix."""
    source, output = manifests
    if same_cuts(output, source, ("storage_path", "source") if moves.audio else ("storage_path",)):
        return True
    if moves.arrays is None:
        return False
    new = moves.arrays.new
    paths = (reference.path_text for entry in read_manifest(output) for reference in all_references(entry.item))
    return any(with_new_prefix(path, new, new) for path in paths) and overlap(output, source, KEPT_FIELDS)
