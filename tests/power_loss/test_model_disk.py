"""The other tests here prove nothing unless the model really loses what was not synced."""

import os

from ..support.disk import SECTOR, Loss


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def files_after(disk, root, loss, seed=0):
    disk.lose_power(disk.moments[-1], loss, seed)
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_bytes_need_a_sync_of_their_file_and_names_of_their_folder(disk, root):
    with disk.watching():
        (root / "both").write_bytes(b"1")
        (root / "only-name").write_bytes(b"2")
        sync(root / "both")
        sync(root)
        (root / "new").mkdir()
        (root / "new/only-bytes").write_bytes(b"3")
        sync(root / "new/only-bytes")
        sync(root / "new")
    assert files_after(disk, root, Loss.EVERYTHING) == {"both": b"1", "only-name": b""}
    assert files_after(disk, root, Loss.BYTES) == {"both": b"1", "only-name": b"", "new/only-bytes": b"3"}


def test_a_rename_needs_a_sync_of_its_folder(disk, root):
    with disk.watching():
        for name in ("old", "new"):
            (root / name).write_text(name)
            sync(root / name)
        sync(root)
        os.replace(root / "new", root / "old")
    assert files_after(disk, root, Loss.EVERYTHING) == {"old": b"old", "new": b"new"}
    assert files_after(disk, root, Loss.BYTES) == {"old": b"new"}


def test_only_the_unsynced_tail_is_spoiled(disk, root):
    head, tail = b"h" * 100, b"t" * (3 * SECTOR - 100)
    with disk.watching():
        (root / "a").write_bytes(head)
        sync(root / "a")
        sync(root)
        (root / "a").write_bytes(head + tail)

    def tails(loss):
        found = {files_after(disk, root, loss, seed)["a"] for seed in range(20)}
        assert all(each.startswith(head) for each in found)
        return {each[len(head) :] for each in found}

    assert len(tails(Loss.TORN)) > 10 and all(map(tail.startswith, tails(Loss.TORN)))
    kept = [0, SECTOR - 100, 2 * SECTOR - 100]
    assert tails(Loss.ZEROED) == {tail[:count].ljust(len(tail), b"\0") for count in kept}
    assert sorted(each.count(0) for each in tails(Loss.HOLE)) == [SECTOR - 100, SECTOR, SECTOR]


def test_a_kill_loses_nothing_and_syncs_nothing(disk, root):
    with disk.watching():
        (root / "a").write_bytes(b"1")
        (root / "b").write_bytes(b"2")
    disk.kill(disk.moments[-1])
    assert (root / "a").read_bytes() == b"1"
    with disk.watching():
        sync(root / "b")
    assert files_after(disk, root, Loss.BYTES) == {"a": b"", "b": b"2"}
