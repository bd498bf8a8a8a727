"""The plots of docs/layouts.md."""

from pathlib import Path
from typing import Any

#: By case, then by contender.
Results = dict[str, dict[str, float]]

LAYOUTS = ("partitioned", "commitlog")
PEER = "confluent-kafka"

_COLORS = {"partitioned": "#0072b2", "commitlog": "#d55e00", PEER: "#999999"}


def draw(table: str, results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4, 2.9), layout="constrained")
    {"sending": _sending, "queues": _queues, "seeks": _seeks}[table](figure, results)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _sending(figure: Any, results: Results) -> None:
    for axes, (case, rates) in zip(figure.subplots(1, 3), results.items(), strict=True):
        for name, rate in rates.items():
            bars = axes.bar(name, rate, color=_COLORS[name], label=name)
            axes.bar_label(bars, [_short(rate)])
        axes.set(title=case, xticks=[], yticks=[], ymargin=0.12)
    figure.axes[0].set_ylabel("records a second")


def _queues(figure: Any, results: Results) -> None:
    for axes, fsync in zip(figure.subplots(1, 2, sharey=True), ("False", "True"), strict=True):
        cases = {
            f"{int(case.split('/')[0]):,}": rates
            for case, rates in results.items()
            if case.endswith(fsync)
        }
        for name in LAYOUTS:
            rates = [rates[name] for rates in cases.values()]
            axes.plot(list(cases), rates, "o-", color=_COLORS[name], label=name)
        axes.set(title=f"fsync={fsync}", xlabel="queues", yscale="log", xmargin=0.08)
        axes.yaxis.set_major_formatter(lambda rate, _: _short(rate))
        axes.grid(axis="y", alpha=0.3)
    figure.axes[0].set_ylabel("records a second")


def _seeks(figure: Any, results: Results) -> None:
    for axes, (case, times) in zip(figure.subplots(1, 3), results.items(), strict=True):
        sizes = sorted({int(contender.split("/")[1]) for contender in times})
        for shift, name in zip((-0.2, 0.2), LAYOUTS, strict=True):
            heights = [times[f"{name}/{size}"] * 1e6 for size in sizes]
            bars = axes.bar([shift, 1 + shift], heights, 0.4, color=_COLORS[name], label=name)
            axes.bar_label(bars, [f"{height:,.0f}" for height in heights], fontsize=9)
        axes.set_xticks([0, 1], [f"{_short(size)} records" for size in sizes])
        axes.set(title=case, yticks=[], ymargin=0.12)
    figure.axes[0].set_ylabel("µs (lower is better)")


def _short(number: float) -> str:
    return f"{number / 1e6:.3g} M" if number >= 999_500 else f"{number / 1e3:.3g} k"
