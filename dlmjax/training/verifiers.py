"""The built-in rewards, which check an answer against the record's own response."""

import ast
import re
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from dlmjax.evaluation.tasks.execution import passes

_SECONDS_TO_COMPARE = 5
# GSM8K's mark, and the notations of which math-verify would read only a part.
_AFTER_MARK = re.compile(r"####\s*(\d+ \d+/\d+|\S+)")
_RESPELLINGS = {
    "\N{MINUS SIGN}": "-",
    r"(?<=\d)[eE]([+-]?\d+)\b": r"*10^(\1)",
    r"(?<![\d.,/])(\d+) (\d+/\d+)": r"(\1+\2)",
}

_CODE_BLOCK = re.compile(r"```(?:python3?|py)?\n(.*?)```", re.DOTALL)
# The answer's own `__main__` block and functions named as tests do not run. Those of the tests do.
_TESTING = """
import types, unittest
scope = {{"__name__": "program"}}
exec({program!r}, scope)
own = dict(scope)
scope["__name__"] = "__main__"
unittest.main = lambda *arguments, **keywords: None
exec({tests!r}, scope)
for name, test in list(scope.items()):
    if test is own.get(name) or getattr(test, "__module__", None) != "__main__":
        continue
    if isinstance(test, type) and issubclass(test, unittest.TestCase):
        assert unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult()).wasSuccessful()
    elif isinstance(test, type) and name.startswith("Test"):
        for method in dir(test):
            if method.startswith("test"):
                getattr(test(), method)()
    elif isinstance(test, types.FunctionType) and name.startswith("test"):
        test()
    elif name == {checker!r}:
        test(own[{entry!r}])
"""


def number_match(answers: Sequence[str], references: Sequence[str]) -> list[bool]:
    r"""Whether each answer's final value is its reference's, as math-verify judges.

    That is the last one after `####` or in `\boxed{}`, or else the last of all.

    >>> number_match(["So 1,250.0 in all.", "#### 7 (not 1250)", "No idea"], ["2*625=1250\n#### 1250"] * 3)
    [True, False, False]
    """
    from math_verify import verify  # It brings SymPy, which is slow to import.

    wanted = {reference: _final_value(reference) for reference in dict.fromkeys(references)}
    if not all(wanted.values()):
        raise ValueError("the record's response holds no number to match. Was it cut off, or left out?")
    pairs = zip(answers, references, strict=True)
    return [verify(wanted[right], _final_value(answer), timeout_seconds=_time_limit()) for answer, right in pairs]


def run_python(
    prompts: Sequence[str], answers: Sequence[str], references: Sequence[str], entry_point: Sequence[str | None] = ()
) -> list[bool]:
    """Whether each answer, or its first block of code, passes the tests that are its reference. It is no sandbox."""
    if not all(map(str.strip, references)):
        raise ValueError("the record has no response, which must hold the tests to run")
    cases = zip(prompts, answers, references, entry_point or [None] * len(answers), strict=True)
    return passes([_tested_program(*case) for case in cases])


def _final_value(text: str) -> list[Any]:
    from math_verify import parse

    text = next(reversed(_AFTER_MARK.findall(text)), text)
    for spelling, plain in _RESPELLINGS.items():
        text = re.sub(spelling, plain, text)
    is_bare_latex = text.lstrip("-").startswith("\\") and not re.search(r"\$|\\boxed|\\[(\[]", text)
    return parse(f"${text}$" if is_bare_latex else text, parsing_timeout=_time_limit())


def _time_limit() -> int | None:
    """math-verify keeps time with a signal, which only the main thread gets."""
    return _SECONDS_TO_COMPARE if threading.current_thread() is threading.main_thread() else None


def _tested_program(prompt: str, answer: str, tests: str, entry: str | None) -> str:
    program = next(iter(_CODE_BLOCK.findall(answer)), answer)
    begun = _functions(prompt)
    if begun:  # As in HumanEval, the answer goes on from the prompt's code.
        program = f"{prompt.rstrip()}\n{program}"
    entry = entry or next(reversed(begun or _functions(program)), "")
    # Tests that call their own `check` may give it anything.
    checker = None if re.search(r"(?<!def )\bcheck\(", tests) else "check"
    return _TESTING.format(program=program, tests=tests, checker=checker, entry=entry)


def _functions(code: str) -> list[str]:
    """Names those at the top level, of a text that may be no Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return [node.name for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
