"""Streams the rows of CSV and TSV files. The row that names the wanted columns also tells the delimiter."""

import contextlib
import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Literal, NamedTuple

from upath import UPath

from dlmjax.data.json_records import Placed
from dlmjax.data.text import MAX_RECORD_CHARACTERS, BadRecord, Misread, check_text, numbered_lines, reading

_DELIMITERS = ",;\t|"
_HEAD_CHARACTERS = 1 << 16
_HEAD_ROWS = 20


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    is_spaced: bool
    """Whether a space follows each delimiter, as when a table is typed."""
    last_line: int


def table_records(
    file: IO[str],
    path: UPath,
    check_names: Callable[[Sequence[str], str], object],
    delimiter: str | None = None,
    quoting: bool = True,
) -> Iterator[Placed | BadRecord]:
    """An empty cell is null. `check_names` raises unless a row's cells name the columns that are wanted."""
    with reading(path, lambda: 0):
        head = file.read(_HEAD_CHARACTERS)
    file.seek(0)
    if not head.strip():
        return
    header = _find_header(head, path, check_names, _candidates(delimiter, path), quoting)
    width = None
    for place, cells in _rows(file, path, header, quoting):
        if not _filled(cells) or _trimmed(cells) == header.names:  # Files that were joined repeat their header.
            continue
        # Empty cells may trail, if they do from the first row on. Otherwise a delimiter was left unquoted.
        is_too_long = _filled(cells[len(header.names) :])
        width = width or (None if is_too_long else len(cells))
        if is_too_long or len(cells) < len(header.names) or len(cells) not in (len(header.names), width):
            yield BadRecord(
                f"{place}: {len(cells)} cell(s), where the header has {len(header.names)}. Put a cell that holds "
                f"{header.delimiter!r} or a newline in double quotes.",
                "--delimiter",
            )
        else:
            yield place, {name: cell or None for name, cell in zip(header.names, cells, strict=False)}


def _candidates(delimiter: str | None, path: UPath) -> str:
    if delimiter is None:
        return "\t" + _DELIMITERS if ".tsv" in path.name.lower() else _DELIMITERS
    if len(given := {"tab": "\t", "\\t": "\t"}.get(delimiter, delimiter)) != 1 or given in '"\r\n':
        raise Misread(f"The delimiter cannot be {delimiter!r}. Give one character, or the word tab.")
    return given


def _find_header(
    head: str, path: UPath, check_names: Callable[[Sequence[str], str], object], delimiters: str, quoting: bool
) -> _Header:
    """Takes the widest row of names near the top. Under a row that is as wide, one name alone may be data."""

    def are_names(cells: Sequence[str]) -> bool:
        with contextlib.suppress(Misread):
            check_names(cells, "")
            return True
        return False

    found, first_rows, lines = [], [], list(io.StringIO(head))
    for delimiter in delimiters:
        rows = csv.reader(lines, delimiter=delimiter, quoting=_quote_mode(quoting), skipinitialspace=delimiter != " ")
        widest = 0
        for cells in itertools.islice(rows, _HEAD_ROWS):
            names = _trimmed(cells)
            if names and not widest:
                first_rows.append((names, f"{path}, line {rows.line_num}"))
            if are_names(names) and (_filled(names) > widest or not any(are_names([name]) for name in names)):
                is_spaced = lines[rows.line_num - 1].count(f"{delimiter} ") >= max(1, len(names) - 1)
                found.append(_Header(names, delimiter, is_spaced, rows.line_num))
            widest = max(widest, _filled(names))
    if found:
        return max(found, key=lambda header: len(header.names))
    check_text(head, path)
    try:
        check_names(*max(first_rows, key=lambda row: len(row[0]), default=([], str(path))))
    except Misread as fault:
        options = (option for option in fault.options if option != "--skip-bad-records")
        raise Misread(f"{fault} A table must start with a row of names.", *options, "--delimiter") from None
    raise AssertionError("A first row that has the names is a header.")


def _rows(file: IO[str], path: UPath, header: _Header, quoting: bool) -> Iterator[tuple[str, list[str]]]:
    """A stray quote or a bad line may have swallowed the rows after it, so neither can be skipped."""
    first_line, size = header.last_line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in itertools.islice(numbered_lines(file, path, header.delimiter), header.last_line, None):
            if isinstance(line, BadRecord):
                raise Misread(str(line), *line.options[:-1])
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS:
                raise csv.Error(f"the row has over {MAX_RECORD_CHARACTERS:,} characters")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    rows = csv.reader(
        lines(),
        delimiter=header.delimiter,
        quoting=_quote_mode(quoting),
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    try:
        for cells in rows:
            yield f"{path}, line {first_line}", cells
            first_line, size = header.last_line + rows.line_num + 1, 0
    except csv.Error as error:
        raise Misread(
            f"{path}, line {first_line}: a quoted cell does not end as it should ({error}). "
            "Write each quote within it twice.",
            "--no-quoting",
        ) from None


def _quote_mode(quoting: bool) -> Literal[0, 3]:
    return csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _trimmed(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
