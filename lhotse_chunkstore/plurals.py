"""Counts in English."""

import re

_FORMS = re.compile(r"\[(?:([^][|]*)\|)?([^][|]*)\]")


def counted(count: int, text: str) -> str:
    """Returns the count, and then the text in the form that agrees with it.

    ``[one|many]`` gives both forms, and ``[many]`` is left out for one. So "cut[s] [was|were] read" gives
    "1 cut was read" or "1,200 cuts were read". Keep paths and names out of the text, since they can hold brackets.
    """
    return f"{count:,} " + _FORMS.sub(r"\1" if count == 1 else r"\2", text)
