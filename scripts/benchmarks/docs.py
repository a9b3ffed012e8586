"""Keeps the figures in the docs equal to the saved results.

A page leaves room for a template between two comments. The first word of the template's name is the benchmark
whose result fills it:

    <!-- generated from scripts/benchmarks/templates/speed-readme.md.j2 -->
    <!-- end of generated text -->
"""

import re
from collections.abc import Mapping
from pathlib import Path

from . import charts, report
from .results import Result

RESULTS = "docs/results"
_PAGES = ("README.md", "docs/reference/performance.md")
_BLOCK = re.compile(
    r"(?P<start><!-- generated from \S+/(?P<template>[\w-]+)\.md\.j2 -->).*?(?P<end><!-- end of generated text -->)",
    re.DOTALL,
)


def update(root: Path, saved: Mapping[str, Result]) -> None:
    """``saved`` has a result for each benchmark's name. The blocks of a benchmark that it lacks are left empty."""
    for page in _PAGES:
        (root / page).write_text(_filled(root / page, saved), encoding="utf-8")
    for benchmark in saved.keys() & charts.FILE_NAMES.keys():
        charts.draw(benchmark, saved[benchmark], root / RESULTS)


def stale_files(root: Path, saved: Mapping[str, Result]) -> list[str]:
    stale = [page for page in _PAGES if (root / page).read_text(encoding="utf-8") != _filled(root / page, saved)]
    for benchmark, file_name in charts.FILE_NAMES.items():
        if benchmark in saved and not charts.is_drawn_from(saved[benchmark], root / RESULTS / file_name):
            stale.append(f"{RESULTS}/{file_name}")
    return stale


def _filled(page: Path, saved: Mapping[str, Result]) -> str:
    def fill(block: re.Match[str]) -> str:
        benchmark = block["template"].split("-")[0]
        if benchmark not in saved:
            return f"{block['start']}\n{block['end']}"
        return f"{block['start']}\n\n{report.render(block['template'], saved[benchmark])}\n\n{block['end']}"

    return _BLOCK.sub(fill, page.read_text(encoding="utf-8"))
