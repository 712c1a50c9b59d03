"""An image with a panel for each figure of an evaluation."""

import io
import math
from collections.abc import Callable, Iterable

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")

_MOST_PANELS = 12


def panels(
    names: Iterable[str], draw: Callable[[Axes, str], None], title: str, x_label: str, file_format: str
) -> bytes:
    """Calls `draw` for each figure that is no standard error. The lines that it labels get a legend."""
    shown = [name for name in names if "_stderr" not in name][:_MOST_PANELS]
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    image = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure((max(3.8 * columns, 5), 2.9 * rows + 0.7), layout="constrained")
        figure.suptitle(title, fontsize="medium")
        for place, name in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, place, xlabel=x_label, ylabel=name)
            draw(axes, name)
            axes.margins(0.1)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
        lines, labels = axes.get_legend_handles_labels()
        if len(lines) > 1:
            figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
        figure.savefig(image, format=file_format, dpi=150)
    return image.getvalue()
