"""Gives paths another prefix: for ``relocate``, and for reads under ``LHOTSE_CHUNKSTORE_PATH_MAP``."""

import functools
import os
import re

from ..errors import ChunkStoreError
from .locations import locate
from .oserrors import PATH_MAP_VARIABLE

#: A colon separates only before an absolute path, since URLs have colons too.
_SEPARATOR = re.compile(r"[,;]|:(?=/[^/])")


def with_new_prefix(path: str, old: str, new: str) -> str | None:
    """Matches whole parts of the path. A prefix of "." matches every relative one."""
    is_relative = locate(path).is_relative()
    path, old = locate(path).normalised(), locate(old).normalised()
    if old == ".":
        return os.path.join(new, path) if is_relative else None
    if path == old.rstrip("/"):
        return new
    prefix = old.rstrip("/") + "/"
    return os.path.join(new, path.removeprefix(prefix)) if path.startswith(prefix) else None


def path_to_read(path: str) -> str:
    """Where the user wants ``path`` read from. Apply it once, and never in code that writes or deletes."""
    setting = os.environ.get(PATH_MAP_VARIABLE)
    return _mapped(path, setting) if setting and path else path


@functools.lru_cache(256)  # every read asks
def _mapped(path: str, setting: str) -> str:
    if path.rstrip().endswith("|"):  # a command, in Kaldi's notation
        return path
    candidates = (with_new_prefix(_plain(path), _plain(old), new) for old, new in _pairs(setting))
    return next(filter(None, candidates), path)


def _plain(path: str) -> str:
    """Without ``file://``."""
    return locate(path).mounted_path or path


@functools.lru_cache(1)
def _pairs(setting: str) -> list[tuple[str, str]]:
    """The longest old prefix comes first."""
    pairs = []
    for entry in filter(str.strip, _SEPARATOR.split(setting)):
        prefixes = [prefix.strip() for prefix in entry.split("=")]
        if len(prefixes) != 2 or not all(prefixes):
            raise ChunkStoreError(
                f"{PATH_MAP_VARIABLE} has the entry {entry!r}, which is not OLD=NEW. Give two prefixes with one '=' "
                "between them, and put commas between the entries."
            )
        pairs.append((prefixes[0], prefixes[1]))
    return sorted(pairs, key=lambda pair: len(locate(_plain(pair[0])).normalised()), reverse=True)
