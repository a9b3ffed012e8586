"""Runs a job from its start to its end.

1. It checks the paths, and that the outputs may be replaced, so that a slip leaves nothing behind.
2. It locks the storage folder, and opens the journal, a new work list and the workers.
3. ``plan`` reads the manifests, and lists each array once: to be made, or to be checked and reused.
4. ``recovery`` takes over what killed runs have left.
5. ``dispatch`` has the workers make or check the arrays, and journals each task as it ends.
6. ``outputs`` reads the manifests again, and writes each with its new references.

The workers share the third and the last step too, in ``pages``. A dry run has none, and stops after the third step.
"""

import contextlib
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence

from ..errors import ChunkStoreError
from ..manifests.corpus import ManifestPair
from ..manifests.writer import check_outputs
from ..plurals import counted
from ..storage.locations import locate
from .arrays import Step
from .dispatch import make_arrays
from .executors import Workers, check_not_being_imported, open_workers
from .job import CARRY_ON, Job, JobError, Options
from .journal import Journal, new_run
from .outputs import check_replaceable, write_outputs
from .plan import make_plan
from .recovery import recover, run_prefix, take_lock
from .report import Totals
from .run import Run
from .worklist import WorkList

#: The arrays from which a dry run estimates a size. Features are among them even beside several small arrays a cut.
_SAMPLE = 64


def run_job(job: Job, manifests: Sequence[ManifestPair], folder: str, options: Options) -> Totals:
    """Runs a job into a storage folder. It raises JobError, or ManifestError for a fault of a manifest."""
    started = time.monotonic()
    check_paths(manifests, folder)
    for each in manifests:
        next(job.read(each), None)  # a wrong path must not leave a folder behind
    real_folder = locate(folder).canonical()
    has_journal = os.path.exists(os.path.join(real_folder, job.files.journal))
    for each in () if has_journal else manifests:
        check_replaceable(job, each, real_folder, options, None)  # nor must a wrong output

    with _restating_errors(job, folder), _open_folder(job, real_folder, options.dry_run) as (journal, work):
        for each in manifests if has_journal else ():
            check_replaceable(job, each, real_folder, options, journal)
        with _open_workers(options) as workers:
            run = Run(job, manifests, real_folder, options, journal, work, workers)
            job.begin(work)
            make_plan(run)
            if options.dry_run:
                _estimate(run)
            else:
                recover(run)
                if run.totals.arrays > run.totals.failed:
                    _make_on_workers(run)
                write_outputs(run)
        run.totals.notes = _notes(run)
        job.finish(run.totals)
    run.totals.seconds = time.monotonic() - started
    return run.totals


def check_paths(manifests: Sequence[ManifestPair], folder: str) -> None:
    """Raises for the slips that show without reading a manifest."""
    check_not_being_imported()
    if not folder:
        raise JobError("The storage folder's name is empty. Name a folder, or '.' for this one.")
    if locate(folder).mounted_path is None:
        raise JobError(f"{folder}: write to a mounted folder, upload it, then run `lhotse-chunkstore relocate`.")
    check_outputs((each.output for each in manifests), (each.input for each in manifests))


def _open_workers(options: Options) -> contextlib.AbstractContextManager[Workers]:
    if options.dry_run:
        return open_workers(jobs=1)
    return open_workers(options.jobs, options.executor, options.scheduler, options.spawn)


def _make_on_workers(run: Run) -> None:
    with new_run() as owner:
        run.journal.add_run(owner)
        make_arrays(run, run_prefix(run, owner))
    recover(run, only=owner)


def _estimate(run: Run) -> None:
    """Counts what a real run would do."""
    totals = run.totals
    totals.made, totals.made_values = run.work.amount(Step.MAKE)
    totals.reused = run.work.amount(Step.CHECK).arrays
    totals.stored_bytes = run.job.estimate_bytes(run.work.sample(_SAMPLE), totals.made_values)


def _notes(run: Run) -> list[str]:
    """Returns the notes that apply to some arrays, each with its count filled in."""
    counts = dict.fromkeys(run.job.note_order(), 0) | run.totals.note_counts
    counts[run.job.wording.reused_without_source] = run.work.count_without_source()
    counts[run.job.wording.repaired] = run.totals.repaired
    return [counted(count, note) for note, count in counts.items() if count]


@contextlib.contextmanager
def _open_folder(job: Job, folder: str, dry_run: bool) -> Iterator[tuple[Journal, WorkList]]:
    """Locks the folder, and gives its journal and a work list. A dry run has a copy of the journal, somewhere else."""
    files = job.files
    with contextlib.ExitStack() as stack:
        home = folder
        if dry_run:
            home = stack.enter_context(tempfile.TemporaryDirectory())
            # SQLite needs the second to undo a commit that was killed.
            for name in (files.journal, files.journal + "-journal"):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(os.path.join(folder, name), os.path.join(home, name))
        is_latest = stack.enter_context(take_lock(os.path.join(home, files.lock), job.wording.busy))
        journal = Journal(os.path.join(home, files.journal), job.settings, is_latest)
        stack.callback(journal.close)
        yield journal, stack.enter_context(contextlib.closing(WorkList(home)))


@contextlib.contextmanager
def _restating_errors(job: Job, folder: str) -> Iterator[None]:
    """Turns a failure of the folder, the journal or a missing package into a JobError with a remedy."""
    try:
        yield
    except ChunkStoreError as error:
        if type(error) is ChunkStoreError:  # such as a missing package
            raise JobError(str(error)) from error.__cause__
        raise
    except (sqlite3.OperationalError, OSError) as error:
        raise JobError(f"{folder}: cannot work here: {error}. Check its space and permissions. {CARRY_ON}") from error
    except sqlite3.DatabaseError as error:
        raise JobError(
            f"{os.path.join(folder, job.files.journal)}: the journal is damaged ({error}). Remove it: the archives "
            "stay valid, and so do the manifests written so far. To be reused, their arrays then need their sources "
            "again."
        ) from error
