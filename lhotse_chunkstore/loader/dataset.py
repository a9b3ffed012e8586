"""``K2SpeechRecognitionDataset``, which is Lhotse's with a faster strategy and a faster ``SpecAugment``."""

import functools
import logging
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen

import torch
from lhotse import CutSet
from lhotse.dataset import K2SpeechRecognitionDataset as _Lhotses
from lhotse.dataset import PrecomputedFeatures, SpecAugment
from lhotse.dataset.input_strategies import BatchIO
from torch.utils.data import get_worker_info

from ..plugin.lhotse_internals import executor_type_of
from ..redaction import LOG
from ..storage.shared_memory import SharedMemory
from . import spec_augment
from .memory import empty_result
from .strategy import PrecomputedWithFallback, allocating_with


class K2SpeechRecognitionDataset(_Lhotses):
    """Lhotse's dataset of this name, with its arguments and its batches, in less time.

    With no strategy, or exactly Lhotse's ``PrecomputedFeatures``, its ``input_strategy`` is a
    ``PrecomputedWithFallback``, which computes or refuses features that are absent, stale or damaged. Exactly Lhotse's
    ``SpecAugment`` is applied in place, with the same random draws. Any other strategy, transform or subclass is left
    alone. In a DataLoader worker, the batch is built in shared memory.
    """

    def __init__(
        self,
        return_cuts: bool = False,
        cut_transforms: list[Callable[[CutSet], CutSet]] | None = None,
        input_transforms: list[Callable[[torch.Tensor], torch.Tensor]] | None = None,
        input_strategy: BatchIO | None = None,
    ) -> None:
        if input_strategy is None:
            input_strategy = PrecomputedFeatures()
        self._replaced_the_strategy = type(input_strategy) is PrecomputedFeatures
        if self._replaced_the_strategy:
            input_strategy = PrecomputedWithFallback(None, input_strategy.num_workers, executor_type_of(input_strategy))
        super().__init__(return_cuts, cut_transforms, input_transforms, input_strategy)
        #: One byte, which workers share, so that the line is logged once and not in each epoch.
        self._has_logged = SharedMemory(bytes(1))

    def __getitem__(self, cuts: CutSet) -> dict[str, object]:
        self._log_once()
        get_batch = super().__getitem__ if self._has_another_base() else self._stand_in().__getitem__
        batch: dict[str, object] = get_batch(cuts)
        return batch

    def __getstate__(self) -> dict[str, object]:
        if get_spawning_popen() is not None:  # a spawned worker does not have this process's log handlers
            self._log_once()
        return self.__dict__

    def _has_another_base(self) -> bool:
        """Returns whether a subclass has put another ``__getitem__`` before Lhotse's. That one needs this object."""
        return super().__getitem__.__func__ is not _Lhotses.__getitem__

    def _stand_in(self) -> _Lhotses:
        """Returns Lhotse's dataset with our faster parts, for one batch. This one keeps the user's own objects."""
        strategy, transforms = self.input_strategy, []
        # Any other strategy or transform may keep the tensor that it returns, so that one must not be changed.
        in_place = type(strategy) is PrecomputedWithFallback
        for transform in self.input_transforms:
            if spec_augment.can_replace(transform):
                transforms.append(functools.partial(_augment, transform, in_place))
            else:
                transforms.append(transform)
                in_place = False
        if in_place:  # all the way, so the strategy's tensor is the one that is returned
            strategy = allocating_with(strategy, empty_result)
        stand_in = _Lhotses(self.return_cuts, self.cut_transforms, transforms, strategy)
        stand_in.hdf5_fix = self.hdf5_fix
        return stand_in

    def _log_once(self) -> None:
        worker = get_worker_info()
        if self._has_logged.buffer[0] or (worker is not None and worker.id > 0) or not LOG.isEnabledFor(logging.INFO):
            return
        self._has_logged.buffer[0] = 1
        replaced = []
        if self._replaced_the_strategy and type(self.input_strategy) is PrecomputedWithFallback:
            replaced.append("PrecomputedFeatures by PrecomputedWithFallback")
        if not self._has_another_base() and any(map(spec_augment.can_replace, self.input_transforms)):
            replaced.append("SpecAugment by a faster one")
        LOG.info(
            "lhotse-chunkstore's K2SpeechRecognitionDataset replaced %s.",
            ", and ".join(replaced) or f"nothing, and loads through {type(self.input_strategy).__name__}",
        )


def _augment(
    transform: SpecAugment, in_place: bool, features: torch.Tensor, supervision_segments: torch.Tensor
) -> torch.Tensor:
    """Returns what the transform would. Unless it may work ``in_place``, it copies the batch first."""
    if features.ndim != 3 or features.dtype != torch.float32 or not features.is_cpu or features.requires_grad:
        augmented: torch.Tensor = transform(features, supervision_segments=supervision_segments)
        return augmented
    if not in_place:
        features = empty_result(*features.shape).copy_(features)
    spec_augment.augment(transform, features, supervision_segments)
    return features
