"""The items of a YAML list, with their line numbers, one at a time."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import yaml

from ..errors import ManifestError
from .formats import (
    DEEPEST_NESTING,
    LARGEST_EXPANSION,
    LONGEST_ITEM,
    NOT_UTF8,
    TOO_DEEP,
    TOO_LONG,
    NotAList,
    first_undecoded,
)
from .items import name_line

#: A value counts as this many characters besides its own, since its node takes far more memory than its text.
_NODE_SIZE = 64


def yaml_items(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    try:
        parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(_CheckedText(text, path))
        parser.get_event()
        if isinstance(parser.get_event(), yaml.StreamEndEvent):
            return
        if not isinstance(parser.get_event(), yaml.SequenceStartEvent):
            raise NotAList(f"{path}: it is not a list of cuts or features. Check the path.")
        composer = _BoundedComposer(parser, path)
        while not parser.check_event(yaml.SequenceEndEvent):
            line = parser.peek_event().start_mark.line + 1
            # Built one by one, so that items that share an anchor do not share objects.
            yield line, parser.construct_document(composer.compose_item())
        parser.get_event()
        parser.get_event()
        if not parser.check_event(yaml.StreamEndEvent):
            raise ValueError("it holds more than one document")
    except (ManifestError, UnicodeError):
        raise
    except (yaml.YAMLError, ValueError) as error:  # an impossible date is a ValueError
        has_own_tags = isinstance(error, yaml.constructor.ConstructorError)  # as a program's settings may
        raise (NotAList if has_own_tags else ManifestError)(
            f"{path}: it is not valid YAML ({' '.join(str(error).split())}). Mend it."
        ) from None


class _CheckedText:
    def __init__(self, text: IO[str], path: str) -> None:
        self._text, self.name, self._line = text, path, 1

    def read(self, size: int = -1, /) -> str:
        block = self._text.read(size)
        bad = first_undecoded(block)
        self._line += block.count("\n", 0, bad)
        if bad is not None:
            raise ManifestError(f"{name_line(self.name, self._line)}: {NOT_UTF8}.")
        return block


class _Extent(NamedTuple):
    """Of a node, with its aliases written out."""

    size: int
    height: int


class _BoundedComposer(yaml.composer.Composer):
    """PyYAML's composer, measuring as it goes. The one in C has no limits, and overflows the stack."""

    def __init__(self, parser: Any, path: str) -> None:
        super().__init__()
        self._parser, self._path = parser, path
        self._extents: dict[str, _Extent] = {}
        self._written_size = self._expanded_size = self._item_start = self._depth = self._deepest = 0

    def __getattr__(self, name: str) -> Any:
        """A composer expects to be a parser and a resolver too."""
        vars(self)[name] = getattr(self._parser, name)
        return vars(self)[name]

    def compose_item(self) -> Any:
        self._item_start = self._expanded_size
        return self.compose_node(None, 0)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self._parser.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if event.anchor not in self._extents:
                raise self._refusal(event, "an alias stands inside its own anchor, so it has no end. Remove it")
            self._count(event, _NODE_SIZE, self._extents[event.anchor])
            return node
        start, deepest, self._deepest = self._expanded_size, self._deepest, 0
        size, height = _NODE_SIZE + len(getattr(event, "value", "")), not isinstance(event, yaml.ScalarEvent)
        self._count(event, size, _Extent(size, height))
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._extents[event.anchor] = _Extent(self._expanded_size - start, self._deepest - self._depth)
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, event: Any, written: int, extent: _Extent) -> None:
        self._written_size += written
        self._expanded_size += extent.size
        self._deepest = max(self._deepest, self._depth + extent.height)
        if self._deepest > DEEPEST_NESTING:
            raise self._refusal(event, TOO_DEEP)
        if self._expanded_size > LARGEST_EXPANSION * self._written_size + LONGEST_ITEM // 4:
            raise self._refusal(
                event, f"aliases make the file over the limit of {LARGEST_EXPANSION} times larger. Use fewer"
            )
        if self._expanded_size - self._item_start > LONGEST_ITEM:
            raise self._refusal(event, TOO_LONG)

    def _refusal(self, event: Any, cause: str) -> ManifestError:
        return ManifestError(f"{name_line(self._path, event.start_mark.line + 1)}: {cause}.")
