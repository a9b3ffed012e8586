"""The state of a cut's audio: whether it is there, and a stamp that shows if it has changed since an earlier run."""

import os
import re
import shlex

import xxhash

from ...backends.file_state import FileState, LookAt, file_on_disk
from ...failures import Failure, Problem
from ...manifests.items import Item
from ...manifests.references import audio_sources

#: The programs whose output depends only on their arguments, and on the files among those.
_DECODERS = ("cat", "ffmpeg", "flac", "gunzip", "mpg123", "opusdec", "sox", "sph2pipe", "zcat")
#: The text that can lead a decoder to files that its command does not spell out: shell syntax, URLs and playlists.
_INDIRECTION = re.compile(r"[$`*?\[{~;&<(\n]|://|concat|\.(m3u8?|pls)\b")
_REMEDY = "Restore the audio, or mend its path: a relative one starts at the working directory"
_NO_TAR = Problem(
    Failure.UNREADABLE, "its audio is in Shar's tar files, which are not beside it. Name a Shar folder that has them"
)


def audio_state(cut: Item, start_folder: str, look_at: LookAt, may_keep: bool) -> FileState:
    """Returns one state for all the audio files of a cut, without reading them. Relative paths start at that folder.

    Changes cannot be seen behind a URL, nor behind a command unless it only decodes the files that it names. Missing
    audio is no problem yet for a cut that ``may_keep`` its array.
    """
    folder = "" if os.getcwd() == start_folder else start_folder  # as on a cluster
    files, may_change_unseen = [], False
    for source in audio_sources(cut, ("file", "command", "url", "shar")):
        if source["type"] == "file":
            files.append(file_on_disk(os.path.join(folder, source["source"]) if folder else source["source"]))
        elif source["type"] == "command":
            named, reads_nothing_else = _files_named_in(str(source["source"]), folder)
            files += named
            may_change_unseen |= not reads_nothing_else
        elif source["type"] == "url":
            may_change_unseen = True
        elif not may_keep:
            return FileState(problem=_NO_TAR)
    stamps = []
    for state in map(look_at, files):
        if state.problem and not may_keep:
            cause = state.problem.text.rpartition(". ")[0]
            return FileState(problem=state.problem._replace(text=f"{cause}. {_REMEDY}"))
        stamps.append(state.stamp)
    stamp = xxhash.xxh3_64_hexdigest(repr(stamps).encode())  # journals store it
    return FileState(stamp=stamp, may_change_unseen=may_change_unseen)


def _files_named_in(command: str, folder: str) -> tuple[list[str], bool]:
    """Returns the files that a command names, and whether it reads nothing else.

    Its programs are not among them, since each host has its own copy. Nor is ``/dev/stdout``, which may lead to a log.
    """
    files: list[str] = []
    only_decodes = not _INDIRECTION.search(command)
    try:
        for stage in filter(str.strip, command.split("|")):
            program, *words = shlex.split(stage)
            only_decodes &= os.path.basename(program) in _DECODERS
            paths = (os.path.join(folder, word) for word in words if not word.startswith("/dev/"))
            files += filter(os.path.isfile, paths)
    except ValueError:  # a quote is open at a "|", or the shell will say what is wrong
        return files, False
    return files, only_decodes and bool(files)
