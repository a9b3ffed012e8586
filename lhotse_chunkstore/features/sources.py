"""What a command that reads stored arrays takes from their cuts: what they declare, and the evidence of their audio."""

from ..backends.arithmetic import Readings
from ..backends.base import LilcomFormat
from ..backends.check import Declared
from ..backends.formats import BUILT_IN
from ..backends.shar import SharMembers
from ..backends.sources import Role
from ..manifests.items import Item
from ..manifests.references import Reference
from ..manifests.timing import rows_loaded
from .types import feature_type


def declared_by(reference: Reference) -> Declared:
    """Returns what ``check`` holds an array to, from a manifest's reference to it."""
    if not reference.is_features:
        return Declared(reference.declared_shape)
    name = str(reference.fields.get("type"))
    return Declared(reference.declared_shape, name, feature_type(name).largest, rows_loaded(reference))


#: The fields of a cut that decide its features.
_AUDIO_FIELDS = ("start", "duration", "channel", "recording", "features", "custom")


def role_of(reference: Reference, cut_id: str) -> Role:
    cut, form = reference.cut, BUILT_IN.get(reference.address.storage_type)
    if not (cut and cut.get("recording") and isinstance(form, (LilcomFormat, SharMembers))):
        return Role(cut_id, declared_by(reference))
    return Role(cut_id, declared_by(reference), {name: cut[name] for name in _AUDIO_FIELDS if name in cut})


def ask_cut(cut: Item, readings: Readings) -> bool | None:
    """The ``AskCut`` of every command. Few files need it, so only those wait for Lhotse to be imported."""
    from .stored import is_fused_by_manifest

    return is_fused_by_manifest(cut, readings)
