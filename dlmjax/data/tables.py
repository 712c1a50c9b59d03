"""Streams the rows of CSV and TSV files."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import IO

from upath import UPath

from dlmjax.data.dialects import Row, delimiters_of, quote_mode, trimmed
from dlmjax.data.headers import CheckNames, find_header
from dlmjax.data.json_records import Placed
from dlmjax.data.text import MAX_RECORD_CHARACTERS, BadRecord, Misread, numbered_lines, reading

_HEAD_CHARACTERS = 1 << 16


def table_records(
    file: IO[str],
    path: UPath,
    check_names: CheckNames,
    delimiter: str | None = None,
    quoting: bool = True,
    multiline_cells: bool = False,
) -> Iterator[Placed | BadRecord]:
    """An empty cell is null."""
    with reading(path, lambda: 0):
        head = file.read(_HEAD_CHARACTERS)
    file.seek(0)
    if not head.strip():
        return
    header = find_header(head, path, check_names, delimiters_of(head, path, delimiter), quoting)
    names = header.cells
    # Many TSV files quote nothing, so a quote may be text. One that quotes its header has shown otherwise.
    doubts_quotes = header.delimiter == "\t" and not multiline_cells and '"' not in header.text
    # Joined files repeat their header. A lone cell that equals it may as well be a document.
    may_repeat = sum(map(bool, names)) > 1
    name = str(path)
    width = None
    for line, cells, lines in _rows(file, name, header, quoting):
        place = f"{name}, line {line}"
        if doubts_quotes and len(lines) > 1 and _look_like_rows(lines, len(names)):
            raise Misread(
                f'{place}: a quote (") opens a cell that takes in the next {len(lines) - 1} line(s), which look like '
                "rows. Say whether the quote is plain text, or the lines are one cell.",
                "--no-quoting",
                "--multiline-cells",
            )
        is_blank = not any(map(str.strip, cells))
        if is_blank or (may_repeat and cells[0].strip() == names[0] and trimmed(cells) == names):
            continue
        # Empty cells may trail, if they do from the first row on. Otherwise a delimiter was left unquoted.
        is_too_long = any(map(str.strip, cells[len(names) :]))
        width = width or (None if is_too_long else len(cells))
        if is_too_long or len(cells) < len(names) or len(cells) not in (len(names), width):
            yield BadRecord(
                f"{place}: {len(cells)} cell(s), where the header has {len(names)}. Put a cell that holds "
                f"{header.delimiter!r} or a newline in double quotes.",
                "--delimiter",
            )
        else:
            yield place, {name: cell or None for name, cell in zip(names, cells, strict=False)}


def _look_like_rows(lines: Sequence[str], columns: int) -> bool:
    """A doubled quote shows a writer that quotes."""
    filled = [line for line in lines if line.strip()]
    return all(line.rstrip().count("\t") < columns <= line.count("\t") + 1 and '""' not in line for line in filled)


def _rows(file: IO[str], name: str, header: Row, quoting: bool) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields each row's first line number, its cells and its lines.

    A stray quote or a bad line may have swallowed the rows after it, so neither can be skipped.
    """
    first_line = header.last_line + 1
    held: list[str] = []
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in itertools.islice(numbered_lines(file, name, header.delimiter), header.last_line, None):
            if isinstance(line, BadRecord):
                raise Misread(str(line), *line.options[:-1])
            size += len(line)
            if size > MAX_RECORD_CHARACTERS:
                raise csv.Error(f"the row has over {MAX_RECORD_CHARACTERS:,} characters")
            held.append(line)
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    rows = csv.reader(
        lines(),
        delimiter=header.delimiter,
        quoting=quote_mode(quoting),
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    try:
        for cells in rows:
            yield first_line, cells, held
            first_line += len(held)
            held = []
            size = 0
    except csv.Error as error:
        raise Misread(
            f"{name}, line {first_line}: a quoted cell does not end as it should ({error}). "
            "Write each quote within it twice.",
            "--no-quoting",
        ) from None
