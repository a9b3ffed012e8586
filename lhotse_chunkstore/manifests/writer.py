"""Writes a manifest, or another output of a command, so that no slip or crash loses the file that was there.

1. Before the work, ``check_outputs`` refuses an output that is an input, and its ``OutputGuard`` a file that may not be
   replaced. A file may be if it is empty, would be the same, or is what this job wrote from this input.
2. ``write_manifest``, or ``replacing`` for other content, writes to a partial file in the same folder.
3. When that is complete, the guard decides again, and the file is synced and takes its name.
"""

import contextlib
import filecmp
import gzip
import json
import os
import re
import secrets
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import xxhash

from ..errors import ManifestError
from ..storage.local import make_folders_for, sync_folder
from .formats import checked_format, format_of
from .items import Entry, Item, digest
from .reader import read_manifest

#: The extended attribute in which a file says which job wrote it. Without one, as on some filesystems, it cannot tell.
_ORIGIN = "user.chunkstore.origin"
#: The characters of its name that a partial file takes over. At 4 bytes each, the whole stays within a name's 255.
_SHORT_NAME = 50
_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{8}\.partial", re.DOTALL)
_JSON = json.JSONEncoder(ensure_ascii=False)


class OutputGuard:
    """The judge of whether one file that a command writes may replace the file that is there.

    ``origin`` is plain data that names the job and its input, or None if nothing may be replaced on those grounds.
    ``is_in_journal`` is given the digest of the file that is there, and says whether the job's journal knows of it.
    """

    def __init__(
        self, path: str, origin: object, overwrite: bool, is_in_journal: Callable[[str], bool] = lambda content: False
    ) -> None:
        self.path = path
        #: The digest of the new file, once it has been accepted.
        self.content = ""
        self._origin, self._overwrite, self._is_in_journal = origin, overwrite, is_in_journal

    def check_before(self, could_be_the_same: Callable[[], bool]) -> None:
        """Raises ManifestError if the file is sure to be refused in the end.

        Call it before the work, so that a slip is not found only days later.
        """
        with contextlib.suppress(ManifestError):  # what cannot be read is not what would be written
            if self._is_free() or (os.path.isfile(self.path) and could_be_the_same()):
                return
        raise self._refusal()

    def accept(self, new_file: str) -> None:
        """Raises ManifestError unless the finished ``new_file`` may take the name, and notes its origin on it."""
        if not (self._is_free() or self._is_the_same_as(new_file)):
            raise self._refusal()
        self.content = digest_of_file(new_file)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.setxattr(new_file, _ORIGIN, self._signature(self.content))

    def _is_free(self) -> bool:
        """Returns whether the file may be replaced, whatever the new one holds."""
        if self._overwrite or not os.path.exists(self.path):
            return True
        if not os.path.isfile(self.path):
            return False
        with contextlib.suppress(ManifestError, OSError):
            if _is_empty(self.path):
                return True
        return self._origin is not None and self._is_own_output()

    def _is_own_output(self) -> bool:
        """Returns whether the journal, or the file's own note, says that this job wrote it from this input."""
        with contextlib.suppress(OSError):
            content = digest_of_file(self.path)
            if self._is_in_journal(content):
                return True
            return sys.platform == "linux" and os.getxattr(self.path, _ORIGIN) == self._signature(content)
        return False

    def _is_the_same_as(self, new_file: str) -> bool:
        return os.path.isfile(self.path) and filecmp.cmp(new_file, self.path, shallow=False)

    def _signature(self, content: str) -> bytes:
        return digest([self._origin, content]).encode()

    def _refusal(self) -> ManifestError:
        return ManifestError(
            f"{self.path}: it exists, and is neither what this command would write nor what it wrote earlier from this "
            "input. Check the order of the arguments. Choose another name, or give --overwrite to replace it."
        )


def check_outputs(outputs: Iterable[str], inputs: Iterable[str]) -> None:
    """Checks, before any work is done, that each output has a manifest's name, and is no input or other output."""
    taken = {file_identity(path): path for path in inputs}
    for path in outputs:
        checked_format(path)
        if os.path.isdir(path):
            raise ManifestError(f"{path}: it is a folder. Name a file for the output.")
        identity = file_identity(path)
        if identity in taken:
            raise ManifestError(
                f"{path}: writing it would overwrite {taken[identity]}. Choose another name for the output."
            )
        taken[identity] = path


def could_come_from(
    output: str, inputs: Iterable[Entry], may_lack_some: bool, could_become: Callable[[Entry, Entry], bool]
) -> bool:
    """Returns whether the manifest at ``output`` could be what a command makes of ``inputs``.

    It must have their ids in their order, each in an entry that the input's ``could_become``.
    """
    remaining = iter(inputs)
    for new in read_manifest(output):
        for old in remaining:
            if old.label == new.label and could_become(old, new):
                break
            if not may_lack_some:
                return False
        else:
            return False
    return may_lack_some or next(remaining, None) is None


def file_identity(path: str) -> tuple[int, int] | str:
    """Returns what all names of a file share: its device and inode, or its real path if it does not exist yet."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def item_text(item: Item, path: str, form: str) -> bytes:
    """Returns an item as it stands in the manifest at ``path``, whose format is ``form``."""
    text = _as_yaml(item, path) if form == "yaml" else _as_json(item, path)
    return text.encode(errors="backslashreplace")  # half a surrogate pair becomes its JSON escape again


@contextlib.contextmanager
def write_manifest(output: OutputGuard, unless_empty: bool = False) -> Iterator[Callable[[Item], None]]:
    """Gives a function that adds one item to a new manifest, in the format that its name says.

    With ``unless_empty``, a manifest that gets no item is not written, and an earlier one stays.
    """
    form = checked_format(output.path)
    with write_texts(output, unless_empty) as add:
        yield lambda item: add([item_text(item, output.path, form)])


@contextlib.contextmanager
def write_texts(output: OutputGuard, unless_empty: bool) -> Iterator[Callable[[list[bytes]], None]]:
    """Does what ``write_manifest`` does, with a function that adds the ``item_text`` of any number of items."""
    path = output.path
    form, count = checked_format(path), 0

    def add(texts: list[bytes]) -> None:
        nonlocal count
        if not texts:
            return
        if form == "yaml":
            write(b"".join(texts))
        elif form == "jsonl":
            write(b"\n".join(texts) + b"\n")
        else:
            write((b",\n" if count else b"[\n") + b",\n".join(texts))
        count += len(texts)

    with contextlib.suppress(_NothingWritten), replacing(path, output) as write:
        yield add
        if unless_empty and not count:
            raise _NothingWritten
        if form != "jsonl" and not count:
            write(b"[]\n")
        elif form == "json":
            write(b"\n]\n")


@contextlib.contextmanager
def replacing(path: str, guard: OutputGuard | None = None) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that writes bytes to a new file, gzipped if the name says so.

    The file takes its name if the block ends without an error, and ``guard`` allows. It keeps the permissions of the
    file that it replaces. Only a job's own bookkeeping goes without a guard.
    """
    real_path = os.path.realpath(path)
    short_name = os.path.basename(real_path)[:_SHORT_NAME]
    partial = os.path.join(os.path.dirname(real_path), f".{short_name}.{secrets.token_hex(4)}.partial")

    def write(data: bytes) -> None:
        with _as_write_error(path):
            stream.write(data)

    with _as_write_error(path):
        make_folders_for(real_path)
        file = open(partial, "xb")  # noqa: SIM115
    stream: IO[bytes] | gzip.GzipFile = file
    try:
        if path.lower().endswith(".gz"):
            stream = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)  # gzip's own default level
        yield write
        with _as_write_error(path):
            if stream is not file:
                stream.close()
            file.flush()
            if guard:
                guard.accept(partial)
            _take_permissions(file.fileno(), real_path)
            os.fsync(file.fileno())
            remove_index(path)
            remove_index(real_path)
            os.replace(partial, real_path)
            sync_folder(real_path)
    finally:
        for close in (stream.close, file.close, lambda: os.remove(partial)):
            with contextlib.suppress(OSError, ValueError):
                close()


def remove_index(manifest: str) -> None:
    """Removes Lhotse 2's index of a manifest that is about to change. Lhotse would trust it, and can build another."""
    with contextlib.suppress(FileNotFoundError):
        os.remove(manifest + ".idx")


def remove_partial_files(real_paths: Iterable[str]) -> None:
    """Removes what killed runs left of these outputs. A run that is still writing one fails, and replaces nothing."""
    short_names = defaultdict(set)
    for folder, name in map(os.path.split, real_paths):
        short_names[folder].add(name[:_SHORT_NAME])
    for folder, names in short_names.items():
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if (found := _PARTIAL.fullmatch(entry.name)) and found[1] in names:
                    os.remove(entry.path)


class _NothingWritten(Exception):
    """The exception that leaves ``replacing`` early, so that an empty manifest does not take its name."""


def _as_json(item: Item, path: str) -> str:
    try:
        return _JSON.encode(item)
    except (TypeError, ValueError) as error:
        raise ManifestError(
            f"{path}: cut {item.get('id')!r} cannot be written as JSON ({error}). Name a .yaml output."
        ) from None


def _as_yaml(item: Item, path: str) -> str:
    import yaml

    class Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
        def ignore_aliases(self, data: object) -> bool:
            return True  # items are dumped one by one, and their anchors would clash

    try:
        return str(yaml.dump([item], Dumper=Dumper, allow_unicode=True, sort_keys=False))
    except UnicodeError as error:
        raise ManifestError(
            f"{path}: cut {item.get('id')!r} cannot be written as YAML ({error}). Name a .jsonl output."
        ) from None


@contextlib.contextmanager
def _as_write_error(path: str) -> Iterator[None]:
    """Turns an OSError in the block into a ManifestError that names the output."""
    try:
        yield
    except OSError as error:
        raise ManifestError(
            f"{path}: cannot write it: {error.strerror or error}. Check its folder and the free space."
        ) from error


def _take_permissions(descriptor: int, earlier: str) -> None:
    with contextlib.suppress(OSError):  # there is no earlier file, or the filesystem has no permissions
        status = os.stat(earlier)
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
        os.fchown(descriptor, -1, status.st_gid)


def _is_empty(path: str) -> bool:
    if os.path.getsize(path) == 0:
        return True
    return format_of(path) is not None and next(read_manifest(path), None) is None


def digest_of_file(path: str) -> str:
    """Returns a digest of the file's bytes."""
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()
