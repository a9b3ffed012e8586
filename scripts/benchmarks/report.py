"""Turns a saved result into Markdown, through the Jinja templates in templates/."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .results import Result, is_rough
from .tables import table


def render(template: str, result: Result) -> str:
    """The result's keys are the template's variables."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(number=_number, times=_times, table=_table)
    text = environment.get_template(f"{template}.md.j2").render(result).strip()
    if is_rough(result):
        return f"**A rough run, at {result['scale']:g} of the full scale. Do not rely on these figures.**\n\n{text}"
    return text


def _number(value: float, decimals: int = 0) -> str:
    return f"{value:,.{decimals}f}"


def _times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"


def _table(text: str) -> str:
    """Each line of the table starts with "|" and may run over several lines of the template. The first is the header.

    A line of the template that continues the one before starts with "+" in place of "|".
    """
    lines: list[list[str]] = []
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith("|"):
            lines.append([])
        lines[-1] += [cell.strip() for cell in line[1:].split("|")]
    return table(lines[0], lines[1:]) + "\n"
