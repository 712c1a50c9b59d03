"""Streams the documents of a file of any format, in pieces of bounded size."""

import functools
from collections.abc import Iterator, Sequence
from typing import IO

from upath import UPath

from dlmjax.data.columnar import columnar_records
from dlmjax.data.fasta import fasta_records
from dlmjax.data.files import format_of
from dlmjax.data.json_records import json_records
from dlmjax.data.pieces import PIECE_CHARS, Piece, ReadOptions, cut_document
from dlmjax.data.records import pieces_of
from dlmjax.data.tables import table_records
from dlmjax.data.text import BadRecord, LeftOut, Misread, check_text, open_text, reading


def read_file(path: UPath, options: ReadOptions) -> Iterator[Piece | BadRecord]:
    """Yields a file's documents, less blank ones, and the records that it skips. An empty file counts as one."""
    is_empty, first_skipped = True, None
    try:
        with reading(path):
            for item in _read(path, options):
                if isinstance(item, Piece | LeftOut):
                    is_empty = False
                elif not options.skip_bad_records:
                    raise item
                else:
                    first_skipped = first_skipped or item
                yield item
        if is_empty and first_skipped:
            raise Misread(f"Every record of {path} is bad. {first_skipped}", *first_skipped.options[:-1])
        if is_empty:
            empty = BadRecord(f"{path} is empty: it holds no text. Leave it out, or give another file.")
            if not options.skip_bad_records:
                raise empty
            yield empty
    except Misread as fault:
        raise fault.with_options() from None


def _read(path: UPath, options: ReadOptions) -> Iterator[Piece | BadRecord]:
    kind = options.format or format_of(path)
    if kind in ("parquet", "arrow"):
        yield from pieces_of(columnar_records(path, kind, functools.partial(_columns, options=options)), options)
        return
    with open_text(path, options.encoding) as file:
        if kind == "text":
            yield from _read_text(file, path, options)
        elif kind == "fasta":
            for item in pieces_of(fasta_records(file, path), ReadOptions()):
                yield item._replace(fields=None) if isinstance(item, Piece) else item
        elif kind == "csv":
            rows = table_records(file, path, options.match, options.delimiter, options.quoting, options.multiline_cells)
            yield from pieces_of(rows, options, from_table=True)
        else:
            yield from pieces_of(json_records(file, path), options)


def _read_text(file: IO[str], path: UPath, options: ReadOptions) -> Iterator[Piece]:
    # A line is read in parts, as one may be as long as the file.
    read = file.read if options.split_text == "file" else file.readline
    line, exhausted = 1, False

    def next_document() -> Iterator[str]:
        nonlocal line, exhausted
        # Newlines are held back until more follows, as those around a document are no part of it.
        newlines, at_line_start, is_started = 0, True, False
        while part := check_text(read(PIECE_CHARS), path, line):
            line += part.count("\n")
            ends_line = part.endswith("\n")
            if options.split_text != "file" and at_line_start and ends_line and part.isspace():
                return
            if body := part.rstrip("\n"):
                yield "\n" * newlines + body if is_started else body.lstrip("\n")
                newlines, is_started = 0, True
            if ends_line and options.split_text == "line":
                return
            newlines, at_line_start = newlines + len(part) - len(body), ends_line
        exhausted = True

    with reading(path, lambda: line - 1):
        while not exhausted:
            yield from cut_document(next_document())


def _columns(names: Sequence[str], place: str, options: ReadOptions) -> list[str]:
    fields = options.match(names, place)
    if fields.by_role.keys().isdisjoint({"text", "prompt", "messages"}):
        return list(names)  # Any of them may hold the prompt that the record seems to lack.
    return list(dict.fromkeys([*fields.by_role.values(), *fields.labels.values()]))
