"""Reads FASTA: a `>` line names a sequence, and the lines under it spell it."""

import re
from collections.abc import Iterable, Iterator

from upath import UPath

from dlmjax.errors import UsageError

_NOT_A_LETTER = re.compile("[^A-Za-z]")


def fasta_sequences(lines: Iterable[str], path: UPath) -> Iterator[tuple[str, str]]:
    """Yields each sequence's place and its letters, in upper case and without a final stop sign, `*`."""
    place, parts, stopped = "", list[str](), False
    for number, line in enumerate(lines, 1):
        if line.startswith(">"):
            if place:
                yield place, _joined(parts, place)
            place, parts, stopped = f"{path}, line {number}", [], False
        elif (letters := "".join(line.split())) and not line.startswith(";"):
            if not place:
                raise UsageError(f"{path}, line {number}: FASTA starts with a '>' line. Add one, or use --format text.")
            odd = _NOT_A_LETTER.search("*" * stopped + letters.removesuffix("*"))
            if odd:
                raise UsageError(f"{path}, line {number}: {odd[0]!r} is not a residue. Mend or remove the sequence.")
            parts.append(letters.removesuffix("*").upper())
            stopped = letters.endswith("*")
    if place:
        yield place, _joined(parts, place)


def _joined(parts: list[str], place: str) -> str:
    if not any(parts):
        raise UsageError(f"{place}: no sequence follows this name. Remove the line.")
    return "".join(parts)
