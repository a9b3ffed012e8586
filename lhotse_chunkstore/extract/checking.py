"""Says whether a cut's stored features can stay. It reads their whole array, and asks the one check."""

import contextlib
import functools

from lhotse.features.io import get_reader

from ..backends.base import Format
from ..backends.check import Contents, check, raise_unless_about_the_data
from ..backends.files import OpenFile
from ..backends.formats import BUILT_IN
from ..backends.kaldi import Kaldi, location_of
from ..backends.registered import Registered
from ..backends.sources import Role, SourceArray, SourceGroup, SourceReader
from ..dataset.reading import NOTHING_STORED
from ..dataset.staleness import is_stale
from ..errors import forget_traceback
from ..features.types import declared_by
from ..manifests.reading import Item
from ..manifests.references import Address, Reference
from ..plugin.lhotse_internals import is_lhotses_own
from ..storage.path_map import path_to_read
from ..storage_types import OURS
from .targets import MALFORMED, Target, to_lhotse

#: A reader keeps a little for each array that it has opened, so a new one takes over after this many.
_ARRAYS_PER_READER = 256
#: The cuts of one long recording can be spread over many tasks.
_ARRAYS_REMEMBERED = 4096


@functools.lru_cache(_ARRAYS_REMEMBERED)
def _known_contents(run: str, address: Address) -> list[Contents | None]:
    """Returns the place for what an array holds. It is empty until the array is read, and has None if that failed."""
    return []


def format_of(storage_type: str) -> Format:
    """Returns how Lhotse would read it. Call it in the coordinator, since a worker may not have the user's readers."""
    reader = get_reader(storage_type)
    if storage_type in BUILT_IN and (storage_type in OURS or (reader and is_lhotses_own(reader))):
        return BUILT_IN[storage_type]
    form = Registered(storage_type)
    form.find_reader()
    return form


def as_lhotse_reads(stored: Item) -> Reference | None:
    """Returns the features of what ``Target.stored`` gives, unless they are malformed, a placeholder, or stale."""
    reference = Reference(stored["features"], stored["features"], stored)
    try:
        features = to_lhotse({name: value for name, value in stored.items() if name != "recording"}).features
        if features.storage_type in NOTHING_STORED or declared_by(reference).frames is None:
            return None
        return None if is_stale(features, Target(stored).transforms) or not reference.declared_shape else reference
    except MALFORMED:
        return None


class FeatureChecker(contextlib.ExitStack):
    """``run`` names the run, within which an array is read once however many cuts share it."""

    def __init__(self, run: str) -> None:
        super().__init__()
        self._run = run
        self._open_file = self.enter_context(OpenFile())
        self._start_afresh()

    def is_usable(self, stored: Item, form: Format | None) -> bool:
        """Takes what ``Target.stored`` gives, and its ``format_of``. Raises what says nothing against the data."""
        reference = as_lhotse_reads(stored)
        if reference is None or form is None:
            return False
        storage_type, path, key = reference.address
        address = Address(storage_type, path_to_read(str(path)), key)
        known = _known_contents(self._run, address)
        if not known:
            known.append(self._read(form, address, reference))
        contents = known[0]
        return contents is not None and check(declared_by(reference), contents) is None

    def _read(self, form: Format, address: Address, reference: Reference) -> Contents | None:
        if len(self._group.arrays) == _ARRAYS_PER_READER:
            self._start_afresh()
        _, path, key = address
        number = len(self._group.arrays)
        try:
            path = location_of(path, key) if isinstance(form, Kaldi) else path
            self._group.arrays[number] = SourceArray(form, path, key)
            self._group.roles[number] = Role("", declared_by(reference))
            self._group.largest_keys.setdefault(path, key)
            return self._reader.open(number).contents()
        except Exception as error:  # every backend's library has exceptions of its own
            raise_unless_about_the_data(error)
            forget_traceback(error)
            return None

    def _start_afresh(self) -> None:
        self._group = SourceGroup({}, {}, {})
        self._reader = SourceReader(self._group, self._open_file, ask_cut=None)
