"""Lhotse's classes and functions, with types that mypy can check.

Lhotse ships no type information, so mypy takes a name imported from it for ``Any``. When the program runs, the names
here are Lhotse's own. For mypy they are declared below, with only the members that the strategy uses.

They are declared as they are once the loader has planned a batch. Before that, a cut whose ``has_features`` is false
has None for its ``features``, ``num_frames``, ``num_features`` and ``frame_shift``.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol, TypeAlias

import torch

from ..codec.layout import Array

__all__ = [
    "Cut",
    "DataCut",
    "Extractor",
    "Features",
    "MixTrack",
    "MixedCut",
    "PaddingCut",
    "Recording",
    "compute_num_frames",
    "fastcopy",
]

if TYPE_CHECKING:
    from dataclasses import dataclass
    from typing import TypeVar

    _Manifest = TypeVar("_Manifest")

    def fastcopy(dataclass_obj: _Manifest, **changes: object) -> _Manifest: ...

    def compute_num_frames(duration: float, frame_shift: float, sampling_rate: int) -> int: ...

    @dataclass
    class Features:
        type: str
        num_frames: int
        num_features: int
        frame_shift: float
        sampling_rate: int
        start: float
        duration: float
        storage_type: str
        storage_path: str
        storage_key: str  # bytes for features in memory, which only Lhotse reads

        @property
        def end(self) -> float: ...
        def load(self, start: float, duration: float) -> Array: ...

    class Recording:
        duration: float
        transforms: list[object] | None

    class _AnyCut:
        id: str
        duration: float
        sampling_rate: int
        num_channels: int
        has_features: bool
        has_recording: bool
        num_frames: int
        num_features: int
        frame_shift: float

        def load_audio(self) -> Array: ...
        def load_features(self) -> Array: ...
        def pad(self, *, num_frames: int, direction: str) -> "Cut": ...

    class DataCut(_AnyCut):
        """A ``MonoCut`` or a ``MultiCut``."""

        start: float
        end: float
        features: Features
        features_type: str
        recording: Recording | None
        custom: dict[str, object] | None

        def to_dict(self) -> dict[str, object]: ...

    class PaddingCut(_AnyCut):
        feat_value: float

    class MixTrack:
        cut: "Cut"
        offset: float
        snr: float | None

    class MixedCut(_AnyCut):
        tracks: list[MixTrack]
        features_type: str
        transforms: list[object] | None

else:
    from lhotse import Features, Recording
    from lhotse.cut import MixedCut, MixTrack, PaddingCut
    from lhotse.cut.data import DataCut
    from lhotse.utils import compute_num_frames, fastcopy

Cut: TypeAlias = DataCut | MixedCut | PaddingCut


class Extractor(Protocol):
    """The part of a ``FeatureExtractor`` that the package uses."""

    name: str

    @property
    def frame_shift(self) -> float: ...
    def feature_dim(self, sampling_rate: int) -> int: ...
    def extract(self, samples: Array, sampling_rate: int) -> Array | torch.Tensor: ...
    def extract_batch(self, samples: list[torch.Tensor], sampling_rate: int) -> Iterable[Array | torch.Tensor]: ...
