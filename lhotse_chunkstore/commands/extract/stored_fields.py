"""An array that a cut has in a custom field already, and whether a repair may keep it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...features.kinds import NOTHING_STORED
from ...features.stored import is_out_of_step
from ...manifests.items import Item
from ...manifests.references import Reference
from .field_shape import FieldShape, slack

#: The seconds by which Lhotse lets a cut start before its temporal array.
_START_TOLERANCE = 1e-5


class StoredField(NamedTuple):
    """An ``Array`` or a ``TemporalArray``, as plain data."""

    manifest: Item

    @classmethod
    def of(cls, value: object) -> "StoredField | None":
        """Returns the array that a custom field's value describes, or None if it is something else."""
        array = value.get("array", value) if isinstance(value, dict) else None
        is_array = isinstance(array, dict) and "storage_type" in array and "shape" in array
        return cls(value) if is_array and isinstance(value, dict) else None

    @property
    def reference(self) -> Reference:
        return Reference(self.manifest.get("array", self.manifest), self.manifest)

    @property
    def is_temporal(self) -> bool:
        return "array" in self.manifest

    @property
    def start(self) -> float:
        start: float = self.manifest["start"]
        return start

    @property
    def frames(self) -> int:
        return int(self.reference.fields["shape"][self.manifest["temporal_dim"]])

    def serves(self, start: float, duration: float) -> bool:
        """Returns whether it is well formed, and has the frames of a cut with these times."""
        reference = self.reference
        if reference.fields["storage_type"] in NOTHING_STORED or reference.declared_shape is None:
            return False
        if not self.is_temporal:
            return True
        try:
            shift = self.manifest["frame_shift"]
            end = self.start + (self.frames + 1) * shift  # one more, for the rounding of the cut's times
            return bool(self.start - _START_TOLERANCE <= start and start + duration <= end + slack(shift))
        except (LookupError, TypeError):
            return False

    def is_stale(self, transforms: Sequence[Item]) -> bool:
        """Returns whether ``extract`` computed it for audio at another speed than these transforms give."""
        storage_type, path, key = self.reference.address
        return is_out_of_step(storage_type, str(path), key, transforms)

    def differs_from(self, shape: FieldShape) -> str | None:
        """Returns how its manifest shows that it is no result of this shape, or None if it may be."""
        declared = self.reference.declared_shape or ()
        axis = self.reference.time_axis
        shift = self.manifest["frame_shift"] if self.is_temporal else 0.0
        if axis == shape.time_axis and shape.allows(declared) and math.isclose(shift, shape.frame_shift, rel_tol=1e-3):
            return None
        new = _describe(shape.example, shape.time_axis, shape.frame_shift)
        return f"they have {_describe(declared, axis, shift)}, and the extractor gives {new}"


def _describe(shape: tuple[int, ...], time_axis: int | None, frame_shift: float) -> str:
    lengths = ", ".join("frames" if axis == time_axis else str(length) for axis, length in enumerate(shape))
    return f"shape ({lengths})" + ("" if time_axis is None else f" at a frame shift of {frame_shift:g} s")
