"""An old, copied, shared or missing journal may cost time, and never data."""

import errno
import fcntl
import os
import shutil
import socket
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from lhotse import CutSet
from lhotse.features.io import NumpyFilesWriter, close_cached_file_handles
from lhotse.utils import fastcopy

from lhotse_chunkstore import MigrationError, migrate
from lhotse_chunkstore.archive.format import parse_key
from lhotse_chunkstore.codec.chunks import make_chunk

from ..archive.forgery import descriptor, forge
from ..commands.migrate.folders import stored_arrays
from ..support.archives import damage, flip
from ..support.cuts import feature_cuts
from ..support.data import assert_same_bits, logmel
from ..support.manifests import assert_migrated, cli, lines, save
from .golden.make import ARRAYS, make_sources

JOURNAL = ".migration.sqlite"


class Interrupting(ThreadPoolExecutor):
    """Calls ``action`` before its third task, when the first has been recorded."""

    def __init__(self, action):
        super().__init__(1)
        self.action, self.tasks = action, []

    def submit(self, *call):
        if len(self.tasks) == 2:
            self.tasks[-1].result()
            self.action()
        self.tasks.append(super().submit(*call))
        return self.tasks[-1]


@pytest.fixture
def parts(tmp_path, tune):
    """Two manifests whose sources have the same keys."""
    tune(task_arrays=4, lock_handover_seconds=0)
    train, dev = (
        feature_cuts(tmp_path / name / "f", "numpy_files", [30] * 20, seed=len(name) * 50) for name in ("train", "dev")
    )
    save(tmp_path / "in.jsonl", train)
    save(tmp_path / "dev.jsonl", dev)
    return train, dev


def migrate_dev(tmp_path):
    return migrate(tmp_path / "dev.jsonl", tmp_path / "dev_out.jsonl", tmp_path / "new", progress=False)


def test_an_older_journal_loses_nothing_and_stores_nothing_twice(tmp_path, run, parts):
    with Interrupting(lambda: shutil.copy(tmp_path / "new" / JOURNAL, tmp_path / "older")) as executor:
        run(executor=executor)
    os.replace(tmp_path / "older", tmp_path / "new" / JOURNAL)
    migrate_dev(tmp_path)
    assert_migrated(parts[0], tmp_path / "out.jsonl")
    assert (run().reused, stored_arrays(tmp_path)) == (20, 40)
    assert_migrated(parts[0], tmp_path / "out.jsonl")


@pytest.fixture(params=["absent", "local to each host"])
def no_locks(request, monkeypatch):
    def flock(*_):
        if request.param == "absent":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.slow
def test_two_runs_share_a_folder_without_locks(tmp_path, run, parts, no_locks):
    with Interrupting(lambda: migrate_dev(tmp_path)) as executor:
        run(executor=executor)
    for _ in range(2):
        assert_migrated(parts[0], tmp_path / "out.jsonl")
        assert_migrated(parts[1], tmp_path / "dev_out.jsonl")
        assert (run().reused, migrate_dev(tmp_path).reused, stored_arrays(tmp_path)) == (20, 20, 40)


def test_without_locks_another_runs_record_in_progress_is_left(tmp_path, run, parts, no_locks):
    def second_run():
        (archive,) = (tmp_path / "new").glob("*.lcs")
        size = archive.stat().st_size
        with open(archive, "ab") as file:
            file.write(b"\xf5REC\x01")
        migrate_dev(tmp_path)
        assert archive.stat().st_size == size + 5
        os.truncate(archive, size)

    with Interrupting(second_run) as executor:
        assert run(executor=executor).copied == 20


@pytest.mark.parametrize(("host", "age", "status"), [("this", 0, 0), ("another", 0, 3), ("another", 7200, 0)])
def test_an_unfinished_record_is_dropped_once_its_run_is_known_to_be_dead(
    tmp_path, run, parts, monkeypatch, host, age, status
):
    with monkeypatch.context() as patch, pytest.raises(MigrationError), Interrupting(lambda: 1 / 0) as executor:
        if host == "another":
            patch.setattr(socket, "gethostname", lambda: "elsewhere")
        run(executor=executor)
    (archive,) = (tmp_path / "new").glob("*.lcs")
    with open(archive, "ab") as file:
        file.write(b"\xf5REC\x01")
    os.utime(archive, (time.time() - age,) * 2)
    assert run().reused == 8
    cli("verify", tmp_path / "new", status=status)


@pytest.mark.parametrize("source", ["lilcom_chunky", "chunkstore"])
def test_an_archive_that_was_cut_short_keeps_its_whole_records_in_use(tmp_path, run, source):
    cuts = feature_cuts(tmp_path / "old", source, [30] * 10)
    run(cuts)
    features = CutSet.from_file(tmp_path / "out.jsonl")[6].features
    os.truncate(features.storage_path, size := parse_key(features.storage_key).offset + 99)
    assert run(dry_run=True).copied == run().copied == 4
    assert os.path.getsize(features.storage_path) == size
    (tmp_path / "new" / JOURNAL).unlink()
    assert run().copied == 0
    assert_migrated(cuts, tmp_path / "out.jsonl")


def test_a_journal_from_another_folder_offers_nothing(tmp_path, run, parts):
    migrate(tmp_path / "in.jsonl", tmp_path / "first.jsonl", tmp_path / "first", progress=False)
    migrate_dev(tmp_path)
    shutil.copy(tmp_path / "first" / JOURNAL, tmp_path / "new")
    shutil.copy(
        next((tmp_path / "new").glob("*.lcs")), tmp_path / "new" / next((tmp_path / "first").glob("*.lcs")).name
    )
    assert run().copied == 20
    assert_migrated(parts[0], tmp_path / "out.jsonl")


@pytest.mark.parametrize("jobs", [1, 2])
def test_running_again_repairs_only_the_damaged_arrays(tmp_path, run, parts, jobs):
    run()
    before = [line["features"] for line in lines(tmp_path / "out.jsonl")]
    damage(before[3]["storage_path"], before[3]["storage_key"])
    flip(before[9]["storage_path"], parse_key(before[9]["storage_key"]).offset + 9)
    report = run(jobs=jobs)
    after = [line["features"] for line in lines(tmp_path / "out.jsonl")]
    assert [i for i in range(20) if before[i] != after[i]] == [3, 9] and "2 arrays were copied again" in report.notes[0]
    assert (report.copied, report.reused, run().copied) == (2, 18, 0)
    assert_migrated(parts[0], tmp_path / "out.jsonl")


def test_a_damaged_copy_of_a_vanished_source_is_an_error(tmp_path, run, parts):
    run()
    features = lines(tmp_path / "out.jsonl")[3]["features"]
    damage(features["storage_path"], features["storage_key"])
    shutil.rmtree(tmp_path / "train")
    with pytest.raises(MigrationError, match="line 4.*is damaged or cannot be checked, and its source is lost"):
        run()
    assert run(skip_errors=True).skipped == 1 and len(lines(tmp_path / "out.jsonl")) == 19


@pytest.mark.parametrize(
    "change",
    [
        {"num_features": 40},
        {"type": "whisper-fbank"},
        {"frame_shift": 0.02},
        {"sampling_rate": 8000},
        {"start": 0.001},
        {"recording_id": "x"},
    ],
)
@pytest.mark.parametrize("second_reference", [False, True])
def test_a_vanished_source_must_be_described_as_before(tmp_path, run, change, second_reference):
    (cut,) = feature_cuts(tmp_path / "old", "lilcom_chunky", [30])
    run([cut])
    os.remove(cut.features.storage_path)
    other = fastcopy(cut, id="other", features=fastcopy(cut.features, **change))
    with pytest.raises(MigrationError, match="old.lca: No such file.*describes another"):
        run([cut] * second_reference + [other])
    assert run([fastcopy(cut, features=fastcopy(cut.features, start=0.0)).truncate(duration=0.1)]).reused == 1


def test_a_temporal_arrays_timing_is_part_of_its_description(tmp_path, run):
    (cut,) = feature_cuts(tmp_path / "f", "lilcom_chunky", [30])
    with NumpyFilesWriter(tmp_path / "tokens") as writer:
        cut.tokens = writer.store_array("tokens", np.arange(30), frame_shift=0.01, temporal_dim=0)
    run([cut])
    shutil.rmtree(tmp_path / "tokens")
    assert run().reused == 2
    cut.tokens.frame_shift = 0.02
    with pytest.raises(MigrationError, match="describes another"):
        run([cut])


def link(kind, top, part):
    """Makes ``top["group/key"]`` lead to ``part["values"]``."""
    with h5py.File(top, "w") as file:
        if kind == "external":
            file["group/key"] = h5py.ExternalLink(part.name, "/values")
        elif kind == "soft, then a linked group":
            file["elsewhere"] = h5py.ExternalLink(str(part), "/")
            file["group/key"] = h5py.SoftLink("/elsewhere/values")
        elif kind == "chain":
            link("external", top.with_name("middle.h5"), part)
            file["group"] = h5py.ExternalLink("middle.h5", "/group")
        else:
            layout = h5py.VirtualLayout((30, 80), "f4")
            layout[:] = h5py.VirtualSource(part.name, "values", (30, 80))
            file.create_virtual_dataset("group/key", layout)


@pytest.mark.parametrize("kind", ["external", "soft, then a linked group", "chain", "virtual"])
def test_a_change_behind_an_hdf5_link_is_a_change(tmp_path, run, kind):
    (cut,) = feature_cuts(tmp_path / "top", "numpy_hdf5", [30])
    close_cached_file_handles()
    link(kind, tmp_path / "top.h5", tmp_path / "part.h5")
    cut.features.storage_key = "group/key"
    for seed in (1, 2):
        with h5py.File(tmp_path / "part.h5", "w") as file:
            file["values"] = logmel(30, seed=seed)
        assert run([cut], dry_run=True).copied == run().copied == 1 and run(dry_run=True).copied == 0
        assert_same_bits(CutSet.from_file(tmp_path / "out.jsonl")[0].load_features(), logmel(30, seed=seed))
    os.remove(tmp_path / "part.h5")
    assert "gone" in run().notes[0]
    assert_same_bits(CutSet.from_file(tmp_path / "out.jsonl")[0].load_features(), logmel(30, seed=2))


def test_a_source_from_a_later_release_is_not_skipped_as_damage(tmp_path, run, parts):
    (later,) = feature_cuts(tmp_path / "later", "chunkstore", [1])
    later.features.storage_key = forge(later.features.storage_path, descriptor((1, 80), 1), [make_chunk(77, b"")], 1)
    with pytest.raises(MigrationError, match="later.lcs.*Upgrade lhotse-chunkstore"):
        run([*parts[0], later], skip_errors=True)


def test_a_second_user_can_work_in_the_folder(tmp_path, run, parts, monkeypatch):
    before = os.umask(0o002)
    try:
        run()
        made = [tmp_path / "out.jsonl", *(tmp_path / "new").iterdir()]
        assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o664}
        (tmp_path / "new" / JOURNAL).chmod(0o444)  # as the first release's is, to anyone but its owner
        monkeypatch.setattr(
            os, "access", lambda path, _: bool(os.stat(path).st_mode & 0o200)
        )  # root may write anything
        assert run().reused == 20
        assert stat.S_IMODE((tmp_path / "new" / JOURNAL).stat().st_mode) == 0o664
    finally:
        os.umask(before)


@pytest.mark.parametrize("golden", sorted(Path(__file__).parent.glob("golden/journal-*")), ids=lambda path: path.name)
@pytest.mark.parametrize("sources", ["there", "gone", "gone, and another shape"])
def test_a_released_journal_still_gives_its_reuse(tmp_path, run, golden, sources):
    manifest = make_sources(tmp_path)
    shutil.copytree(golden, tmp_path / "new")
    journal = sqlite3.connect(tmp_path / "new" / JOURNAL, isolation_level=None)
    journal.execute("UPDATE sources SET path = ?", [os.path.realpath(tmp_path / "old")])
    journal.close()
    if sources != "there":
        shutil.rmtree(tmp_path / "old")
    if sources == "gone, and another shape":
        manifest.write_text(manifest.read_text().replace('"num_features": 8', '"num_features": 9', 1))
    report = run(skip_errors=True)
    kept = ARRAYS[sources == "gone, and another shape" :]
    assert (report.copied, report.reused, stored_arrays(tmp_path)) == (0, len(kept), 3)
    for cut, array in zip(CutSet.from_file(tmp_path / "out.jsonl"), kept, strict=True):
        assert_same_bits(cut.load_features(), array)
