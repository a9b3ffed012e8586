"""``relocate``: rewrites the paths in manifests after the arrays or the audio have moved.

1. Check that each output may be written, and that each old prefix matches some path.
2. Give each path its new prefix, also inside the shell commands that give audio.
3. Look for each moved array and audio file at its new path, without reading it.

A manifest with any error has no output.
"""

import functools
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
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
    moved_arrays: int = 0
    arrays: int = 0
    moved_audio: int = 0
    audio: int = 0


class RelocateReport(NamedTuple):
    """The result of ``relocate``."""

    counts: Relocated
    #: The number of other files, which stay in the input folder. None if the output is one manifest.
    other_files: int | None


def relocate(
    input_path: str, output_path: str, moves: Moves, check: bool, overwrite: bool, jobs: int, progress: bool
) -> RelocateReport:
    """Writes a manifest, or a folder of them, with the paths moved. With ``check``, the files must be there."""
    corpus = Corpus(input_path, output_path)
    pairs = corpus.pairs
    check_outputs((pair.output for pair in pairs), (pair.input for pair in pairs))
    for pair in pairs:
        _guard(pair, overwrite).check_before(functools.partial(_has_the_same_ids, pair))
    _check_prefixes(corpus, moves)

    relocate_manifest = functools.partial(_relocate_manifest, moves, check, overwrite)
    if len(pairs) == 1:
        with progress_bar("Relocating", " cuts", progress) as bar:
            counts = relocate_manifest(pairs[0], bar)
    else:
        totals: Counter[str] = Counter()
        with progress_bar("Relocating", " manifests", progress) as bar, open_workers(jobs) as workers:
            for of_one in workers.map(relocate_manifest, pairs, ordered=False):
                totals.update(vars(of_one))
                bar.update()
        counts = Relocated(**totals)
    other_files = sum(1 for _ in corpus.other_files()) if corpus.is_tree else None
    return RelocateReport(counts, other_files)


# 1. Before the work


def _guard(manifests: ManifestPair, overwrite: bool) -> OutputGuard:
    return OutputGuard(manifests.output, ["relocate", os.path.realpath(manifests.input)], overwrite)


def _has_the_same_ids(manifests: ManifestPair) -> bool:
    return could_come_from(manifests.output, read_manifest(manifests.input), False, lambda old, new: True)


def _check_prefixes(corpus: Corpus, moves: Moves) -> None:
    """Raises ManifestError for a prefix that matches no path, which is a slip. It reads only up to the first match."""

    def items() -> Iterator[Item]:
        return (_checked(pair.input, entry) for pair in corpus.pairs for entry in read_manifest(pair.input))

    def storage_paths() -> Iterator[str]:
        return (reference.address.path for item in items() for reference in all_references(item))

    def audio() -> Iterator[Item]:
        return (source for item in items() for source in _audio_in(item))

    if moves.arrays and not any(with_new_prefix(path, *moves.arrays) for path in storage_paths()):
        raise _no_match(corpus, "storage", moves.arrays, next(storage_paths(), None))
    if moves.audio and not any(_moved_audio(source, moves.audio)[1] for source in audio()):
        raise _no_match(corpus, "audio", moves.audio, next((source["source"] for source in audio()), None))


def _no_match(corpus: Corpus, kind: str, move: Move, first: str | None) -> ManifestError:
    hint = f"Its first is {first!r}." if first else "It has none."
    return ManifestError(f"{corpus.source}: no {kind} path starts with {move.old!r}. {hint} Nothing was written.")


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
    finder, look_at_audio = Finder(), functools.lru_cache(256)(look_at)
    with write_manifest(_guard(manifests, overwrite)) as add:
        for entry in read_manifest(manifests.input):
            item = _checked(manifests.input, entry)
            addresses = _move_arrays(item, moves.arrays, counts)
            audio_paths = _move_audio(item, moves.audio, counts) if moves.audio else []
            if check and (problem := _look_for(addresses, finder) or _look_for_audio(audio_paths, look_at_audio)):
                raise ManifestError(
                    f"{name_line(manifests.input, entry.line, entry.label)}: the new path does not resolve. "
                    f"{problem}. {manifests.output} was not written; --no-check writes it regardless."
                )
            add(item)
            if bar is not None:
                bar.update()
    return counts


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
