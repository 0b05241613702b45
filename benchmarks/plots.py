"""The manual's plots."""

from statistics import geometric_mean

from matplotlib.figure import Figure
from tables import OURS, grouped

BLUE, ORANGE, GREY = "#1f6fb2", "#e08214", "#9a9a9a"


def families(run, path):
    groups = grouped([result for result in run["results"] if result["threads"] == 1], "family")
    means = {
        family: [geometric_mean(result["speed_ups"][i] for result in members) for i in (0, 1)]
        for (family,), members in groups.items()
    }
    order = sorted(means, key=lambda family: -means[family][1])
    figure = Figure((8, 3.4), layout="constrained")
    axes = figure.subplots()
    series = (
        ("convert, against aten", BLUE),
        ("freeze, against the fastest of four libraries", ORANGE),
    )
    for i, (label, colour) in enumerate(series):
        places = [place + 0.4 * i - 0.2 for place in range(len(order))]
        bars = axes.bar(places, [means[f][i] for f in order], 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", label_type="edge", padding=-13, color="white")
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_xticks(range(len(order)), order)
    axes.set_ylabel("times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def whisper(run, path):
    results = [r for r in run["results"] if r["threads"] == 1 and r["batch"] == 1]
    figure = Figure((8, 2.6), layout="constrained")
    for axes, result in zip(figure.subplots(1, len(results)), results, strict=True):
        times = {name: t * 1e3 for name, t in result["seconds"].items() if name != "naive"}
        colours = [BLUE if name in OURS else GREY for name in times]
        axes.bar_label(
            axes.barh(list(times), list(times.values()), color=colours), fmt="%.2f", padding=2
        )
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set(title=result["layer"], xlabel="milliseconds")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
