"""Small charts as SVG. Users' text stays out of them: titles are written by the page, which escapes them."""

import io
import math

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

MOST_POINTS = 500
STYLE = {"svg.fonttype": "none", "font.size": 8, "axes.spines.top": False, "axes.spines.right": False}
Point = tuple[int, float, float]  # Step, value, and the margin of its interval.


def chart(points: list[Point], colour: str = "#2463b4", behind: list[Point] | None = None) -> str:
    """A curve by step with its interval. `behind` is drawn in grey, for comparison."""
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.3, 1.9))
        axes = figure.add_axes((0.18, 0.2, 0.78, 0.71))
        if behind:
            axes.plot(*_thin(behind)[:2], color="#999999", linewidth=1, linestyle="--", marker="." * (len(behind) == 1))
        steps, values, margins = _thin(points)
        if len(points) == 1:
            axes.errorbar(steps, values, np.nan_to_num(margins), color=colour, capsize=4)
            axes.set_xticks(steps)
        else:
            axes.fill_between(steps, values - margins, values + margins, color=colour, alpha=0.15, linewidth=0)
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.plot(steps, values, color=colour, linewidth=1.4, marker="." * (len(points) <= 30))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-3, 5))
        axes.grid(axis="y", color="#eeeeee")
        axes.set_xlabel("step", labelpad=1)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _thin(points: list[Point]) -> np.ndarray:
    """Long curves are averaged over runs of steps."""
    table, size = np.array(points, dtype=float), math.ceil(len(points) / MOST_POINTS)
    table[~(np.abs(table) < 1e100)] = np.nan
    return np.array([table[start : start + size].mean(0) for start in range(0, len(table), size)]).T
