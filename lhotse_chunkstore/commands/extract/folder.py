"""An extraction's files in the storage folder. An earlier extraction resumes only while their names stay the same."""

import os
import re

import xxhash

from ...archive.contents import record_at
from ...archive.names import settings_file_name
from ...features.saved_settings import read_settings
from ...features.settings import ExtractorSettings
from ...jobs.arrays import MadeArray
from ...jobs.job import FileNames
from ...manifests.formats import without_ending
from ...manifests.items import Item
from ...manifests.references import STORAGE_FIELDS
from ...manifests.writer import replacing
from ...storage.locations import locate

#: The most characters of the output's name that go into file names. At 4 bytes each, an archive's stays within 255.
_LONGEST_STEM = 48


class JobFolder:
    """One extraction's share of a storage folder, in which others may be writing at the same time."""

    def __init__(self, path: str, output: str) -> None:
        #: The folder as the user spelt it. It goes into the output so, and a relative path stays relative.
        self.path = path
        self.real_path = locate(path).canonical()
        #: The output manifest, after which the job's files are named.
        self.output = output
        self._has_settings = False
        output_name = without_ending(os.path.basename(output))
        stem = re.sub(r"[^\w.+-]|^[.-]", "_", output_name)[:_LONGEST_STEM]
        # Outputs in two folders can have one name. The path from here to there survives a move of the whole tree.
        relative_output = os.path.relpath(os.path.realpath(output), self.real_path)
        self._name = f"{stem}-{xxhash.xxh3_64_hexdigest(os.fsencode(relative_output))[:8]}"

    def file_names(self, settings: ExtractorSettings) -> FileNames:
        """Returns the names of the job's journal and lock, and the mark of its archives."""
        return FileNames(f".{self._name}.sqlite", f".{self._name}.lock", f"{self._name}-{settings.id}-")

    def save_settings(self, settings: ExtractorSettings) -> None:
        """Writes the extractor's settings beside the archives, unless they are there.

        Jobs with the same extractor share the file, and write the same bytes.
        """
        path = os.path.join(self.real_path, settings_file_name(settings.id))
        if not self._has_settings and read_settings(settings.id, path) is None:
            with replacing(path) as write:
                write(settings.to_yaml())
        self._has_settings = True

    def shape_of(self, array: MadeArray) -> tuple[int, ...]:
        """Returns the shape of an array, which it reads from the archive."""
        return record_at(os.path.join(self.real_path, array.file), array.key).shape

    def storage_fields(self, array: MadeArray) -> Item:
        """Returns the fields by which a manifest points to an array."""
        address = array.storage_type, os.path.join(self.path, array.file), array.key
        return dict(zip(STORAGE_FIELDS, address, strict=True))
