"""``show``: takes one array out of an archive or a manifest, as a picture or a NumPy file, a block at a time."""

import io
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..archive.contents import Archive, key_for
from ..archive.reader import StoredArray, checked_key
from ..backends.single_files import npy_header
from ..backends.transposed import Transposed
from ..codec.encoding import RowReader, blocks_of, rows_of
from ..codec.layout import Array, divide_up, move_axis
from ..errors import ChunkStoreError, ManifestError, own_words
from ..manifests.formats import format_of
from ..manifests.items import name_line
from ..manifests.reader import read_manifest
from ..manifests.references import array_references
from ..manifests.writer import OutputGuard, file_identity, replacing
from ..redaction import safe_cause
from ..storage.locations import FileByPath, path_to_read

#: The most columns of values in a picture. They are over three times as many as it has pixels across.
_MOST_COLUMNS = 4000


class BadOutputName(Exception):
    """The error for an output that is neither a picture nor a NumPy file, or is the input."""


class Selection(NamedTuple):
    """The window of an array that is shown, with time first. The user has that axis at ``time_axis``."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    #: The function that reads rows of the whole array.
    read_rows: RowReader
    frame_shift: float | None = None
    first_row: int = 0
    time_axis: int = 0

    @property
    def users_shape(self) -> tuple[int, ...]:
        return move_axis(self.shape, 0, self.time_axis)

    def window(self, start: int | None, stop: int | None) -> "Selection":
        """Returns ``array[start:stop]``, given the whole array. One with no axes stays as it is."""
        if not self.shape:
            return self
        rows = range(self.shape[0])[start:stop]
        return self._replace(shape=(len(rows), *self.shape[1:]), first_row=rows.start)

    def blocks(self, multiple: int = 1) -> Iterator[Array]:
        """Yields its values. Each block but the last has a multiple of ``multiple`` rows."""
        first = self.first_row
        return blocks_of(self.shape, lambda start, stop: self.read_rows(first + start, first + stop), multiple)


def show(
    path: str, name: str, output: str, start: int | None, stop: int | None, overwrite: bool, title: str
) -> Selection:
    """Writes ``array[start:stop]`` to ``output``, as a picture with a ``title`` or as values. Returns what it wrote.

    ``path`` is a manifest with a cut whose id is ``name``, or an archive with a record of that key or name.
    """
    if not output.lower().endswith((".png", ".npy")) or file_identity(path) == file_identity(output):
        raise BadOutputName("--output must be a .png or a .npy, and not SOURCE itself.")
    whole = _from_manifest(path, name) if format_of(path) else _from_archive(path, name)
    selection = whole.window(start, stop)
    guard = OutputGuard(output, ["show", os.path.realpath(path)], overwrite)
    if output.lower().endswith(".npy"):
        _save_npy(selection, guard)
    else:
        _save_png(selection, guard, title)
    return selection


def _from_archive(path: str, key_or_name: str) -> Selection:
    archive = Archive(path)
    stored = StoredArray(FileByPath(archive.path), checked_key(archive.path, key_for(archive, key_or_name)))
    return Selection(stored.layout.dtype, stored.layout.shape, stored.rows, time_axis=stored.layout.time_axis)


def _from_manifest(path: str, label: str) -> Selection:
    """Returns the cut's features as Lhotse loads them: cropped, padded and mixed."""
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


def _save_npy(selection: Selection, output: OutputGuard) -> None:
    shape, blocks = selection.users_shape, selection.blocks()
    if selection.time_axis:
        blocks = blocks_of(shape, Transposed(selection.dtype, shape, blocks, selection.time_axis, 0).rows)
    with replacing(output.path, output) as write:
        write(npy_header(selection.dtype, shape))
        for block in blocks:
            write(block.tobytes())


def _save_png(selection: Selection, output: OutputGuard, title: str) -> None:
    path = output.path
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ChunkStoreError(f"{path}: drawing needs lhotse-chunkstore[plot]. Install it, or save a .npy.") from None
    if not selection.shape or 0 in selection.shape:
        raise ChunkStoreError(f"{path}: an array of shape {selection.users_shape} has nothing to draw. Save a .npy.")
    image = _image_of(selection)
    unit = selection.frame_shift or 1
    left = selection.first_row * unit
    right = (selection.first_row + selection.shape[0]) * unit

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


def _image_of(selection: Selection) -> Array:
    """Returns the values with time running across. A long array is averaged over time, to a few thousand columns."""
    rows_per_column = divide_up(selection.shape[0], _MOST_COLUMNS)
    columns = []
    for block in selection.blocks(rows_per_column):
        real = np.abs(block) if block.dtype.kind == "c" else block
        values = real.reshape(len(block), -1).astype(np.float64)
        starts = np.arange(0, len(values), rows_per_column)
        counts = np.diff(starts, append=len(values))
        with np.errstate(all="ignore"):
            columns.append(np.add.reduceat(values, starts) / counts[:, None])
    return np.concatenate(columns).T
