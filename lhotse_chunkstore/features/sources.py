"""What a command takes from a cut in order to open and check its arrays. It imports neither Lhotse nor torch."""

from collections.abc import Iterator

from ..backends.base import ArrayReader, SourceArray
from ..backends.check import Declared, check
from ..backends.lilcom_arithmetic import Readings
from ..backends.table import Finder, backend_for
from ..errors import own_words
from ..failures import Problem, failure_of
from ..manifests.formats import format_of
from ..manifests.items import Entry, Item
from ..manifests.references import Address, Reference, memory_references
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


def source_array(reference: Reference, address: Address, finder: Finder) -> SourceArray:
    """Returns the array that a reference names, ready for a worker. ``address`` is its canonical one."""
    backend, cut = finder.backend(address.storage_type), reference.cut
    audio = None
    if backend.may_hold_lilcom and cut and cut.get("recording"):
        audio = {name: cut[name] for name in _AUDIO_FIELDS if name in cut}
    return SourceArray(backend, finder.path_to_open(address), address.key, declared_by(reference), audio)


def ask_cut(cut: Item, readings: Readings) -> bool | None:
    """Serves every command as its ``AskCut``. Few files need it, so only those wait for Lhotse to be imported."""
    from .arithmetic import is_fused_by_manifest

    return is_fused_by_manifest(cut, readings)


def with_memory_checked(manifest: str, entries: Iterator[Entry]) -> Iterator[Entry]:
    """Gives an entry a problem if it holds an array itself, as only one in YAML can, and that array is damaged."""
    if format_of(manifest) != "yaml":
        return entries
    return (entry._replace(problem=entry.problem or _problem_in_memory(entry.item)) for entry in entries)


def _problem_in_memory(item: Item) -> Problem | None:
    for reference in memory_references(item):
        storage_type, data = reference.fields["storage_type"], reference.fields["storage_key"]
        try:
            with ArrayReader() as reader:
                contents = reader.open(SourceArray(backend_for(storage_type), "", data)).contents()
        except Exception as error:  # every backend's library has exceptions of its own
            text = f"its {storage_type} array cannot be read: {own_words(error)[:300]}. Extract the cut again"
            return Problem(failure_of(error), text)
        if problem := check(declared_by(reference), contents):
            return problem
    return None
