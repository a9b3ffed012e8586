"""Takes one array out of an archive or a manifest, as a picture or a NumPy file, a block at a time."""

import io
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..archive.contents import Archive, key_for
from ..archive.reader import StoredArray, checked_key
from ..backends.single_files import npy_header
from ..codec.encoding import RowReader, blocks_of, rows_of
from ..codec.layout import Array, divide_up
from ..errors import ChunkStoreError, ManifestError, own_words
from ..manifests.formats import format_of
from ..manifests.items import name_line
from ..manifests.reader import read_manifest
from ..manifests.references import array_references
from ..manifests.writer import OutputGuard, replacing
from ..redaction import safe_cause
from ..storage.locations import FileByPath, path_to_read

#: Over three times as many as the picture has pixels.
_MOST_COLUMNS = 4000


class Selection(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read_rows: RowReader
    frame_shift: float | None = None
    first_row: int = 0

    def window(self, start: int | None, stop: int | None) -> "Selection":
        if not self.shape:
            return self
        rows = range(self.shape[0])[start:stop]
        return self._replace(shape=(len(rows), *self.shape[1:]), first_row=rows.start)

    def blocks(self, multiple: int = 1) -> Iterator[Array]:
        """Each but the last has a multiple of ``multiple`` rows."""
        first = self.first_row
        return blocks_of(self.shape, lambda start, stop: self.read_rows(first + start, first + stop), multiple)


def select(source: str, name: str) -> Selection:
    """``source`` is a manifest with a cut of that id, or an archive with a record of that key or name."""
    return _from_manifest(source, name) if format_of(source) else _from_archive(source, name)


def _from_archive(path: str, key_or_name: str) -> Selection:
    archive = Archive(path)
    stored = StoredArray(FileByPath(archive.path), checked_key(archive.path, key_for(archive, key_or_name)))
    return Selection(stored.layout.dtype, stored.layout.shape, stored.rows)


def _from_manifest(path: str, label: str) -> Selection:
    """The cut's features as Lhotse loads them: cropped, padded and mixed."""
    entry = next((entry for entry in read_manifest(path) if entry.label == label), None)
    if entry is None:
        raise ManifestError(f"{path}: it has no cut with id {label!r}. Check the id.")
    from lhotse.serialization import deserialize_item

    where = name_line(path, entry.line, label)
    for reference in array_references(entry.item):
        if reference.is_in_other_backend and not reference.problem:  # our own reader follows the map itself
            reference.fields["storage_path"] = path_to_read(reference.address.path)
    try:
        item = deserialize_item(entry.item)
        array = item.load_features() if hasattr(item, "load_features") else item.load()
    except Exception as error:  # from any backend
        raise ManifestError(f"{where}: cannot load its features: {own_words(error)}") from safe_cause(error)
    if array is None:
        raise ManifestError(f"{where}: it has no stored features. Extract them first.")
    return Selection(array.dtype, array.shape, rows_of(array), item.frame_shift)


def save_npy(selection: Selection, output: OutputGuard) -> None:
    with replacing(output.path, output) as write:
        write(npy_header(selection.dtype, selection.shape))
        for block in selection.blocks():
            write(block.tobytes())


def save_png(selection: Selection, output: OutputGuard, title: str) -> None:
    """A long array is averaged over time, down to a few thousand columns."""
    path = output.path
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ChunkStoreError(f"{path}: drawing needs lhotse-chunkstore[plot]. Install it, or save a .npy.") from None
    if not selection.shape or 0 in selection.shape:
        raise ChunkStoreError(f"{path}: an array of shape {selection.shape} has nothing to draw. Save a .npy.")
    group = divide_up(selection.shape[0], _MOST_COLUMNS)
    columns = []
    for block in selection.blocks(group):
        values = (np.abs(block) if block.dtype.kind == "c" else block).reshape(len(block), -1).astype(np.float64)
        starts = np.arange(0, len(values), group)
        with np.errstate(all="ignore"):
            columns.append(np.add.reduceat(values, starts) / np.diff(starts, append=len(values))[:, None])
    image, unit = np.concatenate(columns).T, selection.frame_shift or 1
    left, right = selection.first_row * unit, (selection.first_row + selection.shape[0]) * unit

    figure = Figure(figsize=(12, 4), layout="constrained")
    axes = figure.subplots()
    drawn = axes.imshow(image, origin="lower", aspect="auto", cmap="magma", extent=(left, right, 0, len(image)))
    axes.set(xlabel="seconds" if selection.frame_shift else "frame", ylabel="bin")
    axes.set_title(title, parse_math=False)
    figure.colorbar(drawn, pad=0.01)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    with replacing(path, output) as write:
        write(picture.getvalue())
