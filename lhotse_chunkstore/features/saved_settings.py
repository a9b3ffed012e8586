"""Finds the settings that ``extract`` saved beside its archives, and remembers them for when the files are gone."""

import contextlib
import functools
import os
import time

from ..archive.names import LARGEST_SETTINGS_FILE, settings_file_name
from ..errors import ChunkStoreError
from ..storage.locations import FileByPath, locate, path_to_read
from ..storage.shared_memory import SharedMemory
from .extractors import guess_extractor
from .kinds import FeatureKind
from .settings import ExtractorSettings, WrongExtractor

#: The number of settings that processes can share, and the bytes for each. A corpus has few extractors. Settings that
#: find no slot, or are too long for one, stay in their own process.
_SLOTS = 16
_SLOT_BYTES = 2048
#: The seconds after which settings that were not found are looked for again, perhaps beside another archive.
_RETRY_SECONDS = 10


def read_settings(settings_id: str, archive: str) -> ExtractorSettings | None:
    """Returns the settings of this id from their file, or None if there is none.

    It looks beside the archive, and if that is a link, beside its target. A file that was changed does not count.
    """
    archive = path_to_read(archive)
    for beside in dict.fromkeys([archive, locate(archive).canonical()]):
        file = FileByPath(os.path.join(os.path.dirname(beside), settings_file_name(settings_id)))
        with contextlib.suppress(ChunkStoreError, WrongExtractor):
            content = file.read(0, min(file.size(), LARGEST_SETTINGS_FILE + 1))
            settings = ExtractorSettings.from_yaml(content)
            if settings.id == settings_id:
                return settings
    return None


@functools.lru_cache(_SLOTS)
def usual_settings(kind: FeatureKind) -> ExtractorSettings | None:
    """Returns a kind's settings if they are those of the guess for it, and otherwise None.

    Settings that have their defaults need no file, since their id tells that the guess is right.
    """
    try:
        guess = ExtractorSettings.of(guess_extractor(kind))
    except WrongExtractor:
        return None
    as_typed = ExtractorSettings.from_fields(guess.fields() | {"frame_shift": round(kind.frame_shift, 3)})
    spellings = (guess, guess.at_any_rate(), as_typed, as_typed.at_any_rate())
    return next((each for each in spellings if each.id == kind.settings_id), None)


class SettingsFinder:
    """A finder of saved settings that remembers them in shared memory.

    What one process finds, the others learn, and so do the DataLoader workers of later epochs.
    """

    def __init__(self) -> None:
        self._memory = SharedMemory(bytes(_SLOTS * _SLOT_BYTES))
        self._last_missed: dict[str, float] = {}

    def find(self, settings_id: str, archive: str | None) -> ExtractorSettings | None:
        """Returns the settings of this id from memory or from beside the ``archive``, if any is given, or else None."""
        for slot in range(_SLOTS):
            # A slot that two processes wrote at once matches no id, so it needs no lock.
            if (known := self._in_slot(slot)).id == settings_id:
                return known
        if archive is None or time.time() - self._last_missed.get(settings_id, 0) < _RETRY_SECONDS:
            return None
        settings = read_settings(settings_id, archive)
        if settings is None:
            self._last_missed[settings_id] = time.time()
        else:
            self._share(settings)
        return settings

    def _in_slot(self, slot: int) -> ExtractorSettings:
        content = self._memory.buffer[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES]
        return ExtractorSettings(content.rstrip(b"\0").decode(errors="replace"))

    def _share(self, settings: ExtractorSettings) -> None:
        """Puts settings in a free slot, if there is one and they fit.

        Each id starts at a slot of its own, so that processes which find different settings seldom meet.
        """
        first = int(settings.id[1:], 16)
        slots = ((first + step) % _SLOTS for step in range(_SLOTS))
        slot = next((each for each in slots if self._in_slot(each).text in ("", settings.text)), None)
        content = settings.text.encode().ljust(_SLOT_BYTES, b"\0")
        if slot is not None and len(content) == _SLOT_BYTES:
            self._memory.buffer[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES] = content
