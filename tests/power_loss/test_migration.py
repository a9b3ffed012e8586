"""After a power loss the same call finishes, and no manifest that survives refers to an array that did not."""

import time

import pytest
from lhotse import CutSet

from lhotse_chunkstore import Archive, migrate

from ..support.cuts import feature_cuts
from ..support.data import ROUNDS, assert_same_bits
from ..support.disk import Loss, every_loss
from ..support.manifests import cli, save

#: SQLite syncs these itself, out of the model's sight. So tests choose how old they are.
JOURNAL_FILES = [".migration.sqlite", ".migration.sqlite-journal"]


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """A migration that finds the lock of an unfinished one waits for it a little. Here that one is always dead."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


class Job:
    """Its sources and input are outside the disk that loses power."""

    def __init__(self, tmp_path, output, folder):
        self.cuts = [
            *feature_cuts(tmp_path / "lossy", "lilcom_chunky", [30, 50]),
            *feature_cuts(tmp_path / "exact", "numpy_files", [5, 9], seed=2),
        ]
        self.expected = [cut.load_features() for cut in self.cuts]
        self.input, self.output, self.folder = tmp_path / "in.jsonl", output, folder

    def run(self, count=4, **options):
        save(self.input, self.cuts[:count])
        return migrate(self.input, self.output, self.folder, progress=False, **options)

    def sound_cuts(self):
        """How many cuts the output has, all of which must load their sources' bits."""
        if not self.output.exists():
            return 0
        migrated = list(CutSet.from_file(self.output) or [])
        assert migrated, "the output is there, and empty"
        for cut, source, expected in zip(migrated, self.cuts, self.expected, strict=False):
            assert cut.id == source.id and cut.features.storage_type.startswith("chunkstore")
            assert_same_bits(cut.load_features(), expected)
        return len(migrated)

    def assert_finishes(self):
        # The model of the disk loses extended attributes, and with them the origin of an output for another input.
        self.run(overwrite=self.sound_cuts() == 2)
        assert self.sound_cuts() == 4
        cli("verify", self.output, "-q")

    def put_back_journal(self, disk, moment):
        for name in JOURNAL_FILES:
            disk.put_back(self.folder / name, moment)


@pytest.fixture
def job(disk, root, tmp_path):
    """The output and the archives have a folder each, so that a sync of one does not cover the other."""
    for name in ("manifests", "archives"):
        (root / name).mkdir()
    disk.sync_everything()
    return Job(tmp_path, root / "manifests/out.jsonl", root / "archives")


def migrate_twice(disk, job):
    """Migrates two cuts, then all four over that output. Returns the positions at which the calls returned."""
    with disk.watching():
        job.run(2)
        first_done = disk.now()
        job.run()
        return first_done, disk.now()


@every_loss
def test_an_output_is_whole_and_sound_and_survives_once_the_call_has_returned(disk, job, loss):
    first_done, second_done = migrate_twice(disk, job)
    for position, moment in enumerate(disk.moments):
        allowed = [0, 2] if position < first_done else [2, 4] if position < second_done else [4]
        for attempt in range(ROUNDS):
            disk.lose_power(moment, loss, seed=f"{position} {attempt}")
            assert job.sound_cuts() in allowed, position


@pytest.mark.slow
@pytest.mark.parametrize("journal", ["up to date", "old", "missing"])
def test_the_same_call_finishes(disk, job, journal):
    first_done, _ = migrate_twice(disk, job)
    start, losses = disk.moments[0], list(Loss)
    for position, moment in enumerate(disk.moments):
        old = disk.moments[first_done if position > first_done else position // 2]
        # To stay quick, the kinds of loss take turns. A long run has each kind at each moment.
        for attempt in range(ROUNDS):
            disk.lose_power(moment, losses[(position + attempt) % len(losses)], seed=f"{position} {attempt}")
            job.put_back_journal(disk, {"up to date": moment, "old": old, "missing": start}[journal])
            job.assert_finishes()


def test_records_that_a_killed_run_left_are_synced_before_an_output_refers_to_them(disk, job):
    with disk.watching():
        job.run()
    (archive,) = job.folder.glob("*.lcs")
    whole = archive.read_bytes()
    disk.kill(next(moment for moment in disk.moments if whole in moment.visible.values()))
    assert whole not in disk.moments[0].synced.values() and len(Archive(archive)) == 4
    with disk.watching():
        assert job.run().reused == 4
    for position, moment in enumerate(disk.moments):
        for loss in (Loss.EVERYTHING, Loss.BYTES):
            disk.lose_power(moment, loss, seed=position)
            assert job.sound_cuts() in ([4] if moment is disk.moments[-1] else [0, 4])


@pytest.mark.parametrize(
    ("output", "folder"),
    [("out.jsonl", "archives"), ("out.jsonl", "data/archives"), ("manifests/out.jsonl", ".")],
    ids=["storage folder beside the output", "storage folder elsewhere", "folder of the output"],
)
def test_a_finished_migration_survives_in_folders_that_it_made(disk, root, tmp_path, output, folder):
    job = Job(tmp_path, root / output, root / folder)
    with disk.watching():
        job.run()
    disk.lose_power(disk.moments[-1], Loss.EVERYTHING, seed=0)
    assert job.sound_cuts() == 4
