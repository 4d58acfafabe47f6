"""The report's figures, as images that lie within the page."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_MOST_POINTS = 2000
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
    return {}
