"""The two pictures in the docs, each drawn from a saved result."""

import hashlib
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter
from PIL import Image

from .results import Result, is_rough

FILE_NAMES = {"speed": "size-against-time.png", "soak": "soak.png"}
_OURS, _OTHERS = "#c2410c", "#475569"
#: The pixels vary with Matplotlib's version and fonts, so a picture names its result in this field of the PNG.
_DIGEST_FIELD = "Result SHA-256"


def draw(benchmark: str, result: Result, folder: Path) -> None:
    figure = {"speed": _size_against_time, "soak": _soak}[benchmark](result)
    if is_rough(result):
        figure.suptitle(f"A rough run, at {result['scale']:g} of the full scale", color="red")
    figure.savefig(folder / FILE_NAMES[benchmark], dpi=110, metadata={_DIGEST_FIELD: _digest(result)})


def is_drawn_from(result: Result, path: Path) -> bool:
    if not path.exists():
        return False
    with Image.open(path) as image:
        return image.info.get(_DIGEST_FIELD) == _digest(result)


def _digest(result: Result) -> str:
    return hashlib.sha256(json.dumps(result).encode()).hexdigest()


def _size_against_time(result: Result) -> Figure:
    bits = result["bits_per_value"]
    microseconds = {name: result["microseconds"]["whole read"][name] for name in bits}
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    label_heights = {True: 0.0, False: 0.0}  # the highest so far, in the left half of the chart and in the right
    for name in sorted(bits, key=microseconds.__getitem__):
        x, y = bits[name], microseconds[name]
        colour = _OURS if name.startswith("chunkstore") else _OTHERS
        # Some backends nearly coincide, so each label keeps a distance from the one below it.
        is_left = x < 20
        height = label_heights[is_left] = max(y, label_heights[is_left] * 1.2)
        axes.scatter(x, y, color=colour, zorder=3)
        line = {"arrowstyle": "-", "color": "#cbd5e1", "relpos": (0, 0.5)}
        axes.annotate(name, (x, y), (x + 1.2, height), color=colour, va="center", arrowprops=line)
    axes.set(xlim=(0, 40), yscale="log", ylim=(min(microseconds.values()) * 0.7, max(label_heights.values()) * 1.3))
    axes.set_title("Lower left is better")
    axes.set_xlabel("size, in bits per value")
    axes.set_ylabel(f"microseconds to read a {result['mean_seconds']:.0f} s utterance")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _soak(result: Result) -> Figure:
    above_the_legend = ConstrainedLayoutEngine(rect=(0, 0.2, 1, 0.8))
    figure = Figure(figsize=(9, 4.2), layout=above_the_legend)
    panels = {"megabytes": "Each worker's private memory, in MB", "descriptors": "Each worker's open file descriptors"}
    for axes, (quantity, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for name, loader in result["loaders"].items():
            colour = _OURS if name == "chunkstore" or loader["our_strategy"] else _OTHERS
            style = ":" if loader["close_every"] or loader["our_strategy"] else "-"
            style = "--" if loader["field"] else style
            for number, worker in enumerate(loader["workers"]):
                x, y = [reads / 1000 for reads in worker["curve"]["reads"]], worker["curve"][quantity]
                axes.plot(x, y, label=None if number else name, linewidth=1.2, color=colour, linestyle=style)
        axes.set(xlabel="thousands of reads", title=title, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    lines, names = axes.get_legend_handles_labels()
    figure.legend(lines, names, loc="lower center", ncols=2, frameon=False)
    return figure
