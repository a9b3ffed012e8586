"""A cut as an extraction sees it: what in it gets features, and where those go.

Cuts stay plain data, so that unknown fields survive.
"""

import dataclasses
import math
import pickle
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from lhotse import AudioSource, Features, Recording
from lhotse.cut import MixedCut, MixTrack, MonoCut, PaddingCut
from lhotse.cut.set import deserialize_cut
from lhotse.utils import compute_num_samples

from ...jobs.job import SourceError
from ...manifests import marks
from ...manifests.items import Item
from ...plugin.lhotse_internals import audible_tracks

#: The types of cuts that have audio or features of their own. Old manifests say "Cut" for "MonoCut".
_DATA_CUTS = ("MonoCut", "MultiCut", "Cut")
_MIX = "MixedCut"
_PADDING = "PaddingCut"
#: The limit of a duration, which is a year. It keeps a nonsensical one out of the arithmetic.
_LONGEST_SECONDS = 365 * 24 * 3600
#: The errors that reading the fields of a malformed cut raises, here or in Lhotse.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, AssertionError, ArithmeticError, RecursionError)


def _field_names(manifest_class: type, *without: str) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(manifest_class) if field.name not in without)


#: The fields of each of Lhotse's manifests that decide the samples or the features.
_RECORDING_FIELDS = _field_names(Recording, "id")
_SOURCE_FIELDS = _field_names(AudioSource)
_TRACK_FIELDS = _field_names(MixTrack, "cut", "tag")
_FEATURES_FIELDS = _field_names(Features)
_PADDING_FIELDS = ("duration", "sampling_rate", "feat_value", "num_samples")
#: The fields that Lhotse knows, in a track and in its cut.
_KNOWN_FIELDS = {"type", *(name for each in (MixTrack, MixedCut, MonoCut, PaddingCut) for name in _field_names(each))}


class MixPolicy(Enum):
    """The choice of what becomes of a mixed cut.

    One with transforms of its own is always mixed, since they apply to the mix.
    """

    #: It becomes a ``MonoCut`` with the features of its mixed audio, and no recording.
    MIX = auto()
    #: Each track gets features.
    KEEP_TRACKS = auto()
    #: It keeps its tracks if one of them has features already, and is otherwise mixed.
    KEEP_STORED_TRACKS = auto()


class CutTiming(NamedTuple):
    """A cut's place in its recording, as a features manifest gives it."""

    start: float
    duration: float
    sampling_rate: int


class CutFields(NamedTuple):
    """The fields of a cut, or of one inside a mix. Whatever reads them may raise one of ``MALFORMED``."""

    #: The cut's own fields, and not a copy: changing them changes the manifest's item.
    fields: Item
    #: The track that holds it, and has the last word on its type.
    track: Item | None = None

    @property
    def type(self) -> str:
        found = (self.track or self.fields).get("type")
        if found not in (*_DATA_CUTS, _MIX, _PADDING):
            raise ValueError("it is neither a cut nor a recording" if found is None else f"its type is {found!r:.80}")
        return str(found)

    @property
    def is_padding(self) -> bool:
        return self.type == _PADDING

    @property
    def has_features(self) -> bool:
        return self.type in _DATA_CUTS and self.fields.get("features") is not None

    @property
    def has_audio(self) -> bool:
        return all(leaf.is_padding or leaf.fields.get("recording") for leaf in self.leaves())

    @property
    def has_several_channels(self) -> bool:
        channels = (leaf.fields.get("channel") for leaf in self.leaves())
        return any(isinstance(each, list) and len(each) > 1 for each in channels)

    @property
    def channel_count(self) -> int:
        """The number of channels in its audio."""
        channels = (leaf.fields.get("channel") for leaf in self.leaves())
        return len({channel for each in channels if isinstance(each, list) for channel in each}) or 1

    @property
    def is_transformed_mix(self) -> bool:
        """Whether it is a mix with transforms of its own, or has one inside it."""
        if self.type != _MIX:
            return False
        return bool(self.fields.get("transforms")) or any(track.is_transformed_mix for track in self.tracks())

    @property
    def custom(self) -> Item:
        """A copy of its custom fields."""
        return dict(self.fields.get("custom") or {})

    @property
    def transforms(self) -> list[Item]:
        """The transforms of its recording."""
        return list((self.fields.get("recording") or {}).get("transforms") or [])

    def tracks(self) -> list["CutFields"]:
        """Returns the cuts of a mix's tracks.

        Old manifests keep a muted reference for the SNRs apart from the tracks. It comes last.
        """
        reference = [self.fields["snr_reference"]] if "snr_reference" in self.fields else []
        return [CutFields(track["cut"], track) for track in (*self.fields["tracks"], *reference)]

    def leaves(self) -> Iterator["CutFields"]:
        """Yields every cut in it that is not a mix, padding too."""
        if self.type == _MIX:
            for track in self.tracks():
                yield from track.leaves()
        else:
            yield self

    def audible_leaves(self) -> list["CutFields"]:
        """Returns the cuts in it that are neither mixes, nor padding, nor muted."""
        if self.type != _MIX:
            return [] if self.is_padding else [self]
        tracks = (CutFields(track["cut"], track) for track in self.fields["tracks"] if not track.get("mute"))
        return [leaf for track in tracks for leaf in track.audible_leaves()]

    def timing(self) -> CutTiming:
        """Returns its timing, with the duration rounded to whole samples."""
        fields = self.fields
        if self.type == _MIX:
            mix = to_lhotse(self.audio_only())
            start, duration, rate = 0, mix.duration, mix.sampling_rate
        elif self.is_padding:
            start, duration, rate = 0, fields["duration"], fields["sampling_rate"]
        else:
            rate = (fields.get("recording") or fields["features"])["sampling_rate"]
            start, duration = fields["start"], fields["duration"]
        rate = _whole(rate)
        are_numbers = type(rate) is int and isinstance(start, (int, float)) and isinstance(duration, (int, float))
        if not (are_numbers and rate > 0 and math.isfinite(start) and 0 <= duration < _LONGEST_SECONDS):
            raise ValueError(
                f"it has start {start!r}, duration {duration!r} and sampling rate {rate!r}. It needs two numbers of "
                "seconds, and an integer above 0"
            )
        return CutTiming(start, round(compute_num_samples(duration, rate) / rate, 8), rate)

    def audio_only(self, custom_field: str = "") -> Item:
        """Returns a copy with only the fields that decide its samples, and one custom field if that is named.

        Lhotse would refuse any field that it does not know.
        """
        fields = self.fields
        cut: Item = {"id": "", "type": "MonoCut" if self.type == "Cut" else self.type}
        if custom_field and self.type != _MIX:
            custom = _only(fields.get("custom") or {}, (custom_field,))
            if custom:
                cut["custom"] = custom
        if self.is_padding:
            return cut | _only(fields, _PADDING_FIELDS)
        if self.type == _MIX:
            tracks = []
            for each in self.tracks():
                tracks.append(_only(each.track or {}, _TRACK_FIELDS) | {"cut": each.audio_only(custom_field)})
            if "snr_reference" in fields:
                cut["snr_reference"] = tracks.pop()
            return cut | {"tracks": tracks} | _only(fields, ("transforms",))
        if recording := fields.get("recording"):
            sources = [_only(source, _SOURCE_FIELDS) for source in recording["sources"]]
            cut["recording"] = _only(recording, _RECORDING_FIELDS) | {"id": "", "sources": sources}
        return cut | {name: fields[name] for name in ("start", "duration", "channel")}

    def audio_and_features(self) -> Item:
        """Returns ``audio_only`` with its id, its features and its marks. It must have features."""
        cut = self.audio_only()
        cut["id"] = self.fields["id"]
        cut["features"] = _only(self.fields["features"], _FEATURES_FIELDS)
        if isinstance(cut["features"].get("storage_key"), bytes):  # an array in memory
            cut["features"].setdefault("storage_path", "")
        for mark in marks.MARKS:
            marks.set_mark(cut, mark, marks.mark_of(self.fields, mark))
        marks.set_mark(cut, marks.SHAR_SEGMENT, marks.is_shar_segment(self.fields))
        return cut

    def arrays_to_pad(self) -> list[str]:
        """Returns the custom arrays of a mix that run along time. As one cut, it needs each padded and stored anew.

        It also raises now what ``set_features`` would raise when all the work is done.
        """
        if self.type != _MIX:
            return []
        _, custom = self._audible_labels(to_lhotse(self.audio_only()))
        for name, value in custom.items():
            if isinstance(value, dict) and "sources" in value and not custom.get(f"{name}_unaligned"):
                raise SourceError(
                    f"as one cut, the mix would not line up with its recording {name!r}. Give --keep-tracks"
                )
        return [name for name, value in custom.items() if isinstance(value, dict) and "temporal_dim" in value]

    def set_features(self, features: Item, padded: dict[str, Item]) -> None:
        """Gives the cut its features, as Lhotse's ``compute_and_store_features`` does.

        ``padded`` has the new arrays for ``arrays_to_pad``.
        """
        if self.type == _MIX:
            self._become_mono_cut(features, padded)
        else:
            self.fields["features"] = features | {"channels": self.fields["channel"]}

    def _become_mono_cut(self, features: Item, padded: dict[str, Item]) -> None:
        """Turns a mix into one cut, which takes over the fields of its tracks that Lhotse does not know."""
        name, mix = self.fields["id"], to_lhotse(self.audio_only())
        supervisions, custom = self._audible_labels(mix)
        for field, array in padded.items():
            custom[field] = custom[field] | {"array": custom[field]["array"] | array, "start": 0}
        for leaf in self.leaves():
            for holder in (leaf.fields, leaf.track or {}):
                for field in [each for each in holder if each not in _KNOWN_FIELDS]:
                    self.fields.setdefault(field, holder[field])
        for field in ("tracks", "transforms", "snr_reference"):
            self.fields.pop(field, None)
        self.fields.update(
            start=0,
            duration=mix.duration,
            channel=0,
            supervisions=[each | {"recording_id": name} for each in supervisions],
            features=features | {"recording_id": name, "channels": 0},
            custom={field: value for field, value in custom.items() if field not in marks.MARKS},
            type="MonoCut",
        )
        if self.track:
            self.track["type"] = "MonoCut"

    def _audible_labels(self, audio: Any) -> tuple[list[Item], Item]:
        """Returns its supervisions and custom fields, as Lhotse gathers them from a mix.

        ``audio`` is its ``audio_only``, as a Lhotse cut.
        """
        if self.is_padding:  # its custom fields are the values to pad the others' arrays with
            return [], {}
        if self.type != _MIX:
            return list(self.fields.get("supervisions") or []), self.custom
        supervisions: list[Item] = []
        custom: Item = {}
        audible = {id(track) for track in audible_tracks(audio.tracks)}
        for inner, track in zip(self.tracks(), audio.tracks, strict=True):
            if id(track) in audible:
                own_supervisions, own_custom = inner._audible_labels(track.cut)
                supervisions += [each | {"start": round(each["start"] + track.offset, 8)} for each in own_supervisions]
                custom |= own_custom
        return supervisions, custom | self.custom


def cuts_to_extract(cut: CutFields, mix_policy: MixPolicy) -> Iterator[CutFields]:
    """Yields what gets features of its own: the cut, or else its tracks in their order, padding too."""
    if _keeps_tracks(cut, mix_policy):
        for track in cut.tracks():
            yield from cuts_to_extract(track, MixPolicy.KEEP_TRACKS)
    else:
        yield cut


def to_lhotse(cut: Item) -> Any:
    """Returns the Lhotse cut for some plain data.

    Lhotse takes its argument apart, so it gets a copy. Pickle makes one several times faster than ``deepcopy``.
    """
    return deserialize_cut(pickle.loads(pickle.dumps(cut)))


def _keeps_tracks(cut: CutFields, mix_policy: MixPolicy) -> bool:
    if cut.type != _MIX or mix_policy is MixPolicy.MIX or cut.fields.get("transforms"):
        return False
    return mix_policy is MixPolicy.KEEP_TRACKS or any(leaf.has_features for leaf in cut.leaves())


def _whole(number: Any) -> Any:
    """Returns an integer for a float such as 16000.0, as pandas writes it, and anything else as it is."""
    return int(number) if type(number) is float and number.is_integer() else number


def _only(fields: Item, names: tuple[str, ...]) -> Item:
    """Returns those of the named fields that have a value."""
    return {name: fields[name] for name in names if fields.get(name) is not None}
