"""The manifests that a command's input and output stand for: one, a tree of them, or a Shar folder."""

import os
import re
from collections.abc import Iterator

from ..errors import ManifestError
from ..foreign.shar import Shards
from ..manifests.folders import is_manifest, walk
from ..manifests.formats import format_of, without_ending
from ..manifests.reading import Entry
from .job import ManifestPair

#: In bytes. With what a job adds, a file's name stays within 255.
_LONGEST_LABEL = 120
#: The journal and the lock of any job.
_BOOKKEEPING = re.compile(r"\..*\.(sqlite|sqlite-journal|lock)")


class Corpus:
    """``storage`` is the folder for arrays, which like the output is never taken for a part of the input."""

    def __init__(self, source: str, output: str, storage: str | None = None) -> None:
        self.source, self.output = source, output
        self._shards = Shards()
        self._left_out = [os.path.realpath(path) for path in (output, storage) if path]
        self._is_folder = os.path.isdir(source)
        #: Whether the output is a folder, with a manifest for each under the input.
        self.is_tree = self._is_folder and not format_of(output)
        #: The files that hold fields of Shar's cuts.
        self.shar_fields: set[str] = set()
        try:
            self.pairs = self._tree() if self.is_tree else [self._single()]
        except OSError as error:
            raise ManifestError(
                f"{error.filename}: cannot list it: {error.strerror}. Check its permissions."
            ) from error

    def read(self, manifests: ManifestPair) -> Iterator[Entry]:
        for manifest in self._files_of(manifests):
            yield from self._shards.read(manifest)

    def other_files(self) -> Iterator[str]:
        """What an input folder holds beside its manifests and the fields that go into them."""
        taken = {file for pair in self.pairs for file in self._files_of(pair)}
        taken |= {path for path in self.shar_fields if format_of(path)}
        for path in walk(self.source, self._left_out) if self._is_folder else ():
            if path not in taken and not _BOOKKEEPING.fullmatch(os.path.basename(path)):
                yield path

    def label(self, position: int) -> str:
        """What starts the names of the files that a manifest is the first to need. Only a tree has labels."""
        return f"{_label_for(self.pairs[position].input, self.source)}-" if self.is_tree else ""

    def _files_of(self, manifests: ManifestPair) -> list[str]:
        return self._shards.in_folder(self.source) if self._is_folder and not self.is_tree else [manifests.input]

    def _single(self) -> ManifestPair:
        pair = ManifestPair(self.source, self.output)
        manifests = self._files_of(pair)
        if not manifests:
            raise ManifestError(
                f"{self.source}: it is a folder, and not Shar's, so the output must be a folder too. Name one "
                f"instead of {self.output}."
            )
        self._note_fields(manifests)
        return pair

    def _tree(self) -> list[ManifestPair]:
        if not self.output or os.path.isfile(self.output):
            raise ManifestError(f"{self.output!r} cannot be a folder, which the output must be. Name another.")
        if os.path.realpath(self.source) == os.path.realpath(self.output):
            raise ManifestError(f"{self.output}: it is the input folder. Name a new one for the output.")
        manifests = list(filter(is_manifest, walk(self.source, self._left_out)))
        self._note_fields(manifests)
        if not manifests:
            raise ManifestError(f"{self.source}: there is no manifest in this folder. Check the path.")
        return [
            ManifestPair(path, os.path.join(self.output, os.path.relpath(path, self.source)))
            for path in manifests
            if path not in self.shar_fields
        ]

    def _note_fields(self, manifests: list[str]) -> None:
        for manifest in manifests:
            self.shar_fields.update(self._shards.fields_of(manifest).values())


def _label_for(manifest: str, top: str) -> str:
    """A plain name for a manifest under ``top``, such as ``train_cuts`` for ``train/cuts.jsonl.gz``."""
    stem = without_ending(os.path.relpath(manifest, top))
    ending = os.fsencode(stem)[-_LONGEST_LABEL:].decode(errors="ignore")
    return re.sub(r"[^\w.+-]|^[.-]", "_", ending)
