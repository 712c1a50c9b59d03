"""Messages and progress bars on standard error. Users' text is printed as text, never as markup."""

import contextlib
import datetime
import re
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_PLAIN_LINES = 10.0


def printable(text: str) -> str:
    r"""Spells out control characters, with which a model's output could drive the terminal.

    >>> printable("a\x1b[2Jb\n")
    'a\\x1b[2Jb\n'
    """
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


class Terminal:
    """Of many hosts, only the first prints."""

    def __init__(self, quiet: bool = False) -> None:
        # Importing the module would bring JAX into commands that need none. Unless it is loaded, there is one host.
        hosts = sys.modules.get("dlmjax.parallel.hosts")
        quiet = quiet or (hosts is not None and not hosts.is_leader())
        self.console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)

    def say(self, line: str) -> None:
        self.console.print(printable(line), soft_wrap=True)

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[float | None, str], None]]:
        """Yields a function that shows the share done, if known, and a status: as a bar, or in a log as lines."""
        if not (self.console.is_terminal or self.console.is_jupyter):
            last_line = time.monotonic()

            def log(share: float | None, status: str) -> None:
                nonlocal last_line
                if time.monotonic() - last_line >= _SECONDS_BETWEEN_PLAIN_LINES:
                    last_line = time.monotonic()
                    self.say(status)

            yield log
            return
        columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=self.console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task("starting", total=None)
            yield lambda share, status: bar.update(
                task, completed=share, total=None if share is None else 1, description=status
            )
