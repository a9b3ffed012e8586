"""What a manifest may hold. Each limit is far above what Lhotse writes, and bounds the memory that one cut takes."""

from typing import Any

#: Characters in one cut. Ten hours with word and phone alignments have about half as many.
LONGEST_ITEM = 1 << 26
#: Lists and objects in one cut, each of which takes 100 bytes or more. Those ten hours have half a million.
MOST_CONTAINERS = 2_000_000
#: A mix inside a mix adds three levels. Python's own parsers fail near 1,000.
DEEPEST = 200
#: Bytes of a file that is one document, after gunzip. Lhotse needs ten times that in memory, or a hundred for YAML.
LARGEST_FILE = {"json": 1 << 31, "yaml": 1 << 28}
#: How many times larger aliases may make a YAML file.
LARGEST_EXPANSION = 100

TOO_LONG = (
    f"it is over the limit of {LONGEST_ITEM:,} characters for one cut. Check that the file is a manifest, and that "
    "each line of a .jsonl holds one cut"
)
TOO_MANY = f"it is over the limit of {MOST_CONTAINERS:,} lists and objects for one cut. Split the cut"
TOO_DEEP = f"it is nested over the limit of {DEEPEST} levels. Flatten its custom fields"
NO_MEMORY = "there is not enough memory to read it. Allow the job more, or split the cut"


def is_too_deep(item: Any) -> bool:
    level = [item]
    for _ in range(DEEPEST + 1):
        level = [node for node in level if type(node) in (dict, list)]
        if not level:
            return False
        level = [child for node in level for child in (node.values() if type(node) is dict else node)]
    return True
