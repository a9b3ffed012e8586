"""The limits on what a manifest may hold, and what a message says past each.

Each limit is far above what Lhotse writes, and bounds the memory that one cut takes.
"""

from typing import Any

#: The most characters in one cut. Ten hours with word and phone alignments have about half as many.
LONGEST_ITEM = 1 << 26
#: The most lists and objects in one cut, each of which takes 100 bytes or more. Those ten hours have half a million.
MOST_CONTAINERS = 2_000_000
#: The most levels of nesting in one cut. A mix inside a mix adds three. Python's own parsers fail near 1,000.
DEEPEST_NESTING = 200
#: The most bytes, after gunzip, in each format whose file is one document. Lhotse needs ten times that in memory, or a
#: hundred times for YAML.
LARGEST_FILE = {"json": 1 << 31, "yaml": 1 << 28}
#: The largest factor by which aliases may enlarge a YAML file.
LARGEST_EXPANSION = 100

# The cause and the remedy for a cut that is past a limit, with no full stop.
TOO_LONG = (
    f"it is over the limit of {LONGEST_ITEM:,} characters for one cut. Check that the file is a manifest, and that "
    "each line of a .jsonl holds one cut"
)
TOO_MANY_CONTAINERS = f"it is over the limit of {MOST_CONTAINERS:,} lists and objects for one cut. Split the cut"
TOO_DEEP = f"it is nested over the limit of {DEEPEST_NESTING} levels. Flatten its custom fields"
TOO_EXPANDED = f"aliases make the file over the limit of {LARGEST_EXPANSION} times larger. Use fewer"
NO_MEMORY = "there is not enough memory to read it. Allow the job more, or split the cut"


def is_too_deep(item: Any) -> bool:
    """Returns whether an item's lists and objects are nested deeper than ``DEEPEST_NESTING``."""
    level = [item]
    for _ in range(DEEPEST_NESTING + 1):
        containers = [node for node in level if type(node) in (dict, list)]
        if not containers:
            return False
        level = []
        for node in containers:
            level.extend(node.values() if type(node) is dict else node)
    return True
