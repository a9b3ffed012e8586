"""The audio of a task's cuts. A source in which seeking is slow is decoded once for all of them."""

from ...manifests.items import Item

#: The endings of files that Lhotse decodes from their start for each cut.
_SLOW_ENDINGS = (".mp3", ".m4a", ".m4b", ".mp4", ".aac", ".wma", ".webm", ".mkv", ".mov", ".avi", ".wmv", ".flv")


def slow_source(cut: Item) -> str:
    """Returns the path or the command of a cut's first audio source if that is decoded once, or else "".

    Cuts with the same answer belong in one task. ``cut`` is as ``CutFields.audio_only`` gives it.
    """
    source = _first_source(cut)
    if source is None or not isinstance(name := source.get("source"), str):
        return ""
    kind = source.get("type")
    return name if kind == "command" or (kind == "file" and name.lower().endswith(_SLOW_ENDINGS)) else ""


def _first_source(cut: Item) -> Item | None:
    if "recording" in cut:
        return next(iter(cut["recording"]["sources"]), None)
    return next(filter(None, (_first_source(track["cut"]) for track in cut.get("tracks", ()))), None)
