"""Totals over archives, from their headers alone."""

import math
from collections import Counter
from dataclasses import dataclass, field

from ..archive.listing import Record
from ..archive.scanning import Gap


@dataclass
class Summary:
    archives: int = 0
    arrays: int = 0
    frames: int = 0
    values: int = 0
    bytes: int = 0
    damaged_bytes: int = 0
    unfinished_bytes: int = 0
    #: Arrays by codec, tick_power and dtype.
    codecs: Counter[tuple[str, int | None, str]] = field(default_factory=Counter)

    @property
    def bits_per_value(self) -> float | None:
        return self.bytes * 8 / self.values if self.values else None

    def add(self, item: Record | Gap) -> None:
        if isinstance(item, Record):
            self.arrays += 1
            self.frames += item.shape[0] if item.shape else 0
            self.values += math.prod(item.shape)
            self.codecs[item.codec, item.tick_power, item.dtype.name] += 1
        elif item.unfinished:
            self.unfinished_bytes += item.size
        else:
            self.damaged_bytes += item.size
