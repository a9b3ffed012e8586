"""The manifests that a command's input and output stand for: one manifest, a tree of them, or a Shar folder.

Finding them takes a walk over a folder, and a rule for what each of its files is. ``verify`` and ``info`` use both too.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import PurePath
from typing import Literal, NamedTuple

from ..errors import ManifestError
from ..failures import Failure
from ..storage_types import ARCHIVE_SUFFIX
from .formats import NotAList, format_of, without_ending
from .reader import Packed, mentions, read_manifest
from .shar import Shards

#: The name of a manifest in a compression that Lhotse may read, and we do not.
_OTHER_COMPRESSION = re.compile(r"(?i)\.(jsonl?|ya?ml)\.(bz2|xz|zst)$")
#: The endings of files that hold no manifest. Any other name, such as "train.sp" or "v1.0", may be a folder's.
_FILE_EXTENSION = re.compile(r"(?i)\.(wav|flac|ogg|opus|mp[34]|m4a|sph|txt|md|log|done|py|pt|npy|llc|lca|h5|ark|scp)$")
#: The ending of the hidden file which shows that a manifest has been rewritten in place.
RECEIPT_ENDING = ".receipt"
#: The names of those, and of the journal and the lock of any job.
_BOOKKEEPING = re.compile(rf"\..*(\.sqlite|\.sqlite-journal|\.lock|{re.escape(RECEIPT_ENDING)})")
#: The most bytes in a manifest's label. With what a job adds, a file's name stays within 255.
_LONGEST_LABEL = 120

#: What a file in a folder is, by its name. A "manifest" may still hold something else, which ``is_manifest`` tells. A
#: "lost shard" is a file of cuts that is missing beside Shar's tar files.
FileRole = Literal["archive", "manifest", "lost shard", "dead link"]


class ManifestPair(NamedTuple):
    """The path of a manifest that a command reads, and that of the one that it writes for it."""

    input: str
    output: str


class Corpus:
    """The manifests under a command's input, each paired with its output.

    ``storage`` is the folder for arrays. Its manifests are a part of the input if it lies there. The output can be
    the input only ``in_place``. Raises ManifestError if the two do not fit together, or a manifest could be passed
    over.
    """

    def __init__(self, source: str, output: str, storage: str | None = None, in_place: bool = False) -> None:
        self.source, self.output = source, output
        self._in_place = in_place
        self._shards = Shards()
        self._left_out = [os.path.realpath(path) for path in (output, storage) if path]
        self._is_folder = os.path.isdir(source)
        #: Whether the output is a folder, with a manifest for each under the input.
        self.is_tree = self._is_folder and not format_of(output)
        #: The files that hold fields of Shar's cuts.
        self.shar_fields: set[str] = set()
        try:
            #: Each manifest that is read, with the one that is written for it.
            self.pairs = self._pairs_of_tree() if self.is_tree else [self._single_pair()]
        except OSError as error:
            raise ManifestError(
                f"{error.filename}: cannot list it: {error.strerror}. Check its permissions."
            ) from error

    def read(self, manifests: ManifestPair) -> Iterator[Packed]:
        """Yields the entries of a pair's input, packed. The cuts of Shar get their fields."""
        for manifest in self._files_of(manifests):
            yield from self._shards.read_packed(manifest)

    def other_files(self) -> Iterator[str]:
        """Yields what an input folder holds beside its manifests and the fields that go into them."""
        if not self._is_folder:
            return
        taken = {file for pair in self.pairs for file in self._files_of(pair)}
        taken |= {path for path in self.shar_fields if format_of(path)}
        for path in walk(self.source, self._left_out):
            if path not in taken and not _BOOKKEEPING.fullmatch(os.path.basename(path)):
                yield path

    def label(self, position: int) -> str:
        """Returns what starts the names of the files that ``pairs[position]`` is the first to need.

        Only a tree has labels, so it is empty for any other input.
        """
        if not self.is_tree:
            return ""
        return _label_for(self.pairs[position].input, self.source) + "-"

    def _files_of(self, manifests: ManifestPair) -> list[str]:
        is_shar_folder = self._is_folder and not self.is_tree
        return self._shards.in_folder(self.source) if is_shar_folder else [manifests.input]

    def _single_pair(self) -> ManifestPair:
        pair = ManifestPair(self.source, self.output)
        manifests = self._files_of(pair)
        if not manifests:
            raise ManifestError(
                f"{self.source}: it is a folder, and not Shar's, so the output must be a folder too. Name one "
                f"instead of {self.output}."
            )
        self._note_fields(manifests)
        return pair

    def _pairs_of_tree(self) -> list[ManifestPair]:
        if not self.output or os.path.isfile(self.output):
            raise ManifestError(f"{self.output!r} cannot be a folder, which the output must be. Name another.")
        if not self._in_place and os.path.realpath(self.source) == os.path.realpath(self.output):
            raise ManifestError(f"{self.output}: it is the input folder. Name a new one for the output.")
        manifests = self._find_manifests()
        self._note_fields(manifests)
        if not manifests:
            raise ManifestError(f"{self.source}: there is no manifest in this folder. Check the path.")
        pairs = [
            ManifestPair(path, os.path.join(self.output, os.path.relpath(path, self.source)))
            for path in manifests
            if path not in self.shar_fields
        ]
        if not self._in_place:
            self._check_none_is_passed_over(pairs)
        return pairs

    def _find_manifests(self) -> list[str]:
        """Returns the manifests under the input, and the files of cuts that are missing beside Shar's tar files."""
        manifests = []
        for path, role in with_roles(walk(self.source, [os.path.realpath(self.output)]), self._shards):
            if role == "dead link" and not path.endswith(ARCHIVE_SUFFIX):  # a cut that needs an archive will say so
                raise ManifestError(
                    f"{path}: it is a link to {os.readlink(path)}, which is not there, and may hold manifests. Check "
                    "the mount, or remove the link."
                )
            if role == "lost shard" or (role == "manifest" and is_manifest(path)):
                manifests.append(path)
        return manifests

    def _check_none_is_passed_over(self, pairs: list[ManifestPair]) -> None:
        """Checks that an output folder inside the input, which is not read, holds no manifests but the outputs."""
        output = PurePath(os.path.realpath(self.output))
        if not (output.is_relative_to(os.path.realpath(self.source)) and os.path.isdir(output)):
            return
        outputs = {os.path.normpath(pair.output) for pair in pairs}
        for path in walk(self.output):
            if os.path.normpath(path) not in outputs and is_manifest(path):
                raise ManifestError(
                    f"{path}: it is in both the input and the output folder, and would be passed over. Name an output "
                    f"folder outside {self.source}."
                )

    def _note_fields(self, manifests: list[str]) -> None:
        for manifest in manifests:
            self.shar_fields.update(self._shards.fields_of(manifest).values())


def walk(top: str, left_out: Collection[str] = ()) -> Iterator[str]:
    """Yields a folder's files in the order of their names, and then those of its folders.

    Folders whose real paths are in ``left_out`` are not entered. Links are followed, unless they lead back to a folder
    that they are in.
    """
    with os.scandir(top) as entries:
        names = sorted((_is_folder(entry), entry.name) for entry in entries)
    left_out = {*left_out, os.path.realpath(top)}
    for is_folder, name in names:
        path = os.path.join(top, name)
        if is_folder and os.path.realpath(path) not in left_out:
            yield from walk(path, left_out)
        # macOS leaves a "._NAME" of attributes beside each file that it copies to another filesystem.
        elif not is_folder and not name.startswith("._"):
            yield path


def with_roles(files: Iterable[str], shards: Shards) -> Iterator[tuple[str, FileRole]]:
    """Yields those of a folder's files that have a role, each with its role, and then the lost shards."""
    tars = []
    for path in files:
        if _is_dead_link_to_data(path):
            yield path, "dead link"
        elif is_named_as_manifest(path):
            yield path, "manifest"
        elif path.endswith(ARCHIVE_SUFFIX) and os.path.isfile(path):
            yield path, "archive"
        elif path.endswith(".tar"):
            tars.append(path)
    for path in shards.lost_among(tars):
        yield path, "lost shard"


def is_named_as_manifest(path: str) -> bool:
    """Returns whether the name is a manifest's, even in a compression that cannot be read."""
    return bool(format_of(path) or _OTHER_COMPRESSION.search(path))


def is_manifest(path: str) -> bool:
    """Returns whether a file is a manifest. One with a manifest's name may hold settings, or a list of something else.

    One that names a stored array counts whatever state it is in, so that reading it fails and it is not passed over.
    Raises ManifestError for a file that is too damaged to tell, or is not UTF-8.
    """
    if not is_named_as_manifest(path):
        return False
    if os.path.exists(path) and not os.path.isfile(path):
        return False
    try:
        first = next(read_manifest(path), None)
        problem = first.problem if first else None
        holds_something_else = problem is not None and problem.failure is Failure.NOT_A_CUT
    except NotAList:
        holds_something_else = True
    return not holds_something_else or mentions(path, b"storage_key")


def _is_dead_link_to_data(path: str) -> bool:
    """Returns whether a link leads nowhere, and by its name to an archive, a manifest or a folder, such as "v1.0"."""
    may_be_data = path.endswith(ARCHIVE_SUFFIX) or is_named_as_manifest(path) or not _FILE_EXTENSION.search(path)
    return may_be_data and os.path.islink(path) and not os.path.exists(path)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """Returns whether an entry is a folder, or a link to one. A link that cannot be followed is not."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def _label_for(manifest: str, top: str) -> str:
    """Returns a plain name for a manifest under ``top``, such as ``train_cuts`` for ``train/cuts.jsonl.gz``."""
    stem = without_ending(os.path.relpath(manifest, top))
    ending = os.fsencode(stem)[-_LONGEST_LABEL:].decode(errors="ignore")
    return re.sub(r"[^\w.+-]|^[.-]", "_", ending)
