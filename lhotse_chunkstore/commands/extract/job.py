"""Extraction as a job. Journals store the text of its settings, so an earlier one resumes only while that stays."""

import json
import os
import pickle
from collections.abc import Iterator

from ...backends.base import Backend
from ...backends.file_state import FileState
from ...backends.table import Finder
from ...features.kinds import NOTHING_STORED
from ...jobs.arrays import ListedItem, ManifestLine, Span, WorkItem
from ...jobs.job import Job, JobSettings, TaskSizes, Wording
from ...jobs.worker import RunArchives
from ...manifests.corpus import ManifestPair
from ...manifests.reader import Packed
from ...manifests.references import Address
from .clips import ExtractionOptions
from .cuts import MixPolicy
from .editor import VALUES_PER_SECOND, CutEditor, FeaturesEditor, values_in
from .fields import FieldEditor
from .folder import JobFolder
from .inputs import InputCuts
from .repair import Refusals
from .worker import ArrayRequest, FeatureMaker

#: The seconds of audio in the smallest task and in the largest, which takes a few seconds with ``Fbank``.
_TASK_SECONDS = 30, 3600
#: The most cuts of a task.
_TASK_CUTS = 512
#: The same two limits when cuts go in batches. Loading cannot run ahead past the end of a task, so these are longer.
_TASK_BATCHES = 4, 32
_BATCHED_TASK_CUTS = 8192


class Extraction(Job):
    """The coordinator's part of an extraction.

    It is a repair if it has ``refusals``. A cut's stored features then go to the worker too, which keeps them if it
    can.
    """

    editor: CutEditor
    values_per_hour = 3600 * VALUES_PER_SECOND

    def __init__(
        self,
        cuts: InputCuts,
        folder: JobFolder,
        options: ExtractionOptions,
        mix_policy: MixPolicy,
        refusals: Refusals | None,
        overwrite: bool,
    ) -> None:
        missing_only = refusals is not None
        self.wording = Wording(
            noun="extraction",
            participle="extracted",
            activity="Repairing" if missing_only else "Extracting",
            busy=f"another extraction is making {folder.output}. Wait for it, or name another output.",
            repaired="array[s] [was|were] extracted again, because [its record was|their records were] damaged or "
            "lost, or the extractor now gives other values.",
            reused_without_source="array[s] [was|were] reused on the manifest's word, because [its|their] audio "
            "[file is|files are] gone.",
        )
        self.files = folder.file_names(options.spec.settings)
        # A batch's length moves no value by more than its cuts' order does, so it can be lowered between runs.
        is_batched = options.batch_duration is not None
        codec, tick_power, coarsest = options.precision
        settings = [options.spec.settings.text, codec, tick_power, is_batched]
        if coarsest is not None:
            settings.append(coarsest)
        if options.field:
            settings.append("field")  # its name changes no array
            self.editor = FieldEditor(folder, options, mix_policy, missing_only, overwrite, cuts.name)
        else:
            self.editor = FeaturesEditor(folder, options, mix_policy, missing_only)
        self.settings = JobSettings("extract", json.dumps(settings))
        self._cuts = cuts
        self._folder = folder
        self._options = options
        self._missing_only = missing_only
        self._refusals = refusals
        self._finder = Finder()
        #: The backend for each storage type that a repair has met. A worker may not have a user's reader registered.
        self._backends: dict[str, Backend] = {}

    def read(self, manifests: ManifestPair) -> Iterator[Packed]:
        return self._cuts.packed()

    def input_name(self, manifests: ManifestPair) -> str:
        """Adds the field, so that an output with another one, or with features, is not taken for this job's."""
        field = self._options.field
        return f"{self._cuts.identity} with field {field}" if field else self._cuts.identity

    def admit(
        self, source: Address, span: Span, line: ManifestLine, state: FileState, payload: bytes
    ) -> tuple[FileState, bytes]:
        if self._missing_only and not (request := pickle.loads(payload)).field:
            payload = pickle.dumps(self._for_repair(request))
        return state, payload

    def task_sizes(self) -> TaskSizes:
        batch_duration = self._options.batch_duration
        if batch_duration is None:
            least_seconds, most_seconds = _TASK_SECONDS
            return TaskSizes(values_in(least_seconds), values_in(most_seconds), _TASK_CUTS)
        least_values, most_values = (values_in(batches * batch_duration) for batches in _TASK_BATCHES)
        return TaskSizes(least_values, most_values, _BATCHED_TASK_CUTS)

    def record_name(self, item: WorkItem) -> str:
        request: ArrayRequest = item.payload()
        return request.record_name

    def maker(self, items: list[ListedItem], run_prefix: str) -> FeatureMaker:
        self._folder.save_settings(self._options.spec.settings)
        archives = RunArchives(self._folder.real_path, run_prefix)
        backends = self._backends if self._missing_only else None
        return FeatureMaker(self._options, archives, backends, os.getcwd())

    def _for_repair(self, request: ArrayRequest) -> ArrayRequest:
        """Returns the request with its refusal, if it has one, and finds the backend of its stored array."""
        assert self._refusals
        storage_type = request.stored_fields.get("storage_type")
        if isinstance(storage_type, str) and storage_type not in NOTHING_STORED and storage_type not in self._backends:
            backend = self._finder.backend(storage_type)
            backend.check_registered()
            self._backends[storage_type] = backend
        return request._replace(refusal=self._refusals.for_cut(request.record_name, request.cut.get("features", {})))
