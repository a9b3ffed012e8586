"""The ``migrate`` function."""

import os
import time
from typing import Any, Literal

from ..codec.layout import DEFAULT_TICK_POWER, check_tick_power
from ..codec.table import BY_NAME
from ..errors import MigrationError
from ..jobs.job import JobError, ManifestPair
from ..jobs.run import Options
from ..jobs.runner import run_job
from ..storage.locations import StrPath, locate
from .copier import CopyOptions
from .job import Migration
from .report import MigrationReport, make_report

_IS_FUSED = {"auto": None, "plain": False, "fused": True}


def migrate(
    input_manifest: StrPath,
    output_manifest: StrPath,
    storage_dir: StrPath,
    *,
    jobs: int = 1,
    executor: Any = None,
    scheduler: str | None = None,
    recompress: bool = False,
    codec: Literal["lilcom", "rice", "lossless"] = "lilcom",
    tick_power: int = DEFAULT_TICK_POWER,
    arithmetic: Literal["auto", "plain", "fused"] = "auto",
    skip_errors: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> MigrationReport:
    """Copies each array of a manifest once into archives in ``storage_dir``, and writes the new manifest.

    The copy is exact, unless ``recompress`` encodes floats again in ``codec``, at ``tick_power``. It runs on
    ``jobs`` local processes, on the Dask cluster at ``scheduler``, or on ``executor`` (a Dask client
    or a ``concurrent.futures`` executor). After any interruption the same call carries on, and after
    damage it repairs. A manifest that is not an earlier output is replaced only with ``overwrite``.
    docs/migration.md has the rest.
    """
    manifests = ManifestPair(os.fspath(input_manifest), os.fspath(output_manifest))
    folder = os.fspath(storage_dir)
    if jobs < 1 or arithmetic not in tuple(_IS_FUSED) or (scheduler and executor is not None):
        raise ValueError("Give jobs of 1 or more, arithmetic of auto, plain or fused, and one scheduler or executor.")
    if codec not in tuple(BY_NAME):
        raise ValueError(f"codec must be one of {', '.join(BY_NAME)}, not {codec!r}.")
    if codec != "lilcom" and not recompress:
        raise ValueError(f"codec={codec!r} goes with recompress=True. An exact copy keeps its source's codec.")
    if not folder:
        raise MigrationError("The storage folder's name is empty. Name a folder, or '.' for this one.")
    if locate(folder).mounted_path is None:
        raise MigrationError(
            f"{folder}: migrate into a mounted folder, upload it, then run `lhotse-chunkstore relocate`."
        )
    tick_power = check_tick_power(tick_power)
    job = Migration(folder, CopyOptions(BY_NAME[codec].id if recompress else None, tick_power, _IS_FUSED[arithmetic]))
    options = Options(jobs, executor, scheduler, skip_errors, dry_run, overwrite, progress)

    started = time.monotonic()
    try:
        totals = run_job(job, [manifests], folder, options)
    except JobError as error:
        raise MigrationError(str(error)) from error.__cause__
    return make_report(totals, tick_power, time.monotonic() - started)
