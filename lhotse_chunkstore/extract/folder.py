"""One extraction's share of a storage folder, in which others may be writing at the same time."""

import os
import re

import xxhash

from ..archive.paths import settings_file_name
from ..features.provenance import read_settings
from ..features.settings import ExtractorSettings
from ..jobs.job import FileNames
from ..manifests.formats import without_ending
from ..manifests.writing import replacing
from ..storage.locations import locate

#: At 4 bytes per character, an archive's whole name stays within 255.
_LONGEST_STEM = 48


class JobFolder:
    """``path`` goes into the output as it is spelt, so that a relative path stays relative."""

    def __init__(self, path: str, output: str) -> None:
        self.path = path
        self.real_path = locate(path).canonical()
        self.output = output
        self._saved = False
        stem = re.sub(r"[^\w.+-]|^[.-]", "_", without_ending(os.path.basename(output)))[:_LONGEST_STEM]
        # Outputs in two folders can have one name. The way from here to there survives a move of the whole tree.
        way = os.path.relpath(os.path.realpath(output), self.real_path)
        self._name = f"{stem}-{xxhash.xxh3_64_hexdigest(os.fsencode(way))[:8]}"

    def file_names(self, settings: ExtractorSettings) -> FileNames:
        return FileNames(f".{self._name}.sqlite", f".{self._name}.lock", f"{self._name}-{settings.id}-")

    def save_settings(self, settings: ExtractorSettings) -> None:
        """Jobs with the same extractor share the file, and write the same bytes."""
        path = os.path.join(self.real_path, settings_file_name(settings.id))
        if not self._saved and read_settings(settings.id, path) is None:
            with replacing(path) as write:
                write(settings.to_yaml())
        self._saved = True
