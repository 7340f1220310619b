"""Small charts as SVG. Users' text stays out of them: titles and keys are written by the page, which escapes them."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

MOST_POINTS = 500
STYLE = {"svg.fonttype": "none", "font.size": 8, "axes.spines.top": False, "axes.spines.right": False}
Point = tuple[int, float, float]  # Step, value, and the margin of its interval.
Range = tuple[float, float]
COLOURS = ("#2463b4", "#e08214", "#1b9e77", "#b0478f", "#6a51a3", "#8c6d31", "#17a2b8", "#666666")
_MOST_LABELS = 6
_ANY: Range = (-math.inf, math.inf)


def chart(
    points: list[Point],
    colour: str = "#2463b4",
    behind: list[Point] | None = None,
    best: int | None = None,
    bounds: Range = _ANY,
    scale: Range | None = None,
    chance: float | None = None,
) -> str:
    """A curve by step with its interval, and a ring at the `best` step. `behind` is drawn in grey, for comparison."""
    text = io.StringIO()
    with _axes(
        text, [point[0] for point in points], scale or common_scale([points, behind or [], _level(chance)], bounds)
    ) as axes:
        _draw_chance(axes, chance)
        if behind:
            axes.plot(*_thin(behind)[:2], color="#999999", linewidth=1, linestyle="--")
        steps, values, margins = _thin(points)
        low, high = np.clip([values - margins, values + margins], *bounds)
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.plot(steps, values, color=colour, linewidth=1.4, marker="." if len(points) <= 30 else "", clip_on=False)
        for step, value, _ in [point for point in points if point[0] == best and math.isfinite(point[1])]:
            axes.plot(step, value, "o", markersize=9, fillstyle="none", color="#1d232b", clip_on=False, gid="best")
    return text.getvalue()[text.getvalue().index("<svg") :]


def chart_together(curves: Sequence[list[Point]], bounds: Range = _ANY, chance: float | None = None) -> str:
    """A curve for each run, in the order of COLOURS. Past those they repeat, dashed. One point is a level line."""
    text = io.StringIO()
    scale = common_scale([*curves, _level(chance)], bounds)
    with _axes(text, sorted({point[0] for curve in curves for point in curve}), scale) as axes:
        _draw_chance(axes, chance)
        for index, points in reversed(list(enumerate(curves))):
            style = {"color": COLOURS[index % len(COLOURS)], "linestyle": "-" if index < len(COLOURS) else "--"}
            if len(points) == 1:
                axes.axhline(points[0][1], **style | {"linestyle": ":", "linewidth": 1})
            if points:
                marker = "." if len(points) <= 30 else ""
                steps, values, margins = _thin(points)
                if margins.any():
                    low, high = np.clip([values - margins, values + margins], *bounds)
                    axes.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0, gid="band")
                axes.plot(steps, values, linewidth=1.2 if index else 2, marker=marker, clip_on=False, **style)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _level(chance: float | None) -> list[Point]:
    return [] if chance is None else [(0, chance, 0)]


def _draw_chance(axes: Any, chance: float | None) -> None:
    if chance is not None:
        axes.axhline(chance, color="#8a6100", linewidth=1.2, linestyle=":", gid="chance")


def common_scale(curves: Sequence[list[Point]], bounds: Range) -> Range:
    """The ends of an axis that holds all these curves and their intervals, and nothing impossible."""
    _, values, margins = np.hstack([_thin(points) for points in curves if points])
    ends = np.concatenate([values, values - margins, values + margins])
    ends = ends[np.isfinite(ends)]
    low, high = (ends.min(), ends.max()) if len(ends) else (0, 1)
    room = 0.06 * (high - low) or 0.05 * abs(high) or 0.05
    return max(low - room, min(bounds[0], np.nanmin([*values, high]))), min(high + room, bounds[1])


@contextmanager
def _axes(text: io.StringIO, steps: list[int], scale: Range) -> Iterator[Any]:
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.3, 1.9))
        axes = figure.add_axes((0.18, 0.2, 0.78, 0.73))
        yield axes
        axes.set_xticks(_spaced(steps))
        if len(_spaced(steps)) < len(steps) <= 30:
            axes.set_xticks(steps, minor=True)
        axes.set_ylim(scale)
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-3, 5))
        axes.grid(axis="y", color="#eeeeee")
        axes.set_xlabel("step", labelpad=1)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def _spaced(steps: list[int]) -> list[int]:
    """The first and the last, and as many between as have room for their labels."""
    gap, kept = (steps[-1] - steps[0]) / _MOST_LABELS, steps[:1]
    for step in steps[1:]:
        if step == steps[-1] or (min(step - kept[-1], steps[-1] - step) >= gap * 0.75 and step - kept[-1] >= gap):
            kept.append(step)
    return kept


def _thin(points: list[Point]) -> np.ndarray:
    """Long curves are averaged over runs of steps."""
    table, size = np.array(points, dtype=float), math.ceil(len(points) / MOST_POINTS)
    table[~(np.abs(table) < 1e100)] = np.nan
    return np.array([table[start : start + size].mean(0) for start in range(0, len(table), size)]).T
