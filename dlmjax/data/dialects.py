"""Splits the start of a table into rows. The user, the file's ending or CleverCSV gives the delimiter."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from upath import UPath

from dlmjax.data.text import Misread

_HEAD_ROWS = 20
_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n', re.IGNORECASE)


class Row(NamedTuple):
    cells: list[str]
    delimiter: str
    text: str
    first_line: int
    last_line: int

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as in prose or in a typed table. One within a cell is text."""
        spaced = f"{self.delimiter} "
        between_cells = self.text.count(spaced) - sum(cell.count(spaced) for cell in self.cells)
        return between_cells >= max(1, len(self.cells) - 1)


def delimiters_of(head: str, path: UPath, given: str | None) -> str:
    """Returns the one that is stated, or else all that a file may have, from the one that its ending suggests."""
    if given is None:
        hint = _EXCEL_HINT.match(head)
        by_ending = "\t,;|" if ".tsv" in path.name.lower() else _DELIMITERS
        return hint[1] if hint else by_ending
    delimiter = {"tab": "\t", "\\t": "\t"}.get(given, given)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise Misread(f"The delimiter cannot be {given!r}. Give one character, or the word tab.")
    return delimiter


def first_rows(head: str, delimiter: str, quoting: bool) -> Iterator[Row]:
    """Leaves out blank rows, and Excel's `sep=` line."""
    lines = list(io.StringIO(head))
    reader = csv.reader(lines, delimiter=delimiter, quoting=quote_mode(quoting), skipinitialspace=delimiter != " ")
    lines_above = 0
    for cells in itertools.islice(reader, _HEAD_ROWS):
        text = "".join(lines[lines_above : reader.line_num])
        if trimmed(cells) and not _EXCEL_HINT.match(text):
            yield Row(trimmed(cells), delimiter, text, lines_above + 1, reader.line_num)
        lines_above = reader.line_num


def sniff(text: str, delimiters: Sequence[str]) -> str | None:
    import clevercsv  # Slow to import, and few tables need it.

    dialect = clevercsv.Detector().detect(text, delimiters=list(delimiters))
    return dialect.delimiter if dialect and dialect.delimiter else None


def quote_mode(quoting: bool) -> Literal[0, 3]:
    return csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE


def trimmed(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
