"""Turns a file's bytes into text and lines, within limits that keep a wrong file from filling the memory."""

import contextlib
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import IO

from upath import UPath

from dlmjax.core.errors import Unavailable, UsageError, is_outage
from dlmjax.data.files import DAMAGED_STREAM, open_bytes

MAX_RECORD_CHARACTERS = 64_000_000
MAX_RECORD_SEPARATORS = 4_000_000

NOT_TEXT = re.compile("[\ud800-\udfff]")

_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")


class Misread(UsageError):
    """A fault in a file, with the reading options that may settle it. Prompt files have no such options."""

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message)
        self.options = options

    def with_options(self) -> UsageError:
        """Returns the error as someone who reads a corpus should see it."""
        if not self.options:
            return UsageError(str(self))
        keys = (f"data.{flag.removeprefix('--').removeprefix('no-').replace('-', '_')}" for flag in self.options)
        return UsageError(f"{self} Or use {' or '.join(self.options)} ({', '.join(keys)} in a config).")


class BadRecord(Misread):
    """A fault that ends with its record. A reader yields it in the record's place, and can go on."""

    def __init__(self, message: str, *options: str) -> None:
        super().__init__(message, *options, "--skip-bad-records")


class LeftOut(BadRecord):
    """A record that says that it is not to be trained on. It is counted, and stops nothing."""


@contextlib.contextmanager
def reading(path: UPath | str, lines_read: Callable[[], int] | None = None) -> Iterator[None]:
    """Names the file in any error from reading or decompressing it."""

    def place() -> str:
        return f"{path}, after line {lines_read()}," if lines_read else str(path)

    try:
        yield
    except DAMAGED_STREAM as error:
        raise UsageError(f"{place()} is cut short or damaged ({error}). Copy or compress it again.") from None
    except UnicodeDecodeError as error:
        raise Misread(f"{place()} is not {error.encoding} ({error.reason}). Save it as UTF-8.", "--encoding") from None
    except UnicodeError as error:  # Such as utf-16, for a file with no mark to tell its byte order.
        raise Misread(f"{path} cannot be decoded ({error}). Save it as UTF-8.", "--encoding") from None
    except OSError as error:
        kind = Unavailable if is_outage(error) else UsageError
        raise kind(f"Cannot read {path}: {error}.") from None


@contextlib.contextmanager
def open_text(path: UPath, encoding: str | None = None) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        yield decoded(stream, encoding)


def decoded(stream: IO[bytes], encoding: str | None = None) -> IO[str]:
    """A byte-order mark wins over `encoding`, and that over UTF-8. Bad bytes are left for `check_text` to place."""
    marked = json.detect_encoding(stream.read(4))
    stream.seek(0)
    try:
        return io.TextIOWrapper(
            stream, marked if marked in _MARKED_ENCODINGS else encoding or "utf-8", "surrogateescape"
        )
    except LookupError:
        raise UsageError(f"There is no encoding {encoding}. Name one as Python does, such as cp1252.") from None


def check_text(text: str, path: UPath | str, first_line: int = 1) -> str:
    """Refuses what `open_text` could not decode, and NUL, which marks binary files and unmarked UTF-16."""
    bad = None if text.isascii() else NOT_TEXT.search(text)
    at = bad.start() if bad else text.find("\0")
    if at >= 0:
        line = first_line + text.count("\n", 0, at)
        fault = "this is not UTF-8 text" if bad else "this is not UTF-8 text, as it holds a NUL"
        raise Misread(f"{path}, line {line}: {fault}. Convert the file to UTF-8.", "--encoding")
    return text


def check_size(record: str, place: str, separators: str) -> None:
    """Bounds the memory that parsing takes, which grows with the characters and far faster with the values."""
    if len(record) > MAX_RECORD_CHARACTERS:
        excess = f"{MAX_RECORD_CHARACTERS:,} characters"
    elif len(record) > MAX_RECORD_SEPARATORS and sum(map(record.count, separators)) > MAX_RECORD_SEPARATORS:
        excess = f"{MAX_RECORD_SEPARATORS:,} separators and brackets"
    else:
        return
    raise BadRecord(f"{place}: the record has over {excess}. Split it, or save a long document as a text file.")


def numbered_lines(file: IO[str], path: UPath | str, separators: str = "") -> Iterator[tuple[int, str | BadRecord]]:
    """Yields each line, or else what is wrong with it. One that is too long is never held whole."""
    number = 0
    always_fits = min(MAX_RECORD_CHARACTERS, MAX_RECORD_SEPARATORS)
    with reading(path, lambda: number):
        while line := file.readline(MAX_RECORD_CHARACTERS + 1):
            number += 1
            try:
                if len(line) > always_fits:
                    check_size(line, f"{path}, line {number}", separators)
                # Files that were joined keep their byte-order marks.
                checked: str | BadRecord = check_text(line, path, number).removeprefix("\ufeff")
            except Misread as fault:
                checked = fault if isinstance(fault, BadRecord) else BadRecord(str(fault), *fault.options)
            yield number, checked
            while len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
                line = file.readline(MAX_RECORD_CHARACTERS + 1)
