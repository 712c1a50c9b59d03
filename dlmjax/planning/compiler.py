"""Runs the TPU's compiler on a step, and collects what it says."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache

from dlmjax.planning.hlo import Program

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_AMOUNT = r"([\d.]+)([BKMGT])"


class Compilation(NamedTuple):
    total_bytes: int
    """What a chip needs. After a refusal it is the least that the compiler could prove."""
    code_bytes: int
    program: Program | None
    """None if the compiler refused for lack of memory."""
    warnings: list[str]


def compile_for_tpu(traced: jax.stages.Traced, devices: int) -> Compilation:
    lowered, log = traced.lower(), list[str]()
    try:
        with _native_stderr(log), _without_compile_cache():
            compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        needed = _bytes_refused(str(error))
        if needed is None:
            raise
        return Compilation(needed, 0, None, [])
    memory = compiled.memory_analysis()
    assert memory is not None
    # The new state takes the old one's place, and only the rest of the output needs room of its own.
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    code = memory.generated_code_size_in_bytes
    warnings = [line.partition("] ")[2] or line for line in log if "involuntary full rematerialization" in line.lower()]
    return Compilation(
        held + memory.temp_size_in_bytes + code, code, Program(compiled.as_text() or "", devices), warnings
    )


def _bytes_refused(message: str) -> int | None:
    """Returns what the compiler said that it lacked room for, or None if HBM was not its complaint."""
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message[:500].lower():
        return None
    if used := re.search(rf"(?:Used|temporaries \(|hbm usage >=) ?{_AMOUNT}", message):
        return round(float(used[1]) * _UNITS[used[2]])
    single = re.search(r"size=(\d+)", message)
    return int(single[1]) if single else 0


@contextlib.contextmanager
def _native_stderr(lines: list[str]) -> Iterator[None]:
    """The compiler warns on the process's own standard error, which Python's redirection does not reach."""
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            lines += file.read().splitlines()


@contextlib.contextmanager
def _without_compile_cache() -> Iterator[None]:
    """A program for absent chips cannot be loaded from the cache, and a hit would skip the warnings."""
    enabled = jax.config.jax_enable_compilation_cache  # type: ignore[attr-defined]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()
