"""Streams the documents of text, JSON Lines and Parquet files, in pieces of bounded size."""

import codecs
import contextlib
import dataclasses
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, Literal, NamedTuple

from upath import UPath

from dlmjax.data.chat import Message, checked_messages
from dlmjax.data.fasta import fasta_sequences
from dlmjax.data.files import DAMAGED_STREAM, Format, format_of, open_bytes
from dlmjax.errors import UsageError

_PIECE_CHARS = 1 << 15
# Subword tokenizers start a new word at a lone space, so a cut there changes no token.
_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
_LAST_LINE_START = re.compile(r".*\S\n(?=\S)", re.DOTALL)
_NOT_TEXT = re.compile("[\ud800-\udfff]")

_ROLES = ("text", "prompt", "context", "response", "messages")
_LABEL_FIELDS = ("attributes", "spans")
_RECORD_KINDS = (
    {"messages": "messages"},
    {"prompt": "prompt", "response": "response"},
    {"prompt": "question", "response": "answer"},
    {"prompt": "instruction", "context": "context", "response": "response"},
    {"prompt": "instruction", "context": "input", "response": "output"},
    {"text": "text"},  # Last, as sets of pairs often carry a rendered copy of each under this name.
)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How to read raw files. See the `data` keys of the same names in docs/configuration.md."""

    format: Format | None = None
    split_text: Literal["file", "paragraph", "line"] = "file"
    text_field: str | None = None
    prompt_field: str | None = None
    context_field: str | None = None
    response_field: str | None = None
    messages_field: str | None = None
    chat_template: bool = True


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    ends_document: bool = True
    prompt: str | None = None
    """Set for a pair, whose `text` is the response."""
    earlier_turns: Sequence[Message] | None = None
    """Set for an assistant's turn in a conversation."""
    place: str = ""
    """The file and line of a pair or turn, whose rendering may yet fail."""
    record: Mapping[str, Any] | None = None
    """The fields of the record that hold its labels."""

    @property
    def is_example(self) -> bool:
        return self.prompt is not None or self.earlier_turns is not None


def read_file(path: UPath, options: ReadOptions) -> Iterator[Piece]:
    """Yields a file's documents, leaving out blank ones. A file that has none is an error."""
    reader = {"text": _read_text, "jsonl": _read_jsonl, "parquet": _read_parquet, "fasta": _read_fasta}
    empty = True
    with reading(path):
        for piece in reader[options.format or format_of(path)](path, options):
            empty = False
            yield piece
    if empty:
        raise UsageError(f"{path} is empty: it holds no text. Leave it out, or give another file.")


@contextlib.contextmanager
def reading(path: UPath) -> Iterator[None]:
    """Names the file in any error from reading or decompressing it."""
    try:
        yield
    except DAMAGED_STREAM as error:
        raise UsageError(f"{path} is cut short or damaged ({error}). Copy or compress it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None


def cut_document(chunks: Iterable[str]) -> Iterator[Piece]:
    """Regroups one document's text into pieces that are cut between words."""
    held, started = "", False
    for chunk in chunks:
        held, start = held + chunk, 0
        while len(held) - start > _PIECE_CHARS:
            limit = start + _PIECE_CHARS
            gap = _LAST_WORD_START.match(held, start, limit) or _LAST_LINE_START.match(held, start, limit)
            stop = gap.end() if gap else limit
            yield Piece(held[start:stop], ends_document=False)
            start, started = stop, True
        held = held[start:]
    if started or held.strip():
        yield Piece(held)


@contextlib.contextmanager
def open_text(path: UPath) -> Iterator[IO[str]]:
    """Opens UTF-8, or UTF-16 with a byte-order mark. Bad bytes are left for `check_text` to place."""
    with open_bytes(path) as stream:
        is_utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        stream.seek(0)
        encoding, errors = ("utf-16", "surrogatepass") if is_utf16 else ("utf-8-sig", "surrogateescape")
        try:
            yield io.TextIOWrapper(stream, encoding, errors)
        except UnicodeDecodeError as error:
            raise UsageError(f"{path} is not valid {encoding} ({error.reason}). Save it as UTF-8.") from None


def check_text(text: str, path: UPath | str, first_line: int = 1) -> str:
    """Refuses what `open_text` could not decode, and NUL, which marks binary files and unmarked UTF-16."""
    bad = None if text.isascii() else _NOT_TEXT.search(text)
    at = bad.start() if bad else text.find("\0")
    if at >= 0:
        line = first_line + text.count("\n", 0, at)
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Convert the file to UTF-8.")
    return text


def json_lines(lines: Iterable[str], path: UPath | str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each line's object, after a description of its place for error messages."""
    for number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        place = f"{path}, line {number}"
        check_text(line, path, number)
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = (
                f"{error.msg}, column {error.pos + 1}"
                if isinstance(error, json.JSONDecodeError)
                else "too large or deep"
            )
            raise UsageError(
                f"{place}: not valid JSON ({cause}). Mend or remove the line; each must be one whole object."
            ) from None
        if not isinstance(record, dict):
            raise UsageError(f'{place}: expected one JSON object a line, such as {{"text": "..."}}.')
        yield place, record


def string_field(record: Mapping[str, Any], field: str, place: str) -> str:
    value = record[field]
    if not isinstance(value, str):
        found = "null" if value is None else f"of type {type(value).__name__}"
        raise UsageError(f"{place}: the field {field!r} is {found}, not text. Mend or remove the record.")
    if not value.isascii() and _NOT_TEXT.search(value):
        raise UsageError(f"{place}: the field {field!r} holds half a surrogate pair. Mend or remove the record.")
    return value


def _read_text(path: UPath, options: ReadOptions) -> Iterator[Piece]:
    with open_text(path) as file:
        # A line is read in parts, as one may be as long as the file.
        read = file.read if options.split_text == "file" else file.readline
        line, exhausted = 1, False

        def next_document() -> Iterator[str]:
            nonlocal line, exhausted
            # A newline is held back until more follows, as the break between documents belongs to neither.
            newline, at_line_start = "", True
            while part := check_text(read(_PIECE_CHARS), path, line):
                line += part.count("\n")
                if options.split_text == "file":
                    yield part
                    continue
                ends_line = part.endswith("\n")
                is_blank_line = at_line_start and ends_line and part.isspace()
                if not is_blank_line:
                    yield newline + part.removesuffix("\n")
                if is_blank_line or (ends_line and options.split_text == "line"):
                    return
                newline, at_line_start = "\n" * ends_line, ends_line
            exhausted = True

        while not exhausted:
            yield from cut_document(next_document())


def _read_jsonl(path: UPath, options: ReadOptions) -> Iterator[Piece]:
    with open_text(path) as file:
        for place, record in json_lines(file, path):
            yield from _read_record(record, place, options)


def _read_fasta(path: UPath, options: ReadOptions) -> Iterator[Piece]:
    with open_text(path) as file:
        for _, sequence in fasta_sequences(file, path):
            yield from cut_document([sequence])


def _read_parquet(path: UPath, options: ReadOptions) -> Iterator[Piece]:
    import pyarrow.parquet  # Slow to import, and most runs never need it.

    try:
        with path.open("rb") as raw:
            file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            columns = list(_fields_to_read(file.schema_arrow.names, str(path), options).values())
            columns += [name for name in _LABEL_FIELDS if name in file.schema_arrow.names and name not in columns]
            batches = file.iter_batches(batch_size=64, columns=columns, use_threads=False)
            for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield from _read_record(record, f"{path}, row {number}", options)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not a readable Parquet file ({error}). Copy it again.") from None


def _read_record(record: Mapping[str, Any], place: str, options: ReadOptions) -> Iterator[Piece]:
    fields = _fields_to_read(list(record), place, options)
    labels = {name: record[name] for name in _LABEL_FIELDS if name in record}
    if "text" in fields:
        for piece in cut_document([string_field(record, fields["text"], place)]):
            yield Piece(piece.text, piece.ends_document, place=place, record=labels)
    elif "messages" in fields:
        turns = checked_messages(record[fields["messages"]], place)
        answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and index]
        if not answers:
            raise UsageError(f"{place}: no turn of the conversation is an answer with the role 'assistant'.")
        contents = [string_field(turn, "content", place) for turn in turns]
        yield from (
            Piece(contents[index], earlier_turns=turns[:index], place=place, record=labels) for index in answers
        )
    else:
        prompt = string_field(record, fields["prompt"], place)
        if "context" in fields and record[fields["context"]]:
            prompt += "\n\n" + string_field(record, fields["context"], place)
        yield Piece(string_field(record, fields["response"], place), prompt=prompt, place=place, record=labels)


def _fields_to_read(fields: list[str], place: str, options: ReadOptions) -> dict[str, str]:
    """Maps roles to a record's fields, by the first kind of record that it fits. Named fields narrow the kinds."""
    named = {role: name for role in _ROLES if (name := getattr(options, f"{role}_field"))}
    kinds = [kind | named for kind in _RECORD_KINDS if set(named) <= {*kind, *(["context"] * ("prompt" in kind))}]
    if not kinds:
        raise UsageError(
            f"The fields named for {' and '.join(named)} belong to different kinds of record. Name one kind's."
        )
    for kind in kinds:
        if all(name in fields for role, name in kind.items() if role != "context" or role in named):
            return {role: name for role, name in kind.items() if name in fields}
    wanted = dict.fromkeys(
        " with ".join(repr(name) for role, name in kind.items() if role != "context" or role in named)
        for kind in kinds[::-1]
    )
    raise UsageError(
        f"{place}: there is no field {', nor '.join(wanted)}; its fields are {fields[:20]}. Name the right ones with "
        "--text-field, --messages-field, or --prompt-field and --response-field (or the data.*_field keys)."
    )
