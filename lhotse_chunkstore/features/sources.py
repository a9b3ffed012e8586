"""What a command takes from a cut in order to open and check its arrays. It imports neither Lhotse nor torch."""

from ..backends.check import Declared
from ..backends.lilcom_arithmetic import Readings
from ..manifests.items import Item
from ..manifests.references import Reference
from ..manifests.timing import rows_loaded
from .types import feature_type

#: The fields of a cut that decide its features.
_AUDIO_FIELDS = ("start", "duration", "channel", "recording", "features", "custom")


def declared_by(reference: Reference) -> Declared:
    """Returns what ``check`` holds an array to, from a manifest's reference to it."""
    if not reference.is_features:
        return Declared(reference.declared_shape)
    name = str(reference.fields.get("type"))
    return Declared(reference.declared_shape, name, feature_type(name).largest, rows_loaded(reference))


def audio_of(reference: Reference) -> Item | None:
    """Returns what ``ask_cut`` needs of the cut whose features these are, or None if there is no audio to ask."""
    cut = reference.cut
    if not (cut and cut.get("recording")):
        return None
    return {name: cut[name] for name in _AUDIO_FIELDS if name in cut}


def ask_cut(cut: Item, readings: Readings) -> bool | None:
    """Serves every command as its ``AskCut``. Few files need it, so only those wait for Lhotse to be imported."""
    from .arithmetic import is_fused_by_manifest

    return is_fused_by_manifest(cut, readings)
