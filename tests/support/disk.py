"""A model of the disk under one folder, which can show what a power loss at any step of a job might leave.

It promises only what POSIX does. ``os.fsync`` of a file keeps its bytes, and ``os.fsync`` of a folder keeps the names
in it. Anything else may survive or not. It sees the calls that this process makes through ``os``, and so not SQLite's.
"""

import contextlib
import enum
import os
import random
import shutil
import threading
from typing import NamedTuple

import pytest

from lhotse_chunkstore import close_handles

#: A moment is noted before and after each of these calls. What a file object wrote is seen at the next one.
STEPS = ["open", "mkdir", "write", "pwrite", "ftruncate", "rename", "replace", "remove", "unlink", "fsync"]
#: A drive writes this many bytes, or none of them.
SECTOR = 512
ROOT_NODE = 0


class Loss(enum.Enum):
    """What becomes of the changes that were not synced."""

    #: New bytes, new names, renames and removals are all undone.
    EVERYTHING = enum.auto()
    #: Names are up to date, and files are as they were last synced.
    BYTES = enum.auto()
    #: Each name is old or new, and each file's new bytes are cut anywhere.
    TORN = enum.auto()
    #: Names and sizes are up to date, and the new bytes are zeros from some sector on.
    ZEROED = enum.auto()
    #: Names and sizes are up to date, and the new bytes of one sector are zeros: writes land in any order.
    HOLE = enum.auto()


every_loss = pytest.mark.parametrize("loss", Loss, ids=lambda loss: loss.name.lower())


class Moment(NamedTuple):
    """Both map the number of a node to its content: a file's bytes, or a folder's ``{name: node}``."""

    #: What programs see.
    visible: dict
    #: What the last sync of each node kept. A node that was never synced is absent.
    synced: dict


class Disk:
    """What ``root`` holds at first counts as synced."""

    def __init__(self, root):
        root.mkdir(exist_ok=True)
        self._root = root
        self._nodes = {}  # by inode
        self._held = contextlib.ExitStack()
        self._next_node = ROOT_NODE
        self._lock = threading.RLock()
        self._looking = False
        self.sync_everything()

    def sync_everything(self):
        """Also forgets the moments so far."""
        self._synced = self._look()
        #: Each different state that a watched job went through, in order.
        self.moments = [Moment(self._synced, self._synced)]

    def close(self):
        self._held.close()

    @contextlib.contextmanager
    def watching(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in STEPS:
                patch.setattr(os, name, self._watched(name, getattr(os, name)))
            yield
        self.now()

    def now(self):
        """The position of the present in ``moments``."""
        with self._lock:
            moment = Moment(self._look(), self._synced)
            if moment != self.moments[-1]:
                self.moments.append(moment)
            return len(self.moments) - 1

    def lose_power(self, moment, loss, seed):
        """Leaves the folder as the machine could find it after a power loss at ``moment``."""
        rng = random.Random(seed)

        def survivor(node):
            visible, synced = moment.visible.get(node), moment.synced.get(node)
            if visible is None:
                return synced or b""  # its name was removed or replaced, and that was undone
            if isinstance(visible, dict):
                return _surviving_names(visible, synced or {}, loss, rng)
            return _surviving_bytes(visible, synced or b"", loss, rng)

        self._rebuild(survivor)

    def kill(self, moment):
        """Goes back to ``moment`` as if the job had been killed then. What was not synced still is not."""
        self._rebuild(moment.visible.get)
        self._synced = moment.synced
        self.moments = [moment]

    def put_back(self, path, moment):
        """Gives a file the bytes that it had at ``moment``, or removes it if it had none. For others' files."""
        content = moment.visible[ROOT_NODE]
        for name in path.relative_to(self._root).parts:
            content = moment.visible.get((content or {}).get(name))
        path.unlink(missing_ok=True)
        if content is not None and path.parent.exists():
            path.write_bytes(content)

    def _watched(self, name, call):
        def watched(*arguments, **options):
            with self._lock:
                if self._looking:
                    return call(*arguments, **options)
                self.now()
                result = call(*arguments, **options)
                if name == "fsync":
                    self._note_sync(*arguments)
                self.now()
                return result

        return watched

    def _note_sync(self, descriptor):
        node, visible = self._nodes.get(os.fstat(descriptor).st_ino), self.moments[-1].visible
        if node in visible:
            self._synced = {**self._synced, node: visible[node]}

    def _look(self):
        """The content of every node that has a name now."""
        contents = {}

        def visit(path):
            node = self._node_at(path)
            if path.is_dir():
                contents[node] = {child.name: visit(child) for child in sorted(path.iterdir())}
            else:
                contents[node] = path.read_bytes()
            return node

        self._looking = True
        try:
            visit(self._root)
        finally:
            self._looking = False
        return contents

    def _node_at(self, path):
        inode = path.stat().st_ino
        if inode not in self._nodes:
            self._nodes[inode] = self._next_node
            self._next_node += 1
            self._hold(path)
        return self._nodes[inode]

    def _hold(self, path):
        """While a file is open, no later one can get its inode."""
        self._held.callback(os.close, os.open(path, os.O_RDONLY))

    def _rebuild(self, content_of):
        def build(path, node):
            content = content_of(node)
            if isinstance(content, dict):
                path.mkdir()
                for name, child in content.items():
                    build(path / name, child)
            else:
                path.write_bytes(content)
            self._nodes[path.stat().st_ino] = node
            self._hold(path)

        close_handles()
        self._held.close()
        self._nodes.clear()
        shutil.rmtree(self._root)
        build(self._root, ROOT_NODE)


def _surviving_names(visible, synced, loss, rng):
    if loss is Loss.EVERYTHING:
        return synced
    if loss is not Loss.TORN:
        return visible
    chosen = {name: rng.choice([visible, synced]).get(name) for name in sorted({*visible, *synced})}
    return {name: node for name, node in chosen.items() if node is not None}


def _surviving_bytes(visible, synced, loss, rng):
    if loss in (Loss.EVERYTHING, Loss.BYTES) or visible == synced:
        return synced
    # A file that was cut or overwritten since its sync is new from the first byte that differs.
    shorter = min(len(visible), len(synced))
    old_end = next((i for i in range(shorter) if visible[i] != synced[i]), shorter)
    if loss is Loss.TORN:
        return visible[: rng.randint(old_end, len(visible))]
    if old_end == len(visible):
        return visible
    sector = rng.randrange(old_end, len(visible)) // SECTOR
    start = max(old_end, sector * SECTOR)
    stop = len(visible) if loss is Loss.ZEROED else min(len(visible), (sector + 1) * SECTOR)
    return visible[:start] + bytes(stop - start) + visible[stop:]
