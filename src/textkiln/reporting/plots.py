"""The report's figures, as images that lie within the page."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_MOST_POINTS = 2000
_HEADLINE_METRICS = ("rougel", "bleu", "chrf", "meteor", "lese1", "accuracy", "loss", "collapsed")
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser draws the text, so names in any script show
    "svg.hashsalt": "textkiln",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class _Plot:
    image = ""

    @contextmanager
    def axes(self, x_label: str, y_label: str) -> Iterator[Axes]:
        with matplotlib.rc_context(_STYLE):
            figure = Figure(figsize=(8, 3.2), layout="constrained")
            axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
            axes.grid(alpha=0.25)
            yield axes
            figure.legend(loc="outside right upper")
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
        self.image = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def loss_curves(lines: list[dict[str, Any]], restarts: list[int]) -> str:
    plot, thinned = _Plot(), lines[:: 1 + len(lines) // _MOST_POINTS]
    with plot.axes("step", "loss (nats)") as axes:
        dot = "." if len(thinned) < 20 else None
        axes.plot([line["step"] for line in thinned], [line["loss"] for line in thinned], marker=dot, label="training")
        for corpus in dict.fromkeys(name for line in lines for name in line.get("valid", ())):
            points = [
                (line["step"], line["valid"][corpus]["loss"]) for line in lines if corpus in line.get("valid", ())
            ]
            axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=f"validation: {corpus}")
        for index, step in enumerate(sorted(set(restarts))):
            axes.axvline(step, color="grey", linestyle=":", linewidth=0.8, label=None if index else "restart")
    return plot.image


def comparisons(runs: list[dict[str, Any]]) -> dict[str, str]:
    """Figures that span runs, by title."""
    figures = {
        "Accuracy by noise level": _by_noise_level(runs),
        "Score by pretraining step": _by_pretraining_step(runs),
    }
    return {title: image for title, image in figures.items() if image}


def _final_rows(run: dict[str, Any]) -> list[dict[str, Any]]:
    """Of the last export, on the test split if there is one."""
    last = run["rows"][-1] if run["rows"] else {}
    return [row for row in run["rows"] if (row["step"], row["split"]) == (last["step"], last["split"])]


def _by_noise_level(runs: list[dict[str, Any]]) -> str:
    plot = _Plot()
    levels = {run["name"]: [row for row in _final_rows(run) if row["subset"].startswith("noise=")] for run in runs}
    if any(levels.values()):
        with plot.axes("noise level (time)", "accuracy") as axes:
            for name, rows in ((name, rows) for name, rows in levels.items() if rows):
                times = [float(row["subset"].removeprefix("noise=")) for row in rows]
                axes.plot(
                    times,
                    [row["metrics"]["accuracy"] for row in rows],
                    marker="o",
                    label=f"{name} ({rows[0]['split']})",
                )
    return plot.image


def _by_pretraining_step(runs: list[dict[str, Any]]) -> str:
    """A line for each set of runs that differ only in their seed and in the step that they start from."""
    families: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for run in runs:
        if "start" in run and run["rows"]:
            families[run["start"]["run"], run["start"]["family"]].append(run)
    lines = [members for members in families.values() if len({run["start"]["step"] for run in members}) > 1]
    plot = _Plot()
    if lines:
        with plot.axes("pretraining steps", "score") as axes:
            for members in lines:
                overall = [[row for row in _final_rows(run) if row["subset"] == "all"][-1] for run in members]
                metric = next(name for name in _HEADLINE_METRICS if name in overall[0]["metrics"])
                steps = np.array([run["start"]["step"] for run in members])
                values = np.array([row["metrics"][metric] for row in overall])
                name = min(run["name"] for run in members).split(f"_{members[0]['start']['run']}")[0]
                label = f"{name}: {overall[0]['split']} {metric}"
                means = [values[steps == step].mean() for step in np.unique(steps)]
                (line,) = axes.plot(np.unique(steps), means, marker="o", label=label)
                axes.plot(steps, values, ".", alpha=0.4, color=line.get_color())
    return plot.image
