"""``relocate``: rewrites the paths in manifests after the arrays or the audio have moved.

1. Check that each output may be written, and that each old prefix matches some path.
2. Give each path its new prefix, also inside the shell commands that give audio.
3. Look for each moved array and audio file at its new path, without reading it.

A manifest with any error has no output. In place, each is replaced whole or not at all, as ``in_place.py`` describes.
"""

import contextlib
import functools
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from ..backends.file_state import LookAt, file_on_disk, look_at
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
from .in_place import InPlaceGuard, Manifest, distinct_manifests

#: A word of a shell command, which may be in quotes. An option that names a format counts as one, with its value.
_WORD = re.compile(
    r"""(?P<format>-[tf]\s+(?:wav|flac|sph|raw|mp3|ogg|opus)(?!\S))|"[^"]*"|'[^']*'|(?:\\.|[^\s|;&<>()"'])+"""
)
#: A word with something that the shell expands, outside single quotes. New quotes would stop that.
_EXPANDED = re.compile(r"""^"[^"]*[$`]|^(?!["']).*(?<!\\)[$`*?\[{]""")
#: The text that can stand before a path inside a word, as in ``if=``, ``-i``, or a command that is in quotes.
_BEFORE_A_PATH = r"""(?:^|(?<=[\s=:,|;&<>()@"'])|(?<=^-\w)|(?<=file://))(?:\./)?"""
#: The characters that end a path inside a word.
_AFTER_A_PATH = r"""\s,|;&<>()"'"""


class Move(NamedTuple):
    """The prefix that some paths have, and the one that they are to get."""

    old: str
    new: str


class Moves(NamedTuple):
    """The move of the arrays and that of the audio. None leaves those paths as they are."""

    arrays: Move | None
    audio: Move | None


@dataclass
class Relocated:
    """The numbers of manifests and of paths, and of the paths that changed."""

    manifests: int = 0
    #: Those of the manifests that were changed in place.
    rewritten: int = 0
    moved_arrays: int = 0
    arrays: int = 0
    moved_audio: int = 0
    audio: int = 0


class RelocateReport(NamedTuple):
    """The result of ``relocate``."""

    counts: Relocated
    #: The number of other files, which stay in the input folder. None if the output is one manifest, or is the input.
    other_files: int | None
    in_place: bool


def relocate(
    input_path: str, output_path: str, moves: Moves, check: bool, overwrite: bool, jobs: int, progress: bool
) -> RelocateReport:
    """Writes a manifest, or a folder of them, with the paths moved. With ``check``, the files must be there.

    With ``overwrite`` the output can be the input. The same call then finishes one that was interrupted.
    """
    in_place = os.path.exists(input_path) and os.path.realpath(input_path) == os.path.realpath(output_path)
    if in_place and not overwrite:
        raise ManifestError(
            f"{output_path}: it is the input too. Give --overwrite to rewrite it in place, or name another output."
        )
    corpus = Corpus(input_path, input_path if in_place else output_path, in_place=in_place)
    pairs = corpus.pairs
    if not in_place:
        check_outputs((pair.output for pair in pairs), (pair.input for pair in pairs))
        for pair in pairs:
            _guard(pair, overwrite).check_before(functools.partial(_has_the_same_ids, pair))
    _check_prefixes(corpus, moves, in_place, check)

    if in_place:
        manifests = distinct_manifests(pair.input for pair in pairs)
        _check_none_is_borrowed(corpus, manifests, moves)
        counts = _for_each(functools.partial(_relocate_in_place, moves, check), manifests, jobs, progress)
    else:
        counts = _for_each(functools.partial(_relocate_manifest, moves, check, overwrite), pairs, jobs, progress)
    other_files = sum(1 for _ in corpus.other_files()) if corpus.is_tree and not in_place else None
    return RelocateReport(counts, other_files, in_place)


def _for_each(
    relocate_one: Callable[..., Relocated], manifests: Sequence[object], jobs: int, progress: bool
) -> Relocated:
    """Returns the sum of the counts of all the manifests."""
    if len(manifests) == 1:
        with progress_bar("Relocating", " cuts", progress) as bar:
            return relocate_one(manifests[0], bar)
    totals: Counter[str] = Counter()
    with progress_bar("Relocating", " manifests", progress) as bar, open_workers(jobs) as workers:
        for of_one in workers.map(relocate_one, manifests, ordered=False):
            totals.update(vars(of_one))
            bar.update()
    return Relocated(**totals)


# 1. Before the work


def _guard(manifests: ManifestPair, overwrite: bool) -> OutputGuard:
    return OutputGuard(manifests.output, ["relocate", os.path.realpath(manifests.input)], overwrite)


def _has_the_same_ids(manifests: ManifestPair) -> bool:
    return could_come_from(manifests.output, read_manifest(manifests.input), False, lambda old, new: True)


def _check_prefixes(corpus: Corpus, moves: Moves, in_place: bool, check: bool) -> None:
    """Raises ManifestError for a prefix that matches no path, which is a slip, unless an earlier run has moved them."""
    manifests = [pair.input for pair in corpus.pairs]
    for kind, move, alone in [
        ("storage", moves.arrays, Moves(moves.arrays, None)),
        ("audio", moves.audio, Moves(None, moves.audio)),
    ]:
        if move and not any(_new_paths(manifests, alone)) and not (in_place and _are_moved(manifests, alone, check)):
            first = next(_paths_of_kind(manifests, kind), None)
            hint = f"Its first is {first!r}." if first else "It has none."
            raise ManifestError(
                f"{corpus.source}: no {kind} path starts with {move.old!r}. {hint} Nothing was written."
            )


def _are_moved(manifests: list[str], moves: Moves, check: bool) -> bool:
    """Returns whether some paths have the new prefix, and with ``check`` whether all of those lead somewhere."""
    staying = Moves(*(move and Move(move.new, move.new) for move in moves))
    try:
        return sum(1 for _ in _new_paths(manifests, staying, check)) > 0
    except ManifestError:
        return False


def _check_none_is_borrowed(corpus: Corpus, manifests: list[Manifest], moves: Moves) -> None:
    """Raises ManifestError if a link would let the change out of the input's folder, as into another recipe's."""
    folder = os.path.realpath(corpus.source if corpus.is_tree else os.path.dirname(corpus.source))
    for manifest in manifests:
        target = os.path.realpath(manifest.path)
        if PurePath(target).is_relative_to(folder) or _in_place_guard(manifest, moves).is_done():
            continue
        if any(_new_paths([manifest.path], moves)):
            raise ManifestError(
                f"{manifest.path}: a link leads from it to {target}, which others may use. Nothing was written. "
                "Replace the link with a copy, or first relocate that file by its own path."
            )


def _new_paths(manifests: list[str], moves: Moves, check: bool = False) -> Iterator[str]:
    """Yields the paths that the moves would give, and writes nothing."""
    for manifest in manifests:
        for _, moved in _moved_items(ManifestPair(manifest, manifest), moves, check, Relocated(), None):
            yield from (path for path, _ in moved)


def _paths_of_kind(manifests: list[str], kind: str) -> Iterator[str]:
    for manifest in manifests:
        for entry in read_manifest(manifest):
            if kind == "audio":
                yield from (source["source"] for source in _audio_in(entry.item))
            else:
                yield from (reference.address.path for reference in all_references(entry.item))


def _checked(manifest: str, entry: Entry) -> Item:
    """Returns an entry's item. Raises ManifestError if the line is bad, or any of its references."""
    problems = (reference.problem for reference in all_references(entry.item))
    if problem := entry.problem or next(filter(None, problems), None):
        raise ManifestError(f"{name_line(manifest, entry.line, entry.label)}: {problem}.")
    return entry.item


# 2. The new paths


def _relocate_manifest(
    moves: Moves, check: bool, overwrite: bool, manifests: ManifestPair, bar: ProgressBar | None = None
) -> Relocated:
    counts = Relocated(manifests=1)
    with write_manifest(_guard(manifests, overwrite)) as add:
        for item, _ in _moved_items(manifests, moves, check, counts, bar):
            add(item)
    return counts


class _NothingMoved(Exception):
    """The exception that leaves ``write_manifest`` early, so that the manifest stays as it is."""


def _relocate_in_place(moves: Moves, check: bool, manifest: Manifest, bar: ProgressBar | None = None) -> Relocated:
    """Rewrites a manifest, unless it has no path to move, or an earlier run has moved them."""
    counts = Relocated(manifests=1)
    guard = _in_place_guard(manifest, moves)
    if guard.is_done():
        return counts
    all_look_moved = True
    with contextlib.suppress(_NothingMoved), write_manifest(guard) as add:
        for item, moved in _moved_items(ManifestPair(manifest.path, manifest.path), moves, check, counts, bar):
            add(item)
            for path, move in moved:
                guard.needs_a_receipt |= with_new_prefix(path, *move) is not None
                all_look_moved &= _looks_moved_twice(path, move)
        if not counts.moved_arrays + counts.moved_audio:
            raise _NothingMoved
        if all_look_moved and not check:  # so its receipt may have been lost, and no file can show that
            raise ManifestError(
                f"{manifest.path}: its paths start with the new prefix already, so it was not changed. To move them "
                "once more, leave out --no-check, or name another output."
            )
        counts.rewritten = 1
    return counts


def _in_place_guard(manifest: Manifest, moves: Moves) -> InPlaceGuard:
    return InPlaceGuard(manifest, [move and [_plain(prefix) for prefix in move] for move in moves])


def _plain(prefix: str) -> str:
    return locate(prefix).normalised().rstrip("/")


def _looks_moved_twice(new_path: str, move: Move) -> bool:
    """Returns whether a path starts as ``data/v2/v2`` does, after a move from ``data`` to ``data/v2``."""
    twice = with_new_prefix(move.new, *move)
    return bool(twice and _plain(move.old) != _plain(move.new) and with_new_prefix(new_path, twice, twice))


def _moved_items(
    manifests: ManifestPair, moves: Moves, check: bool, counts: Relocated, bar: ProgressBar | None
) -> Iterator[tuple[Item, list[tuple[str, Move]]]]:
    """Yields each item of the input with its paths moved, and those new paths, each with its move."""
    finder, look_at_audio = Finder(), functools.lru_cache(256)(look_at)
    for entry in read_manifest(manifests.input):
        item = _checked(manifests.input, entry)
        addresses = _move_arrays(item, moves.arrays, counts)
        audio_paths = _move_audio(item, moves.audio, counts) if moves.audio else []
        if check and (problem := _look_for(addresses, finder) or _look_for_audio(audio_paths, look_at_audio)):
            raise ManifestError(
                f"{name_line(manifests.input, entry.line, entry.label)}: the new path does not resolve. "
                f"{problem}. {manifests.output} was not written. Check the new prefix, or give --no-check."
            )
        moved = [(address.path, moves.arrays) for address in addresses if moves.arrays]
        yield item, moved + [(path, moves.audio) for path in audio_paths if moves.audio]
        if bar is not None:
            bar.update()


def _move_arrays(item: Item, move: Move | None, counts: Relocated) -> list[Address]:
    """Moves an item's arrays and counts them. Returns the new addresses."""
    moved = []
    for reference in all_references(item):
        counts.arrays += 1
        if move and (path := with_new_prefix(reference.address.path, *move)):
            reference.point_at(reference.address._replace(path=path))
            moved.append(reference.address)
    counts.moved_arrays += len(moved)
    return moved


def _move_audio(item: Item, move: Move, counts: Relocated) -> list[str]:
    """Moves an item's audio sources and counts them. Returns the new paths."""
    moved = []
    for source in _audio_in(item):
        source["source"], paths = _moved_audio(source, move)
        counts.audio += 1
        counts.moved_audio += bool(paths)
        moved += paths
    return moved


def _audio_in(item: Item) -> list[Item]:
    """Returns the audio sources that can hold a path. Each comes once, though YAML can share a node."""
    sources = {id(each): each for each in audio_sources(item, ("file", "url", "command"))}
    return [each for each in sources.values() if isinstance(each["source"], str)]


def _moved_audio(source: Item, move: Move) -> tuple[str, list[str]]:
    """Returns an audio source's new text, and the paths in that which changed."""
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
    old = move.old.rstrip("/") if "://" in move.old else os.path.normpath(move.old)
    whole = with_new_prefix(bare, *move)
    since_the_pipe = word.string[: word.start()].rpartition("|")[2]
    is_program = not since_the_pipe.strip()

    if old == ".":  # which matches any word, so only the new folder can tell what is a path
        if whole and (_is_plainly_a_path(bare) or (os.path.isfile(whole) and not is_program)):
            return _whole_word(word, whole, move, paths)
        later_parts = re.split(r"[\s=:,]", bare)[1:]
        if any(os.path.isfile(os.path.join(move.new, part)) for part in later_parts if not part.startswith("/")):
            raise _cannot_move(word, move)
        return word[0]

    old_path = re.compile(rf"{_BEFORE_A_PATH}{re.escape(old)}(?=[/{_AFTER_A_PATH}]|$)([^{_AFTER_A_PATH}]*)")
    inside = [found for found in old_path.finditer(bare) if found.start()]
    if not inside:
        is_a_path = "/" in bare or not is_program
        return _whole_word(word, whole, move, paths) if whole and is_a_path else word[0]

    new = move.new.rstrip("/")
    needs_quotes = shlex.quote(new) != new or bare not in word[0]
    may_be_no_path = any("/" not in found[0] for found in inside)
    would_be_a_relative_url = f"file://{old}" in bare and not os.path.isabs(new)
    if needs_quotes or may_be_no_path or would_be_a_relative_url:
        raise _cannot_move(word, move)
    paths += [new + found[1] for found in old_path.finditer(bare)]
    moved = old_path.sub(lambda found: new + found[1], bare)
    return word[0].replace(bare, moved, 1)


def _whole_word(word: re.Match[str], path: str, move: Move, paths: list[str]) -> str:
    """Returns ``path`` as the word that replaces this one, and adds it to ``paths``."""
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


# 3. The files at the new paths


def _look_for(addresses: list[Address], finder: Finder) -> Problem | None:
    """Returns the problem of the first array that is not there. Ours are found by key, and others by their file."""
    return next(filter(None, map(finder.look_for, addresses)), None)


def _look_for_audio(paths: list[str], look_at: LookAt) -> Problem | None:
    """Returns the problem of the first audio file that is not there. A URL is taken on trust."""
    for path in paths:
        if locate(path).mounted_path is not None and look_at(file_on_disk(path)).problem:
            return Problem(Failure.MISSING, f"{path}: nothing is there")
    return None
