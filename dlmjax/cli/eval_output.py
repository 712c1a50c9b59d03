"""The tables that `dlmjax eval` prints, and the files that it writes beside them."""

import argparse
from collections.abc import Callable, Sequence

from dlmjax.core.errors import UsageError


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in table]


def check_files(args: argparse.Namespace) -> None:
    """Meets a wrong path before any long work."""
    from dlmjax.core.paths import as_path

    if args.plot:
        from dlmjax.display.panels import FORMATS

        if as_path(args.plot).suffix[1:] not in FORMATS:
            raise UsageError(f"--plot must name a .png, .svg or .pdf file; got {args.plot}.")
    for flag, file in (("--plot", args.plot), ("--save-items", args.save_items)):
        if file is None:
            continue
        if as_path(file).is_dir():
            raise UsageError(f"{flag} {file} is a folder. Name a file.")
        as_path(file).parent.mkdir(parents=True, exist_ok=True)


def write_plot(file: str | None, draw: Callable[[str], bytes]) -> None:
    """`draw` takes the file's format."""
    from dlmjax.core.paths import as_path, write_whole
    from dlmjax.parallel import hosts

    if file and hosts.is_leader():
        write_whole(as_path(file), draw(as_path(file).suffix[1:]))
