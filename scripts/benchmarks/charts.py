"""The two pictures in the docs."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

OURS, OTHERS = "#c2410c", "#475569"
Series = dict[str, list[list[tuple[float, float, float]]]]


def size_against_time(path: Path, bits: dict[str, float], microseconds: dict[str, float]) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    floor = 0.0
    for name in sorted(bits, key=microseconds.__getitem__):
        x, y = bits[name], microseconds[name]
        colour, height = OURS if name.startswith("chunkstore") else OTHERS, y
        if x < 16:  # the lilcom backends nearly coincide, so their labels are spread out
            floor = height = max(y, floor * 1.2)
        axes.scatter(x, y, color=colour, zorder=3)
        line = {"arrowstyle": "-", "color": "#cbd5e1", "relpos": (0, 0.5)}
        axes.annotate(name, (x, y), (x + 1.2, height), color=colour, va="center", arrowprops=line)
    axes.set(xlim=(0, 40), yscale="log", ylim=(min(microseconds.values()) * 0.7, floor * 1.3))
    axes.set(xlabel="bits a value", ylabel="microseconds to read 13 s", title="Lower left is better")
    axes.set_yticks(
        [tick for tick in (50, 100, 200, 500, 1000, 2000) if axes.get_ylim()[0] < tick < axes.get_ylim()[1]]
    )
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def soak(path: Path, series: Series) -> None:
    """``series`` has, for each backend and worker, samples of (reads, megabytes, descriptors)."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for column, (axes, label) in enumerate(
        zip(figure.subplots(1, 2), ["private memory, MB", "open descriptors"], strict=True), 1
    ):
        for number, (name, workers) in enumerate(series.items()):
            for worker, samples in enumerate(workers):
                style = {
                    "color": OURS if name == "chunkstore" else OTHERS,
                    "linestyle": ":" if number > 1 else "-",
                }
                x, y = [each[0] / 1000 for each in samples], [each[column] for each in samples]
                axes.plot(x, y, label=None if worker else name, linewidth=1.2, **style)
        axes.set(xlabel="thousands of reads", title=f"Each worker's {label}", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=110)
