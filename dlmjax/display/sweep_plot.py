"""Draws quality against forward passes."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from dlmjax.display.panels import panels


def sweep_plot(points: Sequence[tuple[Mapping[str, Any], float, Mapping[str, float]]], file_format: str) -> bytes:
    """Takes (settings, passes, figures), and gives each figure a panel. A line follows the first setting."""
    lines = collections.defaultdict(list)
    swept = next(iter(points[0][0]))
    for settings, passes, figures in sorted(points, key=lambda point: point[1]):
        label = ", ".join(f"{name}={value}" for name, value in settings.items() if name != swept)
        lines[label].append((passes, settings[swept], figures))

    def draw(axes: Axes, name: str) -> None:
        for label, line in sorted(lines.items()):
            x, y = [passes for passes, *_ in line], [figures[name] for *_, figures in line]
            colour = axes.plot(x, y, marker="o", markersize=4, label=label)[0].get_color()
            for at, (_, value, _) in zip(zip(x, y, strict=True), line, strict=True):
                axes.annotate(str(value), at, (3, 4), textcoords="offset points", fontsize="x-small", color=colour)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")

    return panels(points[0][2], draw, f"Each point is marked with its {swept}", "forward passes an output", file_format)
