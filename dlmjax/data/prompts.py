"""Gathers prompts from flags, a file or standard input."""

import io
import os
import stat
import sys
from collections.abc import Iterable, Sequence

from dlmjax.data.files import format_of_name
from dlmjax.data.readers import check_text, json_lines, open_text, reading, string_field
from dlmjax.errors import UsageError
from dlmjax.paths import as_path


def read_prompts(texts: Sequence[str], suffixes: Sequence[str] | None, file: str | None) -> list[tuple[str, str]]:
    """Returns (prompt, suffix) pairs. With no prompt from anywhere, one empty prompt."""
    pairs = [(check_text(text, "--prompt"), "") for text in texts]
    if file == "-" or (file is None and not texts and _is_piped()):
        pairs += _read_stream(sys.stdin.buffer.read(), "standard input")
    elif file is not None:
        pairs += _read_file(file)
    if file is not None and len(pairs) == len(texts):
        raise UsageError(f"{'Standard input' if file == '-' else file} holds no prompt. Write one a line.")
    pairs = pairs or [("", "")]
    if suffixes is None:
        return pairs
    if len(suffixes) != len(pairs) or any(suffix for _, suffix in pairs):
        raise UsageError(
            f"Give one suffix for each of the {len(pairs)} prompt(s), by --suffix or in the file but not both."
        )
    return [(prompt, check_text(suffix, "--suffix")) for (prompt, _), suffix in zip(pairs, suffixes, strict=True)]


def _read_file(file: str) -> list[tuple[str, str]]:
    path = as_path(file)
    if not path.exists() or path.is_dir():
        raise UsageError(f"There is no prompts file {file}.")
    with reading(path):
        if not path.is_file():
            return _read_stream(path.read_bytes(), file)
        with open_text(path) as lines:
            return (_json_prompts if format_of_name(path) == "jsonl" else _text_lines)(lines, file)


def _read_stream(data: bytes, name: str) -> list[tuple[str, str]]:
    """A pipe has no file ending, so it is JSON Lines if its first line is an object with a prompt."""
    lines = list(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "surrogateescape"))
    is_json = lines and lines[0].lstrip().startswith("{") and '"prompt"' in lines[0]
    return (_json_prompts if is_json else _text_lines)(lines, name)


def _json_prompts(lines: Iterable[str], name: str) -> list[tuple[str, str]]:
    pairs = []
    for place, record in json_lines(lines, name):
        if "prompt" not in record:
            raise UsageError(f"{place}: there is no field 'prompt'; its fields are {list(record)[:20]}.")
        suffix = string_field(record, "suffix", place) if record.get("suffix") is not None else ""
        pairs.append((string_field(record, "prompt", place), suffix))
    return pairs


def _text_lines(lines: Iterable[str], name: str) -> list[tuple[str, str]]:
    return [
        (check_text(line, name, number).removesuffix("\n"), "") for number, line in enumerate(lines, 1) if line.strip()
    ]


def _is_piped() -> bool:
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
