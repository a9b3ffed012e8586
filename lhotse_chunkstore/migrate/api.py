"""The ``migrate`` function."""

import time
from typing import Any, Literal

from ..codec.layout import DEFAULT_TICK_POWER, check_tick_power
from ..codec.table import codec_named
from ..errors import MigrationError
from ..jobs.copying import corpus_and_folder
from ..jobs.job import JobError
from ..jobs.run import Options
from ..redaction import safe_cause
from ..storage.locations import StrPath
from .job import Migration
from .records import CopyOptions
from .report import MigrationReport, Remark

_IS_FUSED = {"auto": None, "plain": False, "fused": True}
_LONGEST_MARGIN = 1_000_000


def migrate(
    input_manifest: StrPath,
    output_manifest: StrPath,
    storage_dir: StrPath | None = None,
    *,
    jobs: int = 1,
    executor: Any = None,
    scheduler: str | None = None,
    recompress: bool = False,
    codec: Literal["lilcom", "rice", "lossless"] = "lilcom",
    tick_power: int | None = None,
    arithmetic: Literal["auto", "plain", "fused"] = "auto",
    trim: bool = False,
    margin: float | None = None,
    skip_errors: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> MigrationReport:
    """Copies each array of a manifest once into archives in ``storage_dir``, and writes the new manifest.

    The input and the output can be folders, and ``storage_dir`` is then the output by default. The input can be a Shar
    folder too. ``trim`` keeps only what the cuts use, and ``margin`` seconds around it, or by default a few frames.

    The copy is exact, unless ``recompress`` encodes floats again in ``codec``, at ``tick_power``. With none, each array
    gets the tick that it needs, never a coarser one than it has, and exact custom arrays stay exact.

    It runs on ``jobs`` local processes, on the Dask cluster at ``scheduler``, or on ``executor`` (a Dask client or a
    ``concurrent.futures`` executor). After any interruption the same call carries on, and after damage it repairs. A
    manifest that it did not write is replaced only with ``overwrite``. docs/migration.md has the rest.
    """
    started = time.monotonic()
    options = Options(jobs, executor, scheduler, skip_errors, dry_run, overwrite, progress)
    if arithmetic not in tuple(_IS_FUSED):
        raise ValueError(f"arithmetic must be auto, plain or fused, not {arithmetic!r}.")
    new_codec = codec_named(codec)
    if codec != "lilcom" and not recompress:
        raise ValueError(f"codec={codec!r} goes with recompress=True. An exact copy keeps its source's codec.")
    tick_power = None if tick_power is None else check_tick_power(tick_power)
    if margin and not (trim and 0 <= margin <= _LONGEST_MARGIN):
        raise ValueError(f"margin goes with trim=True, and is from 0 to {_LONGEST_MARGIN:,} seconds, not {margin!r}.")
    copy = CopyOptions(new_codec.id if recompress else None, tick_power, _IS_FUSED[arithmetic])
    corpus, folder = corpus_and_folder(input_manifest, output_manifest, storage_dir)
    job = Migration(corpus, folder, options, copy, trim, margin)
    try:
        totals = job.run()
    except JobError as error:
        raise MigrationError(str(error)) from safe_cause(error.__cause__)
    largest_error = 2.0 ** (DEFAULT_TICK_POWER if tick_power is None else tick_power) / 2
    return MigrationReport(
        **job.common_fields(totals),
        copied=totals.made,
        seconds=time.monotonic() - started,
        notes=totals.notes(Remark, error=largest_error) + job.notes,
    )
