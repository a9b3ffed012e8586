"""The ``extract`` command, which computes the features of cuts, or a custom field, into archives.

1. ``inputs`` gives the cuts as plain data, and ``extractor`` turns the user's choice into an ``ExtractorSpec``.
2. Under ``missing_only``, ``repair`` finds the extractor that made the stored features, and tries it on them.
3. ``job`` is run, and its ``editor`` tells which arrays each cut needs. ``cuts`` finds what gets features in a cut, and
   ``audio_state`` whether its audio has changed. A ``dry_run`` ends here, with an estimate of the size.
4. ``worker`` keeps or reuses what it can, and has ``clips`` compute the rest.
5. ``editor`` points each cut at its arrays.

For a custom field, ``fields`` has the editor and ``field_repair`` step 2, and ``field_shape`` finds the axis of time.
"""

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lhotse import FeatureExtractor

from ...errors import ExtractionError
from ...features.precision import check_choice, choose_precision
from ...features.types import DEFAULT_TYPE
from ...jobs.databases import scratch_database
from ...jobs.job import Options, restated_as
from ...jobs.report import JobReport
from ...jobs.runner import check_paths, run_job
from ...manifests.corpus import ManifestPair
from ...manifests.writer import check_outputs
from ...plurals import counted
from ...storage.locations import StrPath
from .clips import ExtractionOptions
from .cuts import MixPolicy
from .dry_run import DryRun
from .editor import VALUES_PER_SECOND
from .extractor import spec_for
from .field_repair import prepare_field_repair
from .fields import check_field_name
from .folder import JobFolder
from .inputs import InputCuts, Manifest, name_of
from .job import Extraction
from .repair import prepare_repair


@dataclass
class ExtractionReport(JobReport):
    """The report of what ``extract`` did.

    ``arrays`` counts distinct arrays: those ``extracted`` now, ``reused`` from the folder, ``kept`` as they were under
    ``missing_only``, and ``failed``. ``hours`` and ``stored_bytes`` are those of the extracted ones.

    A dry run tells what a real one would do, and its ``stored_bytes`` is an estimate. ``problems`` holds the first 100
    reasons for which cuts were ``skipped``, and ``skipped_list`` is the file with all of them.
    """

    extracted: int = 0
    kept: int = 0
    failed: int = 0
    hours: float = 0.0
    codec: str = "lilcom"
    tick_power: int | None = None


def extract(
    input_manifest: Manifest,
    output_manifest: StrPath,
    storage_dir: StrPath,
    *,
    extractor: FeatureExtractor | StrPath | None = None,
    field: str | None = None,
    supervisions: Manifest | None = None,
    codec: Literal["lilcom", "rice", "lossless"] | None = None,
    tick_power: int | None = None,
    missing_only: bool = False,
    mix_eagerly: bool = True,
    mono: Literal["first", "mix"] | None = None,
    batch_duration: float | None = None,
    device: str | torch.device | None = None,
    jobs: int = 1,
    executor: Any = None,
    scheduler: str | None = None,
    skip_errors: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> ExtractionReport:
    """Computes the features of cuts or recordings into archives in ``storage_dir``, and writes the new manifest.

    The input is a manifest's path, a Shar folder, or a Lhotse set, which may be lazy. ``extractor`` is an object, a
    name or a YAML file, and by default an 80-bin ``Fbank`` at the audio's rate. With no ``codec`` or ``tick_power``,
    the precision suits the type of features. ``missing_only`` keeps the stored features that are intact. Channels that
    differ, and that the extractor would drop, are refused unless ``mono`` says to take the first or to mix them.

    With ``field``, the result goes into the custom field of that name, and the rest of each cut stays as it is. A field
    that holds something else is replaced only with ``overwrite``. docs/guide/fields.md has examples.

    It runs on ``jobs`` local processes, on the Dask cluster at ``scheduler``, or on ``executor`` (a Dask client or a
    ``concurrent.futures`` executor). After any interruption the same call carries on. docs/reference/extraction.md has
    the rest.
    """
    started = time.monotonic()
    manifests = ManifestPair(name_of(input_manifest), os.fspath(output_manifest))
    job_options = Options(jobs, executor, scheduler, skip_errors, dry_run, overwrite, progress)
    check_choice(codec, tick_power)
    if mono not in (None, "first", "mix"):
        raise ValueError(f"mono must be 'first' or 'mix', not {mono!r}.")
    if batch_duration is not None and not 0 < batch_duration < math.inf:
        raise ValueError(f"batch_duration is a number of seconds above 0, not {batch_duration!r}.")
    mix_policy = _mix_policy(mix_eagerly, missing_only)
    device = None if device is None else str(device)
    with restated_as(ExtractionError), _restoring_torch_threads():
        if field is not None:
            check_field_name(field)
        check_paths([manifests], os.fspath(storage_dir))
        other_files = (each for each in (supervisions, extractor) if isinstance(each, (str, os.PathLike)))
        check_outputs([manifests.output], map(name_of, other_files))
        given_spec = None if extractor is None else spec_for(extractor, device)
        with scratch_database() as scratch:
            cuts = InputCuts(
                input_manifest, supervisions, scratch, progress, keeps_features=missing_only or bool(field)
            )
            check_outputs([manifests.output], cuts.files())
            if missing_only and field:
                setup = prepare_field_repair(cuts, field, given_spec, device, mono, scratch, progress)
                spec, stored_precision, refusals = setup
            elif missing_only:
                spec, stored_precision, refusals = prepare_repair(cuts, given_spec, device, scratch, progress)
            else:
                spec = given_spec or spec_for(DEFAULT_TYPE, device)
                stored_precision = refusals = None
            precision, how_stored = choose_precision(spec.type_name, codec, tick_power, stored_precision)
            options = ExtractionOptions(spec.storing_at(precision), precision, batch_duration, mono, field)
            folder = JobFolder(os.fspath(storage_dir), manifests.output)
            job_class = DryRun if dry_run else Extraction
            job = job_class(cuts, folder, options, mix_policy, refusals, overwrite)
            totals = run_job(job, [manifests], folder.path, dataclasses.replace(job_options, spawn=spec.uses_a_gpu))

    if field:
        notes = [f"The field {field!r} keeps integers exact. Floats are stored {how_stored}."]
    else:
        notes = [f"The {spec.settings.fields()['feature_type']} features are stored {how_stored}."]
    if cuts.unattached_supervisions:
        left_out = "supervision[s] [was|were] left out: [its recording is|their recordings are] not listed."
        notes.append(counted(cuts.unattached_supervisions, left_out))
    return totals.report(
        ExtractionReport,
        extracted=totals.made,
        kept=totals.unneeded,
        failed=totals.failed,
        hours=totals.made_values / VALUES_PER_SECOND / 3600,
        codec=precision.codec,
        tick_power=precision.tick_power,
        notes=notes + totals.notes,
        seconds=time.monotonic() - started,
    )


def _mix_policy(mix_eagerly: bool, missing_only: bool) -> MixPolicy:
    if not mix_eagerly:
        return MixPolicy.KEEP_TRACKS
    return MixPolicy.KEEP_STORED_TRACKS if missing_only else MixPolicy.MIX


@contextlib.contextmanager
def _restoring_torch_threads() -> Iterator[None]:
    """Puts torch's number of threads back at the end. A worker sets it to one, and may be this process."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
