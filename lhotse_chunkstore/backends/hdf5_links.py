"""The other files that an HDF5 dataset's values are in. They can change while the file that names them does not."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from .files import Links, look_at

#: A dataset that is spread over more files is read again in every run, which keeps a journal's rows short.
_MOST_FILES = 16


def stamp_links(file: Any, key: str, may_be_virtual: bool) -> Links:
    """Empty when there are none, and None when they cannot be followed.

    Without ``may_be_virtual``, a plain link settles it, which saves opening the dataset.
    """
    from h5py import h5l

    try:
        if not may_be_virtual and "/" not in key and file.id.links.get_info(key.encode()).type == h5l.TYPE_HARD:
            return {}
        paths = list(islice(_files_behind(file, key), _MOST_FILES + 1))
    except (OSError, KeyError, RuntimeError, ValueError):
        return None
    if len(paths) > _MOST_FILES:
        return None
    stamps = {path: look_at(path).stamp for path in paths}
    return stamps if all(stamps.values()) else None


def _files_behind(node: Any, name: str) -> Iterator[str]:
    import h5py

    node = node.file if name.startswith("/") else node
    for part in filter(None, name.split("/")):
        link = node.get(part, getlink=True)
        if isinstance(link, h5py.SoftLink):
            yield from _files_behind(node, link.path)
        elif isinstance(link, h5py.ExternalLink):
            yield from _other_file(node.file, link.filename, link.path)
        node = node[part]
    if isinstance(node, h5py.Dataset):
        for source in node.virtual_sources() if node.is_virtual else ():
            yield from _other_file(node.file, source.file_name, source.dset_name)
        yield from (os.path.abspath(raw) for raw, _, _ in node.external or ())


def _other_file(parent: Any, filename: str, name: str) -> Iterator[str]:
    """HDF5 looks beside the parent file, and then in the working directory."""
    import h5py

    if filename == ".":
        yield from _files_behind(parent, name)
        return
    beside = os.path.join(os.path.dirname(parent.filename), filename)
    path = os.path.abspath(beside if os.path.exists(beside) else filename)
    yield path
    with h5py.File(path, "r") as other:
        yield from _files_behind(other, name)
