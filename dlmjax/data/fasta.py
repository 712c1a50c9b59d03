"""Reads and writes FASTA: a `>` line names a sequence, and the lines under it spell it."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import IO

from upath import UPath

from dlmjax.data.json_records import Placed
from dlmjax.data.text import MAX_RECORD_CHARACTERS, BadRecord, Misread, numbered_lines

_NOT_A_LETTER = re.compile("[^A-Za-z]")


def fasta_records(file: IO[str], path: UPath) -> Iterator[Placed | BadRecord]:
    """Yields each sequence as a record's `text`, in upper case and without a final stop sign, `*`."""
    sequence = None
    for number, line in numbered_lines(file, path):
        place = f"{path}, line {number}"
        if isinstance(line, BadRecord):  # It may be a name, so it is unknown which sequence is hurt.
            raise Misread(str(line), *line.options[:-1])
        letters = "".join(line.split())
        if letters.startswith(">"):
            if sequence:
                yield sequence.record()
            sequence = _Sequence(place)
        elif letters and not line.startswith(";"):
            if not sequence:
                raise Misread(f"{place}: FASTA starts with a '>' line. Add one.", "--format")
            sequence.extend(letters, place)
    if sequence:
        yield sequence.record()


def fasta_text(sequences: Sequence[str]) -> str:
    r"""Names the sequences by number, and wraps them at 60 letters.

    >>> fasta_text(["MKV", "ma C"])
    '>sample_1 length=3\nMKV\n>sample_2 length=3\nMAC'
    """
    lines = []
    for number, sequence in enumerate(sequences, 1):
        letters = "".join(sequence.split()).upper()
        lines += [f">sample_{number} length={len(letters)}", *textwrap.wrap(letters, 60)]
    return "\n".join(lines)


class _Sequence:
    def __init__(self, place: str) -> None:
        self._place = place
        self._letters = bytearray()
        self._is_stopped = False
        self._fault: BadRecord | None = None

    def extend(self, letters: str, place: str) -> None:
        if self._fault:
            return
        earlier_stop = "*" if self._is_stopped else ""
        if odd := _NOT_A_LETTER.search(earlier_stop + letters.removesuffix("*")):
            self._fault = BadRecord(f"{place}: {odd[0]!r} is not a residue. Fix or remove the sequence.")
        elif len(self._letters) + len(letters) > MAX_RECORD_CHARACTERS:
            self._fault = BadRecord(
                f"{self._place}: the sequence has over {MAX_RECORD_CHARACTERS:,} letters. Split it."
            )
        else:
            self._letters += letters.removesuffix("*").upper().encode()
            self._is_stopped = letters.endswith("*")

    def record(self) -> Placed | BadRecord:
        if self._fault is None and not self._letters:
            return BadRecord(f"{self._place}: no sequence follows this name. Remove the line.")
        return self._fault or (self._place, {"text": self._letters.decode()})
