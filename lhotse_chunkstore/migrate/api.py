"""The ``migrate`` function."""

import os
import time
from typing import Any, Literal

from ..codec.layout import DEFAULT_TICK_POWER, check_tick_power
from ..codec.table import codec_named
from ..errors import MigrationError
from ..jobs.job import JobError, ManifestPair
from ..jobs.run import Options
from ..jobs.runner import run_job
from ..storage.locations import StrPath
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
    options = Options(jobs, executor, scheduler, skip_errors, dry_run, overwrite, progress)
    if arithmetic not in tuple(_IS_FUSED):
        raise ValueError(f"arithmetic must be auto, plain or fused, not {arithmetic!r}.")
    new_codec = codec_named(codec)
    if codec != "lilcom" and not recompress:
        raise ValueError(f"codec={codec!r} goes with recompress=True. An exact copy keeps its source's codec.")
    tick_power = check_tick_power(tick_power)
    job = Migration(folder, CopyOptions(new_codec.id if recompress else None, tick_power, _IS_FUSED[arithmetic]))

    started = time.monotonic()
    try:
        totals = run_job(job, [manifests], folder, options)
    except JobError as error:
        raise MigrationError(str(error)) from error.__cause__
    return make_report(totals, tick_power, time.monotonic() - started)
