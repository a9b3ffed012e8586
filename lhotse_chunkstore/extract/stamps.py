"""Tells whether a cut's audio is there, and whether it has changed since an earlier run."""

import functools
import os
import re
import shlex

import xxhash

from ..backends.files import FileState, file_on_disk, look_at
from ..manifests.reading import Item
from ..manifests.references import audio_sources

_REMEDY = "Restore the audio, or mend its path: a relative one starts at the working directory"
#: Programs whose output depends only on their arguments, and on the files among those.
_DECODERS = ("cat", "ffmpeg", "flac", "gunzip", "mpg123", "opusdec", "sox", "sph2pipe", "zcat")
#: What can lead a decoder to files that its command does not spell out: the shell's syntax, URLs and playlists.
_INDIRECTION = re.compile(r"[$`*?\[{~;&<(\n]|://|concat|\.(m3u8?|pls)\b")


class AudioStamps:
    def __init__(self) -> None:
        self._look_at = functools.lru_cache(256)(look_at)  # neighbouring cuts share a file

    def of(self, cut: Item) -> FileState:
        """Changes cannot be seen behind a URL, nor behind a command unless it only decodes the files that it names."""
        files, unseen = [], False
        for source in audio_sources(cut, ("file", "command", "url")):
            if source["type"] == "file":
                files.append(file_on_disk(source["source"]))
            elif source["type"] == "command":
                named, is_all = _files_named_in(str(source["source"]))
                files += named
                unseen |= not is_all
            else:
                unseen = True
        stamps = []
        for state in map(self._look_at, files):
            if state.problem and "features" not in cut:  # intact features need no audio
                cause = state.problem.text.rpartition(". ")[0]
                return FileState(problem=state.problem._replace(text=f"{cause}. {_REMEDY}"))
            stamps.append(state.stamp)
        return FileState(stamp=xxhash.xxh3_64_hexdigest(repr(stamps).encode()), may_change_unseen=unseen)


def _files_named_in(command: str) -> tuple[list[str], bool]:
    """Returns the files, and whether the command reads nothing else.

    Its programs are not among them, since each host has its own copy. Nor is ``/dev/stdout``, which may lead to a log.
    """
    files: list[str] = []
    only_decodes = not _INDIRECTION.search(command)
    try:
        for stage in filter(str.strip, command.split("|")):
            program, *words = shlex.split(stage)
            only_decodes &= os.path.basename(program) in _DECODERS
            files += [word for word in words if not word.startswith("/dev/") and os.path.isfile(word)]
    except ValueError:  # a quote is open at a "|", or the shell will say what is wrong
        return files, False
    return files, only_decodes and bool(files)
