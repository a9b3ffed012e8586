"""May this file be replaced? Only if it is empty, would be the same, or is what this job wrote from this input.

Writes a manifest, which appears under its name only when it is complete.
"""

import contextlib
import filecmp
import gzip
import json
import os
import secrets
import stat
import sys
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


class OutputGuard:
    """Watches over one file that a command writes.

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
        """Call it before the work, so that a slip is not found only days later."""
        with contextlib.suppress(ManifestError):  # what cannot be read is not what would be written
            if self._is_free() or (os.path.isfile(self.path) and could_be_the_same()):
                return
        raise self._refusal()

    def accept(self, new_file: str) -> None:
        """Raises unless the finished ``new_file`` may take the name. Otherwise it notes its origin on it."""
        if not (self._is_free() or (os.path.isfile(self.path) and filecmp.cmp(new_file, self.path, shallow=False))):
            raise self._refusal()
        self.content = _digest_of(new_file)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.setxattr(new_file, _ORIGIN, self._signature(self.content))

    def _is_free(self) -> bool:
        """Whether it can be replaced by anything."""
        if self._overwrite or not os.path.exists(self.path):
            return True
        if not os.path.isfile(self.path):
            return False
        with contextlib.suppress(ManifestError, OSError):
            if _is_empty(self.path):
                return True
        with contextlib.suppress(OSError):
            if self._origin is not None:
                content = _digest_of(self.path)
                if self._is_in_journal(content):
                    return True
                return sys.platform == "linux" and os.getxattr(self.path, _ORIGIN) == self._signature(content)
        return False

    def _signature(self, content: str) -> bytes:
        return digest([self._origin, content]).encode()

    def _refusal(self) -> ManifestError:
        return ManifestError(
            f"{self.path}: it exists, and is neither what this command would write nor what it wrote earlier from this "
            "input. Check the order of the arguments. Choose another name, or give --overwrite to replace it."
        )


def could_come_from(
    output: str, source: Iterable[Entry], may_lack_some: bool, could_become: Callable[[Entry, Entry], bool]
) -> bool:
    """Whether the manifest has the ids of ``source`` in their order, each in an entry that its own could become."""
    remaining = iter(source)
    for new in read_manifest(output):
        for old in remaining:
            if old.label == new.label and could_become(old, new):
                break
            if not may_lack_some:
                return False
        else:
            return False
    return may_lack_some or next(remaining, None) is None


def _is_empty(path: str) -> bool:
    return not os.path.getsize(path) or (format_of(path) is not None and next(read_manifest(path), None) is None)


def _digest_of(path: str) -> str:
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def file_identity(path: str) -> tuple[int, int] | str:
    """The same for every name of a file: its device and inode, or its real path if it does not exist yet."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def check_outputs(outputs: Iterable[str], inputs: Iterable[str]) -> None:
    """Fails, before any work is done, unless each output is a manifest's name, and no input or other output."""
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


@contextlib.contextmanager
def _restated(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ManifestError(
            f"{path}: cannot write it: {error.strerror or error}. Check its folder and the free space."
        ) from error


@contextlib.contextmanager
def replacing(path: str, guard: OutputGuard | None = None) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that writes. The file takes its name if the block ends without an error, and ``guard`` allows.

    It keeps the permissions of the file that it replaces. Only a job's own bookkeeping goes without a guard.
    """
    target = os.path.realpath(path)
    short_name = os.path.basename(target)[:50]  # at 4 bytes per character, the whole stays within a name's 255
    partial = os.path.join(os.path.dirname(target), f".{short_name}.{secrets.token_hex(4)}.partial")

    def write(data: bytes) -> None:
        with _restated(path):
            stream.write(data)

    with _restated(path):
        make_folders_for(target)
        file = open(partial, "xb")  # noqa: SIM115
    stream: IO[bytes] | gzip.GzipFile = file
    try:
        if path.lower().endswith(".gz"):
            stream = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)  # gzip's own default level
        yield write
        with _restated(path):
            if stream is not file:
                stream.close()
            file.flush()
            if guard:
                guard.accept(partial)
            _take_permissions(file.fileno(), target)
            os.fsync(file.fileno())
            for name in (path, target):
                with contextlib.suppress(FileNotFoundError):
                    os.remove(name + ".idx")  # Lhotse 2 would trust this index of the old content
            os.replace(partial, target)
            sync_folder(target)
    finally:
        for close in (stream.close, file.close, lambda: os.remove(partial)):
            with contextlib.suppress(OSError, ValueError):
                close()


def _take_permissions(descriptor: int, earlier: str) -> None:
    with contextlib.suppress(OSError):  # there is no earlier file, or the filesystem has no permissions
        status = os.stat(earlier)
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
        os.fchown(descriptor, -1, status.st_gid)


class _Empty(Exception):
    """Leaves the block that would put the file under its name."""


@contextlib.contextmanager
def write_manifest(output: OutputGuard, unless_empty: bool = False) -> Iterator[Callable[[Item], None]]:
    """Gives a function that adds one item, in the format that the name says."""
    path = output.path
    form, count = checked_format(path), 0

    def add(item: Item) -> None:
        nonlocal count
        if form == "yaml":
            try:
                text = _as_yaml(item)
            except UnicodeError as error:
                raise ManifestError(
                    f"{path}: cut {item.get('id')!r} cannot be written as YAML ({error}). Name a .jsonl output."
                ) from None
        else:
            try:
                text = json.dumps(item, ensure_ascii=False)
            except (TypeError, ValueError) as error:
                raise ManifestError(
                    f"{path}: cut {item.get('id')!r} cannot be written as JSON ({error}). Name a .yaml output."
                ) from None
            if form == "jsonl":
                text += "\n"
            else:
                text = (",\n" if count else "[\n") + text
        write(text.encode(errors="backslashreplace"))  # half a surrogate pair becomes its JSON escape again
        count += 1

    with contextlib.suppress(_Empty), replacing(path, output) as write:
        yield add
        if unless_empty and not count:
            raise _Empty
        if form != "jsonl" and not count:
            write(b"[]\n")
        elif form == "json":
            write(b"\n]\n")


def _as_yaml(item: Item) -> str:
    import yaml

    class Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
        def ignore_aliases(self, data: object) -> bool:
            return True  # items are dumped one by one, and their anchors would clash

    return str(yaml.dump([item], Dumper=Dumper, allow_unicode=True, sort_keys=False))
