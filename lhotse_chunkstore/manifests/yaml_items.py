"""The parser of YAML manifests, which builds one item at a time and within the limits."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import yaml

from ..errors import ManifestError
from . import limits
from .formats import NotAList
from .items import name_line

#: The characters that a value counts as besides its own, since its node takes far more memory than its text.
_NODE_SIZE = 64


def yaml_items(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    """Yields each item of a YAML list with its line. Raises NotAList for other YAML, and ManifestError for bad."""
    try:
        loader_class = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML may be built without libyaml
        parser = loader_class(text)
        parser.get_event()  # the stream starts
        if isinstance(parser.get_event(), yaml.StreamEndEvent):
            return
        if not isinstance(parser.get_event(), yaml.SequenceStartEvent):
            raise NotAList(f"{path}: it is not a list of cuts or features. Check the path.")
        composer = _BoundedComposer(parser, path)
        while not parser.check_event(yaml.SequenceEndEvent):
            line = parser.peek_event().start_mark.line + 1
            # Built one by one, so that items that share an anchor do not share objects.
            yield line, parser.construct_document(composer.compose_item())
        parser.get_event()  # the list ends
        parser.get_event()  # the document ends
        if not parser.check_event(yaml.StreamEndEvent):
            raise ValueError("it holds more than one document")
    except (ManifestError, UnicodeError):
        raise
    except (yaml.YAMLError, ValueError) as error:  # an impossible date is a ValueError
        has_own_tags = isinstance(error, yaml.constructor.ConstructorError)  # as a program's settings may
        error_class = NotAList if has_own_tags else ManifestError
        cause = " ".join(str(error).split())
        raise error_class(f"{path}: it is not valid YAML ({cause}). Mend it.") from None


class _Extent(NamedTuple):
    """The size in characters and the levels of nesting of a node, with its aliases written out."""

    size: int
    height: int


class _BoundedComposer(yaml.composer.Composer):
    """PyYAML's composer, made to measure as it goes. The one in C has no limits, and overflows the stack."""

    def __init__(self, parser: Any, path: str) -> None:
        super().__init__()
        self._parser, self._path = parser, path
        #: The extent of each anchor's node, once that is complete.
        self._extents: dict[str, _Extent] = {}
        #: The size of the file so far, as it is written and with its aliases written out.
        self._written_size = self._expanded_size = 0
        #: The expanded size at which the current item started.
        self._item_start = 0
        #: The depth of the current node, and the greatest depth that is reached inside it.
        self._depth = self._deepest = 0

    def __getattr__(self, name: str) -> Any:
        """Takes what it lacks from the parser, since a composer expects to be a parser and a resolver too."""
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
        start, deepest = self._expanded_size, self._deepest
        self._deepest = 0
        size = _NODE_SIZE + len(getattr(event, "value", ""))
        height = 0 if isinstance(event, yaml.ScalarEvent) else 1
        self._count(event, size, _Extent(size, height))
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            self._extents[event.anchor] = _Extent(self._expanded_size - start, self._deepest - self._depth)
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, event: Any, written: int, extent: _Extent) -> None:
        """Adds a node or an alias to the totals, and raises ManifestError if one is then over its limit."""
        self._written_size += written
        self._expanded_size += extent.size
        self._deepest = max(self._deepest, self._depth + extent.height)
        if self._deepest > limits.DEEPEST_NESTING:
            raise self._refusal(event, limits.TOO_DEEP)
        if self._expanded_size > limits.LARGEST_EXPANSION * self._written_size + limits.LONGEST_ITEM // 4:
            raise self._refusal(event, limits.TOO_EXPANDED)
        if self._expanded_size - self._item_start > limits.LONGEST_ITEM:
            raise self._refusal(event, limits.TOO_LONG)

    def _refusal(self, event: Any, cause: str) -> ManifestError:
        return ManifestError(f"{name_line(self._path, event.start_mark.line + 1)}: {cause}.")
