"""A fair sample of a stream, in bounded memory."""

import random
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Sample(Generic[_T]):
    """The same stream gives the same sample."""

    def __init__(self, size: int) -> None:
        self.members: list[_T] = []
        self.offered = 0
        self._size = size
        self._random = random.Random(0)

    def offer(self, make: Callable[[], _T]) -> None:
        """``make`` is called only for one that is taken."""
        self.offered += 1
        if len(self.members) < self._size:
            self.members.append(make())
        elif (place := self._random.randrange(self.offered)) < self._size:
            self.members[place] = make()
