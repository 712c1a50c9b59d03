"""Runs a user's Python file, and turns its faults into messages that name the line."""

import contextlib
import re
import runpy
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dlmjax.core.errors import UsageError

_RUN: set[Path] = set()
_FILE = re.compile(r"(?:task:)?(.*\.py)/*(?::.*)?", re.DOTALL)


def run_file(file: Path) -> dict[str, Any]:
    """Returns what the file defines. The user must have named it, and not a folder that they opened."""
    _RUN.add(file.resolve())
    with faults_named(file):
        return runpy.run_path(str(file))


def unnamed_files(names: Any) -> list[str]:
    """Returns the Python files among a stored config's values that this process has not been told to run."""
    if isinstance(names, list | tuple):
        return [file for name in names for file in unnamed_files(name)]
    found = _FILE.fullmatch(names) if isinstance(names, str) else None
    return [found[1]] if found and Path(found[1]).expanduser().resolve() not in _RUN else []


@contextlib.contextmanager
def faults_named(file: Path) -> Iterator[None]:
    """Also decorates a function from that file."""
    try:
        yield
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise UsageError(f"{file}, line {line}: {type(error).__name__}: {error}") from error
