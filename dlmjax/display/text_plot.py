"""Draws curves in plain characters, which read the same in a terminal, a pipe and a log."""

from collections.abc import Sequence

import numpy as np

_COLUMNS = 64
_ROWS = 12
_CROSSING = "*"


def text_plot(lines: Sequence[tuple[str, Sequence[tuple[float, float]]]], first: int = 0) -> list[str]:
    """Takes a character for each line, and its points in the order of their steps. The axis starts at `first`."""
    steps, values = np.concatenate([points for _, points in lines]).T
    last = max(steps.max(), first + 1)
    low, high = values.min(), values.max()
    grid = np.full((_ROWS, _COLUMNS), " ")
    for mark, points in lines:
        x, y = np.transpose(points)
        places = (x - first) / (last - first) * (_COLUMNS - 1)
        columns = np.arange(round(places[0]), round(places[-1]) + 1)
        rows = np.rint((high - np.interp(columns, places, y)) / (high - low or 1) * (_ROWS - 1)).astype(int)
        grid[rows, columns] = np.where(np.isin(grid[rows, columns], [" ", mark]), mark, _CROSSING)
    levels = np.linspace(high, low, _ROWS)
    drawn = [f"{level:#9.4g} |{''.join(row)}".rstrip() for level, row in zip(levels, grid, strict=True)]
    start = f"{first:,}"
    axis = start + f"{last:,.0f}".rjust(_COLUMNS + 1 - len(start))
    return [*drawn, f"{'':9} +{'-' * _COLUMNS}", f"{'step':>9} {axis}"]
