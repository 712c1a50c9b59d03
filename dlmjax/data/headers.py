"""Finds a table's header: the highest row that names the wanted columns, and is neither data nor a title."""

from collections.abc import Callable, Sequence

from upath import UPath

from dlmjax.data.dialects import Row, first_rows, sniff
from dlmjax.data.text import Misread, check_text

CheckNames = Callable[[Sequence[str], str], object]
"""Raises unless a row's cells name the columns that are wanted. It also takes the row's place."""


def find_header(head: str, path: UPath, check_names: CheckNames, delimiters: str, quoting: bool) -> Row:
    """`head` is the file's start, and `delimiters` are those of `delimiters_of`."""
    rows = [row for delimiter in delimiters for row in first_rows(head, delimiter, quoting)]
    rows.sort(key=lambda row: (row.first_line, -len(row.cells)))
    named = [row for row in rows if _are_names(row.cells, check_names)]
    headers = (row for row in named if not _may_be_data(row, rows, check_names))
    top = next(headers, None)
    if top is None:
        check_text(head, path)
        raise _lack_of_names(rows, path, check_names)
    for higher in named:  # Were one that is no prose the header after all, its rows down to `top` would be lost.
        if higher.last_line < top.first_line and len(higher.cells) > 1 and not higher.is_spaced:
            raise _two_headers(path, higher, top)
    lower = next((row for row in headers if _may_be_title(top, row, rows)), None)
    usual = delimiters[0]
    if lower is None or (top.delimiter == usual == "\t" and lower.delimiter != usual):
        return top
    could_be_a_cell = len(top.cells) == 1 and _needs_one_name(lower, check_names)
    if not lower.is_spaced and (lower.delimiter == usual or (_is_next(lower, top, rows) and not could_be_a_cell)):
        return lower
    raise _two_headers(path, top, lower)


def _two_headers(path: UPath, top: Row, lower: Row) -> Misread:
    return Misread(
        f"{path}: the header may be line {top.first_line}, {top.cells[:20]}, or line {lower.first_line}, "
        f"{lower.cells[:20]}. For the first, put cells that hold {lower.delimiter!r} in double quotes. "
        "For the second, remove the title.",
        "--delimiter",
    )


def _may_be_data(row: Row, rows: Sequence[Row], check_names: CheckNames) -> bool:
    """Whether the row may lie within a table whose header has other names."""
    above = [other for other in rows if other.delimiter == row.delimiter and other.last_line < row.first_line]
    if not above:
        return False
    held = sorted({other.delimiter for other in rows if other.delimiter in row.text})
    if len(held) > 1 and sniff("".join(other.text for other in [*above, row]), held) not in (row.delimiter, None):
        return True
    is_set_apart = above[-1].last_line < row.first_line - 1
    if is_set_apart or not _needs_one_name(row, check_names):
        return False
    if len(row.cells) == 1:  # A title is one line, or prose. A column's other name is neither.
        return len(above) > 1 and " " not in above[0].text.strip()
    if row.is_spaced and len(above) > 1:  # As in "We read audio, text, and video".
        return True
    return any(sum(map(bool, other.cells)) >= len(row.cells) and other.is_spaced <= row.is_spaced for other in above)


def _may_be_title(top: Row, lower: Row, rows: Sequence[Row]) -> bool:
    """Whether `top` is a word or a phrase, such as "Text" or "Audio, text", above the table that `lower` heads."""
    below = _below(lower, rows)
    if lower.first_line <= top.last_line or not (below and 2 <= len(below[0].cells) <= len(lower.cells)):
        return False
    return len(top.cells) == 1 or (top.is_spaced and not lower.is_spaced and _is_next(lower, top, rows))


def _is_next(lower: Row, top: Row, rows: Sequence[Row]) -> bool:
    return any(row.first_line == lower.first_line for row in _below(top, rows)[:1])


def _below(row: Row, rows: Sequence[Row]) -> list[Row]:
    return [other for other in rows if other.delimiter == row.delimiter and other.first_line > row.last_line]


def _needs_one_name(row: Row, check_names: CheckNames) -> bool:
    return any(_are_names([cell], check_names) for cell in row.cells)


def _are_names(cells: Sequence[str], check_names: CheckNames) -> bool:
    try:
        check_names(cells, "")
    except Misread:
        return False
    return True


def _lack_of_names(rows: Sequence[Row], path: UPath, check_names: CheckNames) -> Misread:
    cells, place = (rows[0].cells, f"{path}, line {rows[0].last_line}") if rows else ([], str(path))
    try:
        check_names(cells, place)
    except Misread as fault:
        options = (option for option in fault.options if option != "--skip-bad-records")
        return Misread(f"{fault} A table must start with a row of names.", *options, "--delimiter")
    raise AssertionError("A first row that has the names is a header.")
