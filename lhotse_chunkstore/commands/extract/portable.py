"""How a user's extractor reaches a worker: pickled, or else built there from its config if that is seen to work."""

import contextlib
import functools
from typing import Any

import cloudpickle

from ...features.lhotse_types import Extractor
from ...features.settings import from_config, give_the_same_values
from ...jobs.job import JobError


class PortableExtractor:
    """An extractor that travels to workers as plain bytes.

    ``multiprocessing`` would send its tensors through torch's shared memory, a descriptor for each, in each task.
    """

    def __init__(self, extractor: Extractor | None, rate: int, pickled: bytes = b"") -> None:
        #: A sampling rate at which it can be tried.
        self.rate = rate
        self._extractor, self._pickled = extractor, pickled
        #: Why it cannot be pickled, once that is known.
        self._obstacle = ""

    def get(self) -> Extractor:
        return self._extractor or _unpickled(self._pickled)

    def freeze(self) -> None:
        """Pickles it now, if it can be. One that loads its model at its first call may not pickle after that."""
        if not (self._pickled or self._obstacle):
            try:
                self._pickled = cloudpickle.dumps(self._extractor)
            except Exception as error:  # an object may refuse with any, as torch's weight normalisation does
                self._obstacle = str(error).partition("\n")[0].rstrip(".") or type(error).__name__

    def __reduce__(self) -> tuple[Any, ...]:
        self.freeze()
        self._pickled = self._pickled or self._pickled_config()
        return PortableExtractor, (None, self.rate, self._pickled)

    def _pickled_config(self) -> bytes:
        """Returns bytes from which the extractor is built anew. Raises JobError unless that gives the same values."""
        with contextlib.suppress(Exception):  # its class can raise anything
            pickled: bytes = cloudpickle.dumps(_BuiltOnArrival(self.get()))
            if give_the_same_values(self.get(), cloudpickle.loads(pickled), self.rate):
                return pickled
        raise JobError(
            f"The extractor cannot be sent to other processes ({self._obstacle}), and its config does not build the "
            "same one again. Use one job, or have its class load the model that its config names."
        )


class _BuiltOnArrival:
    """What unpickles to a new extractor with the class and the config of this one."""

    def __init__(self, extractor: Extractor) -> None:
        self._extractor = extractor

    def __reduce__(self) -> tuple[Any, ...]:
        return from_config, (type(self._extractor), getattr(self._extractor, "config", None))


@functools.lru_cache(1)  # every task of a job brings the same bytes
def _unpickled(pickled: bytes) -> Extractor:
    extractor: Extractor = cloudpickle.loads(pickled)
    return extractor
