"""``migrate``: checks its arguments, opens the folder and the workers, and runs the passes."""

import contextlib
import logging
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from typing import Any, Literal

from ..archive.paths import StrPath, is_remote, local_path
from ..codec.layout import check_tick_power
from ..errors import ChunkStoreError, MigrationError
from ..manifests.reading import read_manifest
from ..manifests.writing import check_output
from ..workers import open_workers
from .journal import NAME, Journal
from .locking import lock_folder, new_run
from .outputs import OutputGuard
from .passes import CARRY_ON, Run
from .report import MigrationReport, notes_for
from .tasks import Settings
from .tidying import tidy
from .worklist import WorkList


def migrate(
    input_manifest: StrPath,
    output_manifest: StrPath,
    storage_dir: StrPath,
    *,
    jobs: int = 1,
    executor: Any = None,
    scheduler: str | None = None,
    recompress: bool = False,
    tick_power: int = -5,
    arithmetic: Literal["auto", "plain", "fused"] = "auto",
    skip_errors: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> MigrationReport:
    """Copies each array of a manifest once into archives in ``storage_dir``, and writes the new manifest.

    The copy is exact, unless ``recompress`` encodes floats again at ``tick_power``. It runs on
    ``jobs`` local processes, on the Dask cluster at ``scheduler``, or on ``executor`` (a Dask client
    or a ``concurrent.futures`` executor). After any interruption the same call carries on, and after
    damage it repairs. A manifest that is not an earlier output is replaced only with ``overwrite``.
    docs/migration.md has the rest.
    """
    source, output, folder = os.fspath(input_manifest), os.fspath(output_manifest), os.fspath(storage_dir)
    if jobs < 1 or arithmetic not in ("auto", "plain", "fused") or (scheduler and executor is not None):
        raise ValueError("Give jobs of 1 or more, arithmetic of auto, plain or fused, and one scheduler or executor.")
    if not folder:
        raise MigrationError("The storage folder's name is empty. Name a folder, or '.' for this one.")
    if is_remote(folder):
        raise MigrationError(
            f"{folder}: migrate into a mounted folder, upload it, then run `lhotse-chunkstore relocate`."
        )
    check_tick_power(tick_power)
    check_output(output, [source])
    next(read_manifest(source), None)  # a wrong path must not leave a folder behind
    fused = None if arithmetic == "auto" else arithmetic == "fused"
    settings = Settings(os.path.realpath(local_path(folder)), "", tick_power if recompress else None, fused)
    variant = (f"tick {tick_power}" if recompress else "exact") + ("" if fused is None else f" {arithmetic}")

    guard = OutputGuard(source, output, settings.folder, overwrite)
    if not os.path.exists(os.path.join(settings.folder, NAME)):
        guard.check(None)  # before anything is made

    started = time.monotonic()
    with _restated(folder), _open_state(settings.folder, variant, dry_run) as (journal, work):
        guard.check(journal)
        run = Run(source, output, folder, journal, work, skip_errors or dry_run, progress)
        run.plan()
        planner, report = run.planner, run.report
        if dry_run:
            report.copied, report.reused, report.source_bytes = planner.to_copy, planner.to_check, planner.bytes_to_copy
        else:
            tidy(journal, settings.folder)
            if planner.to_copy or planner.to_check:
                with (
                    new_run() as owner,
                    _connected(scheduler, executor) as chosen,
                    open_workers(jobs, chosen) as workers,
                ):
                    journal.add_run(owner)
                    run.copy(workers, settings._replace(run=owner.run))
                tidy(journal, settings.folder, owner)
            guard.check(journal)
            run.rewrite()
            guard.remember(journal)
        run.remarks["gone"] = work.count_gone()
    run.report.notes = notes_for(run.remarks, tick_power)
    run.report.seconds = time.monotonic() - started
    return run.report


@contextlib.contextmanager
def _restated(folder: str) -> Iterator[None]:
    try:
        yield
    except ChunkStoreError:
        raise
    except (sqlite3.OperationalError, OSError) as error:
        raise MigrationError(
            f"{folder}: cannot work here: {error}. Check its space and permissions. {CARRY_ON}"
        ) from error
    except sqlite3.DatabaseError as error:
        raise MigrationError(
            f"{os.path.join(folder, NAME)}: the journal is damaged ({error}). Remove it: the archives stay valid, "
            "and so do the manifests written so far. To be reused, their arrays then need their sources again."
        ) from error


@contextlib.contextmanager
def _open_state(folder: str, variant: str, dry_run: bool) -> Iterator[tuple[Journal, WorkList]]:
    """A dry run works on a copy of the journal, somewhere else."""
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory()) if dry_run else folder
        for name in (NAME, NAME + "-journal") if dry_run else ():
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(os.path.join(folder, name), os.path.join(home, name))
        is_latest = stack.enter_context(lock_folder(home))
        journal = stack.enter_context(contextlib.closing(Journal(os.path.join(home, NAME), variant, is_latest)))
        yield journal, stack.enter_context(contextlib.closing(WorkList(home)))


@contextlib.contextmanager
def _connected(scheduler: str | None, executor: Any) -> Iterator[Any]:
    if scheduler is None:
        yield executor
        return
    try:
        from distributed import Client

        client = Client(scheduler, set_as_default=False)
    except ImportError:
        raise MigrationError("A scheduler needs Dask. Install lhotse-chunkstore[dask].") from None
    except (OSError, ValueError) as error:
        raise MigrationError(f"{scheduler}: cannot reach a Dask scheduler ({error}). Check the address.") from error
    with contextlib.closing(client):
        if not client.nthreads():
            logging.getLogger("lhotse_chunkstore").warning("%s has no workers yet. Waiting for one.", scheduler)
        yield client
