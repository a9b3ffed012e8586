"""A benchmark's saved result: its figures, and the conditions under which they were measured."""

import json
import re
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def path(folder: Path, benchmark: str) -> Path:
    return folder / f"{benchmark}.json"


def save(folder: Path, benchmark: str, result: Result) -> None:
    # Six significant digits are more than any timing here can repeat.
    rounded = json.loads(json.dumps(result), parse_float=lambda digits: float(f"{float(digits):.6g}"))
    text = json.dumps(rounded, indent=2)
    # A list of numbers goes on one line.
    text = re.sub(r"\[[-+.,\de\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    path(folder, benchmark).write_text(text + "\n")


def load(folder: Path, benchmark: str) -> Result:
    result: Result = json.loads(path(folder, benchmark).read_text())
    return result


def is_rough(result: Result) -> bool:
    return bool(result["scale"] < 1)
