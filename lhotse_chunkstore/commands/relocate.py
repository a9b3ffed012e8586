"""Rewrites the paths in manifests after the arrays or the audio have moved.

Looks for arrays and audio at their new paths, without reading them.
"""

import functools
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from ..backends.file_state import file_on_disk, look_at
from ..backends.table import Finder
from ..errors import ManifestError
from ..failures import Failure, Problem
from ..jobs.executors import open_workers
from ..manifests.corpus import Corpus, ManifestPair
from ..manifests.items import Entry, Item, name_line
from ..manifests.reader import read_manifest
from ..manifests.references import Address, all_references, audio_sources
from ..manifests.writer import OutputGuard, check_outputs, could_come_from, write_manifest
from ..progress import ProgressBar, progress_bar
from ..storage.locations import locate, with_new_prefix

#: A word of a shell command, which may be in quotes. An option that names a format counts as one, with its value.
_WORD = re.compile(
    r"""(?P<format>-[tf]\s+(?:wav|flac|sph|raw|mp3|ogg|opus)(?!\S))|"[^"]*"|'[^']*'|(?:\\.|[^\s|;&<>()"'])+"""
)
#: What the shell expands, outside single quotes. New quotes would stop that.
_EXPANDED = re.compile(r"""^"[^"]*[$`]|^(?!["']).*(?<!\\)[$`*?\[{]""")
#: What can stand before a path inside a word, as in ``if=``, ``-i``, or a command that is itself in quotes.
_BEFORE_A_PATH = r"""(?:^|(?<=[\s=:,|;&<>()@"'])|(?<=^-\w)|(?<=file://))(?:\./)?"""
_AFTER_A_PATH = r"""\s,|;&<>()"'"""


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
    for each in pairs:
        _guard(each, overwrite).check_before(functools.partial(_has_the_same_ids, each))
    _check_prefixes(corpus, moves)
    with progress_bar("Relocating", " cuts" if len(pairs) == 1 else " manifests", progress) as bar:
        if len(pairs) == 1:
            return _relocate_manifest(moves, check, overwrite, pairs[0], bar)
        totals: Counter[str] = Counter()
        with open_workers(jobs) as workers:
            for counts in workers.map(
                functools.partial(_relocate_manifest, moves, check, overwrite), pairs, ordered=False
            ):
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


def _relocate_manifest(
    moves: Moves, check: bool, overwrite: bool, manifests: ManifestPair, bar: ProgressBar | None = None
) -> Relocated:
    checker, counts = PathChecker(), Relocated(manifests=1)
    with write_manifest(_guard(manifests, overwrite)) as add:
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
    paths: list[str] = []
    return _WORD.sub(lambda word: _moved_word(word, move, paths), text), paths


def _moved_word(word: re.Match[str], move: Move, paths: list[str]) -> str:
    """Returns a word of a command with its paths moved, and adds those to ``paths``. It raises rather than miss one."""
    if word["format"]:
        return word[0]
    bare = word[0][1:-1] if word[0][0] in "\"'" else re.sub(r"\\(.)", r"\1", word[0])
    old = os.path.normpath(move.old) if "://" not in move.old else move.old.rstrip("/")
    whole = with_new_prefix(bare, *move)
    is_program = not word.string[: word.start()].rstrip().rpartition("|")[2].strip()
    if old == ".":  # which matches any word, so only the new folder can tell what is a path
        if whole and (_is_plainly_a_path(bare) or (os.path.isfile(whole) and not is_program)):
            return _whole_word(word, whole, move, paths)
        if any(
            os.path.isfile(os.path.join(move.new, part)) for part in re.split(r"[\s=:,]", bare)[1:] if part[:1] != "/"
        ):
            raise _cannot_move(word, move)
        return word[0]
    inside = re.compile(rf"{_BEFORE_A_PATH}{re.escape(old)}(?=[/{_AFTER_A_PATH}]|$)([^{_AFTER_A_PATH}]*)")
    mentions = [each for each in inside.finditer(bare) if each.start()]
    if whole and not mentions and ("/" in bare or not is_program):
        return _whole_word(word, whole, move, paths)
    if not mentions:
        return word[0]
    new = move.new.rstrip("/")
    needs_quotes = shlex.quote(new) != new or bare not in word[0]
    may_be_no_path = any("/" not in each[0] for each in mentions)
    if needs_quotes or may_be_no_path or (f"file://{old}" in bare and not os.path.isabs(new)):
        raise _cannot_move(word, move)
    paths += [new + each[1] for each in inside.finditer(bare)]
    return word[0].replace(bare, inside.sub(lambda each: new + each[1], bare), 1)


def _whole_word(word: re.Match[str], path: str, move: Move, paths: list[str]) -> str:
    if _EXPANDED.search(word[0]):
        raise _cannot_move(word, move)
    paths.append(path)
    return shlex.quote(path)


def _is_plainly_a_path(word: str) -> bool:
    return "/" in word and not re.search(r"[\s=:,]", word)


def _cannot_move(word: re.Match[str], move: Move) -> ManifestError:
    return ManifestError(
        f"The command {word.string!r} has a path inside {word[0]!r}, which cannot be moved from {move.old!r} to "
        f"{move.new!r} safely. Give the folders' plain names, or edit the command yourself."
    )


def _guard(manifests: ManifestPair, overwrite: bool) -> OutputGuard:
    return OutputGuard(manifests.output, ["relocate", os.path.realpath(manifests.input)], overwrite)


def _has_the_same_ids(manifests: ManifestPair) -> bool:
    return could_come_from(manifests.output, read_manifest(manifests.input), False, lambda old, new: True)


class PathChecker:
    """Finds an array by its key in our archives, and by its file in other backends."""

    def __init__(self) -> None:
        self._look_at = functools.lru_cache(256)(look_at)
        self._finder = Finder()

    def problem(self, address: Address) -> Problem | None:
        return self._finder.look_for(address)

    def audio_problem(self, path: str) -> Problem | None:
        """A URL is taken on trust."""
        if locate(path).mounted_path is None or not self._look_at(file_on_disk(path)).problem:
            return None
        return Problem(Failure.MISSING, f"{path}: nothing is there")
