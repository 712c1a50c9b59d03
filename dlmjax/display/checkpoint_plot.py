"""Draws the figures of a run's checkpoints against their steps."""

import math
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dlmjax.display.panels import panels


def checkpoint_plot(by_step: Mapping[int, Mapping[str, float]], title: str, file_format: str) -> bytes:
    """Gives each figure a panel."""

    def draw(axes: Axes, name: str) -> None:
        values = [figures.get(name, math.nan) for figures in by_step.values()]
        axes.plot(list(by_step), values, marker="o", markersize=4)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))

    return panels(next(iter(by_step.values())), draw, title, "step", file_format)
