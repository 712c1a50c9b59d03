"""Finds the notebook, if there is one, and teaches it to draw. Nothing here imports JAX, or needs IPython."""

import sys
from typing import Any


def running_kernel() -> Any:
    """Returns the IPython shell of a notebook. A script has none, and nor has IPython in a terminal."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def register_pictures() -> None:
    """Makes a view, or a sample with a trace, draw itself when it ends a cell.

    The notebook is told of those types by name, so that they need to know nothing of display.
    """

    def draw(thing: Any) -> str | None:
        from dlmjax.display.pictures import default_html

        return default_html(thing)

    if (shell := running_kernel()) is not None:
        for module, name in (("dlmjax.types", "View"), ("dlmjax.sampling.results", "Sample")):
            shell.display_formatter.formatters["text/html"].for_type_by_name(module, name, draw)


class Slot:
    """A place in a cell's output that is drawn again and again."""

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, by_mime_type: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        if self._handle is None:
            display = sys.modules["IPython"].display.display
            self._handle = display(by_mime_type, metadata=metadata, raw=True, display_id=True)
        else:
            self._handle.update(by_mime_type, metadata=metadata, raw=True)

    def clear(self) -> None:
        if self._handle is not None:
            self.draw({"text/plain": ""})
