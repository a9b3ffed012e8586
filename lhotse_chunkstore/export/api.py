"""The ``export`` function."""

import importlib.util
import time
from typing import Any

from ..backends import kaldi
from ..codec.layout import check_tick_power
from ..errors import ExportError
from ..jobs.copying import corpus_and_folder
from ..jobs.job import JobError
from ..jobs.run import Options
from ..redaction import safe_cause
from ..storage.locations import StrPath
from .job import Export
from .report import ExportReport, Remark
from .targets import TARGETS


def export(
    input_manifest: StrPath,
    output_manifest: StrPath,
    storage_dir: StrPath | None = None,
    *,
    to: str,
    tick_power: int | None = None,
    jobs: int = 1,
    executor: Any = None,
    scheduler: str | None = None,
    skip_errors: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> ExportReport:
    """Writes each array of a manifest or a folder once in Lhotse's backend ``to``, so that reading needs no plugin.

    Arrays that the backend cannot hold go to a NumPy one. With no ``tick_power``, an array in a lilcom backend gets
    the tick that it needs, and never a coarser one than it has.
    The other arguments are those of ``migrate``, and docs/export.md has the rest.
    """
    started = time.monotonic()
    options = Options(jobs, executor, scheduler, skip_errors, dry_run, overwrite, progress)
    if to not in tuple(TARGETS):
        raise ValueError(f"to must be one of {', '.join(TARGETS)}, not {to!r}.")
    if tick_power is not None:
        if not TARGETS[to].is_lilcom:
            raise ValueError(f"tick_power goes with a lilcom backend. {to} keeps every bit.")
        tick_power = check_tick_power(tick_power)
    if to == kaldi.STORAGE_TYPE and not importlib.util.find_spec("kaldi_native_io"):
        raise ExportError("Kaldi archives need `pip install kaldi_native_io`.")
    corpus, folder = corpus_and_folder(input_manifest, output_manifest, storage_dir)
    try:
        job = Export(corpus, TARGETS[to].readable_spelling(folder), options, TARGETS[to], tick_power)
        totals = job.run()
    except JobError as error:
        raise ExportError(str(error)) from safe_cause(error.__cause__)
    return ExportReport(
        **job.common_fields(totals),
        exported=totals.made,
        max_error=job.max_error,
        seconds=time.monotonic() - started,
        notes=totals.notes(Remark) + job.notes,
    )
