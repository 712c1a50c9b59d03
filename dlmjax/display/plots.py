"""Draws plots as images to embed in a page. No user's text goes into one: the page has the legend."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Estimate = Mapping[str, float] | None
Curve = tuple[str, Sequence[tuple[float, Estimate]]]
"""A colour, and points with their intervals."""


def curves(lines: Sequence[Curve], x_label: str, y_label: str, doubling: bool = False) -> str:
    axes = _axes(x_label, y_label)
    for colour, points in lines:
        if known := [(x, point["mean"], point["low"], point["high"]) for x, point in points if point]:
            x, mean, low, high = zip(*known, strict=True)
            axes.plot(x, mean, color=colour, marker="o", markersize=3)
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    if doubling and axes.lines:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    return _image(axes)


def dots(groups: Sequence[str], series: Sequence[tuple[str, Sequence[Estimate]]], x_label: str, y_label: str) -> str:
    """Shows each series' estimates side by side within each group."""
    axes = _axes(x_label, y_label)
    for index, (colour, points) in enumerate(series):
        offset = 0.5 * ((index + 0.5) / len(series) - 0.5)
        for place, point in enumerate(points):
            if point:
                axes.errorbar(place + offset, point["mean"], point["high"] - point["mean"], color=colour, marker="o")
    axes.set_xticks(range(len(groups)), groups)
    axes.set_xlim(-0.5, len(groups) - 0.5)
    return _image(axes)


def heat_map(grid: Sequence[Sequence[Any]], limits: tuple[float, float], x_label: str, y_label: str, unit: str) -> str:
    axes = _axes(x_label, y_label, size=(3.3, 2.6))
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))
    axes.figure.colorbar(axes.imshow(np.array(grid, float), clim=limits, aspect="auto"), label=unit)
    return _image(axes)


def _axes(x_label: str, y_label: str, size: tuple[float, float] = (4.8, 3.0)) -> Axes:
    axes = Figure(size, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _image(axes: Axes) -> str:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
