import os
import resource
import signal
import subprocess

import pytest
from lhotse import CutSet
from lhotse.features.io import close_cached_file_handles
from lhotse.utils import fastcopy

from lhotse_chunkstore import ManifestError, MigrationError, migrate
from lhotse_chunkstore.jobs.recovery import take_lock

from ...support.archives import damage
from ...support.cuts import feature_cuts
from ...support.interruptions import interrupt, slow_command
from ...support.manifests import assert_migrated, cli, lines, save
from ...support.processes import program
from .folders import stored_arrays


@pytest.fixture
def cuts(tmp_path):
    cuts = list(feature_cuts(tmp_path / "old", "lilcom_chunky", [60] * 40))
    save(tmp_path / "in.jsonl", cuts)
    return cuts


@pytest.mark.slow
def test_the_same_command_carries_on_after_a_kill(tmp_path, run, cuts):
    """tests/jobs/test_interruptions.py has the other ways to stop a job."""
    arguments = ["migrate", tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new", "-j", 2]
    command = slow_command("task_arrays=3")
    assert interrupt(command, arguments, lambda: stored_arrays(tmp_path) >= 14, "command", signal.SIGKILL) == -9
    assert not (tmp_path / "out.jsonl").exists()
    report = run()
    assert report.reused >= 6 and report.copied + report.reused == 40 == stored_arrays(tmp_path)
    assert_migrated(cuts, tmp_path / "out.jsonl")
    cli("verify", tmp_path / "new")
    assert not list((tmp_path / "new").glob(".migration.work*"))


@pytest.mark.slow
@pytest.mark.parametrize("room", [1000, 30_000, 120_000])
def test_a_full_disk(tmp_path, run, cuts, room):
    done = subprocess.run(
        [
            program("lhotse-chunkstore"),
            "migrate",
            tmp_path / "in.jsonl",
            tmp_path / "out.jsonl",
            tmp_path / "new",
        ],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # or the limit could cut a .pyc file off
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "run the same command again" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "out.jsonl").exists()
    assert run().reused >= (15 if room == 120_000 else 0)
    assert stored_arrays(tmp_path) == 40
    assert_migrated(cuts, tmp_path / "out.jsonl")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
@pytest.mark.parametrize("refused", [False, True])
def test_early_write_back_is_only_a_hint(tmp_path, run, monkeypatch, refused):
    starts, advise = [], os.posix_fadvise

    def spy(descriptor, start, length, advice):
        starts.append(start)
        advise(-1 if refused else descriptor, start, length, advice)

    monkeypatch.setattr(os, "posix_fadvise", spy)
    cuts = feature_cuts(tmp_path / "old", "lilcom_chunky", [5000] * 24)
    run(cuts)
    assert len(starts) == 2 and starts[0] == 0 and starts[1] >= 1 << 22
    assert_migrated(cuts, tmp_path / "out.jsonl")


@pytest.mark.parametrize("backend", ["lilcom_hdf5", "numpy_files", "kaldiio"])
def test_a_changed_source_is_noticed_and_only_changed_arrays_are_stored(tmp_path, run, backend):
    run(feature_cuts(tmp_path / "old/feats", backend, [50, 60, 70]))
    close_cached_file_handles()
    times = {path: path.stat() for path in (tmp_path / "old").rglob("*")}
    changed = feature_cuts(tmp_path / "old/feats", backend, [50, 60, 71])
    for path, status in times.items():
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    report = run(changed)
    assert (report.copied, report.reused, stored_arrays(tmp_path)) == (1, 2, 4)
    assert_migrated(changed, tmp_path / "out.jsonl")


def test_another_manifest_and_another_spelling_reuse_the_folder(tmp_path, run, cuts):
    run(cuts[:30])
    os.symlink(tmp_path, tmp_path / "link")
    later = [
        fastcopy(cut, features=fastcopy(cut.features, storage_path=f"{tmp_path}/link/./old.lca"))
        for cut in cuts[:19:-1]
    ]
    report = run(later)
    assert (report.copied, report.reused, stored_arrays(tmp_path)) == (10, 10, 40)
    assert_migrated(later, tmp_path / "out.jsonl")


def test_migrating_the_output_again_copies_nothing(tmp_path, run, cuts):
    run()
    os.replace(tmp_path / "out.jsonl", tmp_path / "in.jsonl")
    assert run().copied == 0
    assert lines(tmp_path / "out.jsonl") == lines(tmp_path / "in.jsonl") and stored_arrays(tmp_path) == 40


@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 5000)])
def test_a_lost_archive_is_made_again(tmp_path, run, cuts, spoil):
    run()
    spoil(next((tmp_path / "new").glob("*.lcs")))
    assert run().copied == 40
    assert_migrated(cuts, tmp_path / "out.jsonl")


def test_a_damaged_copy_is_not_reused_when_its_source_is_read_again(tmp_path, run, cuts):
    run()
    features = CutSet.from_file(tmp_path / "out.jsonl")[3].features
    damage(features.storage_path, features.storage_key)
    os.utime(tmp_path / "old.lca", (1, 1))
    assert run().copied == 1
    assert_migrated(cuts, tmp_path / "out.jsonl")


def test_a_reference_without_a_key_is_named(tmp_path, run):
    (tmp_path / "in.jsonl").write_text('{"id": "a", "features": {"storage_type": "lilcom_files", "storage_path": "x"}}')
    with pytest.raises(MigrationError, match="line 1, cut 'a': its storage_key is None"):
        run()


def test_losing_the_journal_harms_no_earlier_manifest(tmp_path, run, cuts):
    run()
    os.replace(tmp_path / "out.jsonl", tmp_path / "first.jsonl")
    (tmp_path / "new/.migration.sqlite").write_bytes(b"junk" * 999)
    with pytest.raises(MigrationError, match="journal is damaged.*Remove it"):
        run()
    (tmp_path / "new/.migration.sqlite").unlink()
    assert run().reused == 40 == stored_arrays(tmp_path)
    assert_migrated(cuts, tmp_path / "first.jsonl")


def spoil_source(cut, how):
    features = cut.features
    file = (
        os.path.join(features.storage_path, features.storage_key)
        if "files" in features.storage_type
        else features.storage_path
    )
    file = file.replace(".scp", ".ark")
    if how == "missing":
        os.remove(file)
    elif how == "short":
        os.truncate(file, os.path.getsize(file) // 2)
    elif features.storage_type == "chunkstore":
        damage(file, features.storage_key)
    else:
        with open(file, "r+b") as opened:
            opened.seek(os.path.getsize(file) // 2)
            opened.write(bytes(500))
    return os.path.basename(file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "how"),
    [
        (backend, how)
        for backend in ["lilcom_hdf5", "lilcom_chunky", "lilcom_files", "chunkstore"]
        for how in ["missing", "short", "zeroed"]
    ]
    + [(backend, how) for backend in ["numpy_files", "numpy_hdf5", "kaldiio"] for how in ["missing", "short"]],
)
def test_a_bad_source_is_named_and_can_be_skipped(tmp_path, run, cuts, backend, how):
    (bad,) = feature_cuts(tmp_path / "bad", backend, [600])
    file = spoil_source(bad, how)
    with pytest.raises(MigrationError, match=f"in.jsonl, line 3, cut 'bad-0': .*{file}.*--skip-errors"):
        run([*cuts[:2], bad, cuts[2], cuts[3].mix(bad, preserve_id="left")])
    assert not (tmp_path / "out.jsonl").exists()
    with open(tmp_path / "in.jsonl", "a") as manifest:
        manifest.write("{oops\n")
    result = cli("migrate", tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new", "--skip-errors", status=1)
    assert_migrated(cuts[:3], tmp_path / "out.jsonl")
    listed = (tmp_path / "out.jsonl.skipped.txt").read_text().splitlines()
    assert [line.split(": ")[0].split(", ", 1)[1] for line in listed] == [
        "line 3, cut 'bad-0'",
        "line 5, cut 'old-3'",
        "line 6",
    ]
    assert "3 cuts were left out" in result.output and listed[0] in result.output
    run(cuts[:2])
    assert not (tmp_path / "out.jsonl.skipped.txt").exists()


def test_a_dry_run_reports_and_writes_nothing(tmp_path, run, cuts):
    (gone,) = feature_cuts(tmp_path / "gone", "lilcom_hdf5", [50])
    os.remove(gone.features.storage_path)
    save(tmp_path / "in.jsonl", [*cuts, gone])
    before = sorted(tmp_path.rglob("*"))
    result = cli("migrate", tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new", "--dry-run", status=1)
    assert "41 cuts, 41 arrays: 40 to copy, 0 already there, 1 missing" in result.output and "gone.h5" in result.output
    assert sorted(tmp_path.rglob("*")) == before
    assert run(dry_run=True).source_bytes == os.path.getsize(tmp_path / "old.lca")
    run(cuts[:15])
    assert run(cuts, dry_run=True).reused == 15


def test_an_output_that_would_overwrite_an_input_is_refused(tmp_path, cuts):
    os.symlink(tmp_path / "in.jsonl", tmp_path / "link.jsonl")
    os.symlink(tmp_path / "old.lca", tmp_path / "source.jsonl")
    for name in ("in.jsonl", "link.jsonl", "source.jsonl"):
        with pytest.raises(ManifestError, match="Choose another name"):
            migrate(tmp_path / "in.jsonl", tmp_path / name, tmp_path / "new", progress=False)
    assert CutSet.from_file(tmp_path / "in.jsonl")[0].load_features().shape == (60, 80)


def test_two_migrations_cannot_share_a_folder_at_once(tmp_path, run, cuts):
    with take_lock(str(tmp_path / "new/.migration.lock"), ""), pytest.raises(MigrationError, match="another migration"):
        run()
