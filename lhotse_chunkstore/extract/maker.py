"""Makes a task's arrays, on a worker."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..codec.chunks import Slab
from ..codec.encoding import encode_array, rows_of
from ..codec.layout import Array, Layout
from ..codec.precision import describe_loss
from ..codec.table import BY_NAME, plan
from ..jobs.archives import RunArchives, TaskArchive
from ..jobs.job import MadeArray, Order, SourceError, Stored
from ..manifests.reading import Item
from ..manifests.references import all_references, audio_sources
from ..storage.locations import locate
from .checking import FeatureChecker
from .computing import Clip, Outcome, compute
from .precision import Precision
from .recipe import Recipe
from .report import Remark
from .targets import Timing


class Method(NamedTuple):
    """How every array of a job is made."""

    recipe: Recipe
    precision: Precision
    batch_duration: float | None

    def encode(self, values: Array) -> tuple[Layout, Iterator[Slab]]:
        codec, tick_power = self.precision
        layout = plan(values.dtype, values.shape, BY_NAME[codec], tick_power or 0)
        return layout, encode_array(layout, rows_of(values))


class Request(NamedTuple):
    """What a worker needs to know of one array."""

    record_name: str
    #: As ``Target.audio`` gives it, or ``Target.stored`` if its features may be kept.
    cut: Item
    timing: Timing

    def clip(self) -> Clip:
        return Clip({name: value for name, value in self.cut.items() if name != "features"}, self.timing)


@dataclass
class FeatureMaker:
    """The ``Maker`` for one task."""

    method: Method
    archives: RunArchives
    #: By the ids of the task's orders, each a pickled ``Request``.
    requests: dict[int, bytes]
    #: The coordinator's working directory, at which the manifest's relative paths start.
    start_folder: str

    def is_needed(self, order: Order) -> bool:
        cut = self._request(order).cut
        return "features" not in cut or not self._checker.is_usable(cut)

    def is_sound(self, stored: Stored) -> bool:
        return self.archives.is_sound(stored)

    @contextlib.contextmanager
    def open(self, orders: list[Order]) -> Iterator[Callable[[Order], MadeArray]]:
        torch.set_num_threads(1)  # more would only fight the other workers, and can hang after a fork
        requests = {order.id: self._request(order) for order in orders}
        clips = [request.clip() for request in requests.values()]
        with (
            self.archives.open() as archive,
            contextlib.closing(compute(self.method.recipe, clips, self.method.batch_duration)) as outcomes,
        ):
            yield lambda order: self._store(archive, order, requests[order.id].record_name, next(outcomes))

    @functools.cached_property
    def _checker(self) -> FeatureChecker:
        return FeatureChecker()

    def _request(self, order: Order) -> Request:
        request: Request = pickle.loads(self.requests[order.id])
        if os.getcwd() != self.start_folder:  # as on a cluster
            for source in audio_sources(request.cut):
                source["source"] = os.path.join(self.start_folder, source["source"])
            for reference in all_references(request.cut):
                if locate(reference.path_text).is_relative():
                    reference.fields["storage_path"] = os.path.join(self.start_folder, reference.path_text)
        return request

    def _store(self, archive: TaskArchive, order: Order, name: str, outcome: Outcome) -> MadeArray:
        if isinstance(outcome, SourceError):
            raise outcome
        values, channels = outcome
        layout, slabs = self.method.encode(values)
        holds = {
            Remark.CHANNELS: channels > 1,
            Remark.NOT_FINITE: not np.isfinite(values).all(),
            Remark.COARSE: layout.codec.lossy and describe_loss(values, layout.tick_power),
        }
        stored, written_bytes = archive.store(order, name, layout, slabs)
        return MadeArray(stored, written_bytes, 0, {}, frozenset(remark for remark in holds if holds[remark]))
