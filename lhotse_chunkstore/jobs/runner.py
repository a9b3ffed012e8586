"""Runs a job: opens its folder and its workers, then lists the arrays, makes them, and writes the manifests."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence

from ..errors import ChunkStoreError
from ..manifests.corpus import ManifestPair
from ..manifests.writer import check_outputs
from ..storage.locations import locate
from .dispatch import make_arrays
from .executors import check_not_being_imported, open_workers
from .job import CARRY_ON, Job, JobError
from .journal import Journal, new_run
from .outputs import check_replaceable, write_outputs
from .plan import list_arrays
from .recovery import run_prefix, take_lock, tidy
from .run import Options, Run, Totals
from .worklist import Step, WorkList


def run_job(job: Job, manifests: Sequence[ManifestPair], folder: str, options: Options) -> Totals:
    """Raises JobError, or ManifestError for a fault of a manifest."""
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
        run = Run(job, manifests, real_folder, options, journal, work)
        job.begin(work.database)
        plan = list_arrays(run)
        if options.dry_run:
            run.totals.made, run.totals.made_values = work.amount(Step.MAKE)
            run.totals.reused = work.amount(Step.CHECK).arrays
            run.totals.source_bytes = plan.source_bytes
        else:
            tidy(run)
            if run.totals.arrays > run.totals.failed:
                _make_on_workers(run)
            write_outputs(run, plan)
        run.totals.without_source = work.count_without_source()
        job.finish(run.totals)
    return run.totals


def check_paths(manifests: Sequence[ManifestPair], folder: str) -> None:
    """What can be told without reading a manifest."""
    check_not_being_imported()
    if not folder:
        raise JobError("The storage folder's name is empty. Name a folder, or '.' for this one.")
    if locate(folder).mounted_path is None:
        raise JobError(f"{folder}: write to a mounted folder, upload it, then run `lhotse-chunkstore relocate`.")
    check_outputs((each.output for each in manifests), (each.input for each in manifests))


def _make_on_workers(run: Run) -> None:
    options = run.options
    with new_run() as owner, open_workers(options.jobs, options.executor, options.scheduler, options.spawn) as workers:
        run.journal.add_run(owner)
        make_arrays(run, workers, run_prefix(run, owner))
    tidy(run, only=owner)


@contextlib.contextmanager
def _open_folder(job: Job, folder: str, dry_run: bool) -> Iterator[tuple[Journal, WorkList]]:
    """A dry run works on a copy of the journal, somewhere else."""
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
