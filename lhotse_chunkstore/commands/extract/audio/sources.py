"""The audio sources of a task, each of which stays open until its last cut is loaded."""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator

from ....jobs.job import JobError
from ....manifests.items import Item
from ....plugin.lhotse_audio import Decoded
from .decoders import CommandOutput, Decoder, open_file

#: The most sources that stay open between cuts. Each can hold a temporary file of its audio.
_MOST_OPEN = 32
#: The endings of files that Lhotse walks or decodes from their start for each cut.
_SLOW_ENDINGS = (".mp3", ".m4a", ".m4b", ".mp4", ".aac", ".wma", ".webm", ".mkv", ".mov", ".avi", ".wmv", ".flv")
#: The seconds that are decoded past the end of a source's last cut, for rounding and for the context of a window.
_MARGIN_SECONDS = 1.0


def is_slow(kind: str, name: str) -> bool:
    """Returns whether Lhotse goes through a source from its start for each cut, by its type and its path or command."""
    return kind == "command" or (kind == "file" and name.lower().endswith(_SLOW_ENDINGS))


def sources_of(cut: Item) -> Iterator[tuple[Item, tuple[str, str]]]:
    """Yields the type and the name of each file and command of a cut, each after the cut or the track that has it."""
    if "recording" in cut:
        for source in cut["recording"]["sources"]:
            if source.get("type") in ("file", "command") and isinstance(source.get("source"), str):
                yield cut, (source["type"], source["source"])
    for track in cut.get("tracks", ()):
        yield from sources_of(track["cut"])


class Source:
    """A file or a command, which is opened when it is first read. Reading is safe across threads."""

    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name = kind, name
        #: The cuts and tracks that are loaded from it, each after its position in the task.
        self.uses: list[tuple[int, Item]] = []
        #: How many of those have been loaded, and how many are being loaded now.
        self.served = self.users = 0
        self.decoder: Decoder | None = None
        self._closing: contextlib.ExitStack | None = None
        self._lock = threading.Lock()

    def read(self, offset: float, duration: float | None) -> Decoded | None:
        """Returns what Lhotse's audio backend would, or None to leave the read to that, as after any failure."""
        try:
            with self._lock:
                if self._closing is None:
                    self._open()
            return self.decoder.read(offset, duration) if self.decoder else None
        except JobError:
            raise
        except Exception:  # every audio library has exceptions of its own
            return None

    def close(self) -> None:
        if self._closing:
            self._closing.close()
        self.decoder = self._closing = None

    def _open(self) -> None:
        self._closing = closing = contextlib.ExitStack()
        try:
            if self.kind == "command":
                self.decoder = CommandOutput(self.name, closing)
            else:
                self.decoder = open_file(self.name, self._reach, closing)
        except JobError:  # so that no other thread takes it for a source that is left to Lhotse
            self.close()
            raise

    def _reach(self) -> float:
        """Returns the seconds from its start within which its cuts lie, or 0 if only one is left."""
        if len(self.uses) - self.served == 1:
            return 0
        return max(_end_in_source(cut) for _, cut in self.uses) + _MARGIN_SECONDS


class TaskSources:
    """The sources of some cuts, which may be loaded in any order and on any threads."""

    def __init__(self, cuts: Iterable[Item]) -> None:
        #: The sources by their types and names.
        self._sources: dict[tuple[str, str], Source] = {}
        for position, cut in enumerate(cuts):
            for holder, key in sources_of(cut):
                if key not in self._sources:
                    self._sources[key] = Source(*key)
                self._sources[key].uses.append((position, holder))
        #: Those that are open, and that no cut is using now.
        self._idle: set[Source] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def of(self, cut: Item) -> Iterator[dict[tuple[str, str], Source]]:
        """Gives the sources of one of the cuts, by their types and names, for as long as it takes to load it."""
        used = [self._sources[key] for _, key in sources_of(cut)]
        with self._lock:
            for source in used:
                source.users += 1
                self._idle.discard(source)
        try:
            yield {(source.kind, source.name): source for source in used}
        finally:
            with self._lock:
                for source in used:
                    self._release(source)

    def close(self) -> None:
        for source in self._idle:
            source.close()

    def _release(self, source: Source) -> None:
        source.users -= 1
        source.served += 1
        if source.served == len(source.uses):
            source.close()
        elif not source.users:
            self._idle.add(source)
        if len(self._idle) > _MOST_OPEN:
            least_missed = max(self._idle, key=_order_of_closing)
            self._idle.remove(least_missed)
            least_missed.close()


def _order_of_closing(source: Source) -> tuple[bool, int]:
    """Returns a key that is largest for a quick source, and then for the one whose next cut comes last."""
    next_position, _ = source.uses[source.served]
    return not is_slow(source.kind, source.name), next_position


def _end_in_source(cut: Item) -> float:
    """Returns the second of its source at which a cut ends, before any change of speed."""
    transforms = cut["recording"].get("transforms") or ()
    speed = math.prod(each["kwargs"]["factor"] for each in transforms if each["name"] in ("Speed", "Tempo"))
    return float((cut["start"] + cut["duration"]) * speed)
