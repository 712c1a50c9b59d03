"""The built-in rewards, which check an answer against the record's own response."""

import ast
import builtins
import math
import re
import threading
import warnings
from collections.abc import Sequence
from typing import Any

from dlmjax.evaluation.tasks.execution import passes

_SECONDS_TO_COMPARE = 5
_DIGITS = 6
_BOX = "\\boxed"
# GSM8K's mark. Before words and further lines it is a Markdown heading.
_AFTER_MARK = re.compile(r"####(?! *(?:\d+[.)] )?[^\W\d]{2}.*\n\s*\S)\s*(.+)")
_WORD = re.compile(r"\(?(?<![\\a-zA-Z{])(?!sqrt|pi\b)[^\W\d_]{2}")
_TEXT_COMMAND = re.compile(r"\\(?:text|mbox|mathrm|begin|end)\w*\{[^{}]*\}")
_MARKED_UP = re.compile(r"\$|\\boxed|\\[(\[]|\*\*|\n")
_PLAIN_NUMBER = re.compile(r"[-+]?[\d.,]+%?")
# Notations of which math-verify would read only a part.
_RESPELLINGS = {
    "\N{MINUS SIGN}": "-",
    r"(?<=\d)[eE]([+-]?\d+)\b": r"*10^(\1)",
    r"\b(\d{1,3}) (\d{3})$": r"\1\2",
    r"(?<![\d.,/])(\d+) (\d+/\d+)": r"(\1+\2)",
}

_CODE_BLOCK = re.compile(r"```(?:python3?|py)?\n(.*?)```", re.DOTALL)
# The answer's own `__main__` block and functions named as tests do not run. Those of the tests do.
_TESTING = """
import asyncio, inspect, sys, types, unittest
scope = {{"__name__": "program"}}
exec({program!r}, scope)
own = dict(scope)
sys.modules["solution"] = types.SimpleNamespace(**own)
scope["__name__"] = "__main__"
unittest.main = lambda *arguments, **keywords: None
try:
    exec({tests!r}, scope)
except SystemExit as leaving:  # As in sys.exit(unittest.main()). It must be the tests' own.
    assert not leaving.code and not leaving.__traceback__.tb_next.tb_next
def call(test):
    result = test()
    assert (asyncio.run(result) if inspect.iscoroutine(result) else result) is not False
for name, test in list(scope.items()):
    if test is own.get(name) or getattr(test, "__module__", None) != "__main__":
        continue
    if isinstance(test, type) and issubclass(test, unittest.TestCase):
        assert unittest.defaultTestLoader.loadTestsFromTestCase(test).run(unittest.TestResult()).wasSuccessful()
    elif isinstance(test, type) and name.startswith("Test"):
        for method in dir(test):
            if method.startswith("test"):
                case = test()
                getattr(case, "setup_method", lambda: None)()
                call(getattr(case, method))
    elif isinstance(test, types.FunctionType) and name.startswith("test"):
        call(test)
    elif name == {checker!r}:
        test(own[{entry!r}])
"""


def number_match(answers: Sequence[str], references: Sequence[str]) -> list[bool]:
    r"""Whether each answer's final value is its reference's, as math-verify judges.

    That is the last one after `####` or in `\boxed{}`. Without either, math-verify finds it in the text.

    >>> number_match(["So 1,250.0 in all.", "#### 7 (not 1250)", "No idea"], ["2*625=1250\n#### 1250"] * 3)
    [True, False, False]
    """
    wanted = {reference: _final_value(reference) for reference in dict.fromkeys(references)}
    if not all(wanted.values()):
        raise ValueError("the record's response holds no number to match. Was it cut off, or left out?")
    pairs = zip(answers, references, strict=True)
    return [_is_equal(wanted[right], _final_value(answer)) for answer, right in pairs]


def run_python(
    prompts: Sequence[str], answers: Sequence[str], references: Sequence[str], entry_point: Sequence[str | None] = ()
) -> list[bool]:
    """Whether each answer, or its first block of code, passes the tests that are its reference. It is no sandbox."""
    if not all(map(str.strip, references)):
        raise ValueError("the record has no response, which must hold the tests to run")
    for tests in dict.fromkeys(references):
        _check_runnable(tests)
    cases = zip(prompts, answers, references, entry_point or [None] * len(answers), strict=True)
    return passes([_tested_program(*case) for case in cases])


def empty_program(tests: str) -> str:
    """Returns an answer that defines every name that the tests use, as a function that does nothing."""
    names = {node.id for node in ast.walk(_parsed(tests)) if isinstance(node, ast.Name)} - set(vars(builtins))
    return "\n".join(f"def {name}(*arguments, **keywords): pass" for name in sorted(names))


def _check_runnable(tests: str) -> None:
    for node in ast.walk(_parsed(tests)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test_"):
            needed = {one.arg for one in node.args.args[: len(node.args.args) - len(node.args.defaults)]}
            if needed and any("pytest" in ast.dump(decorator) for decorator in node.decorator_list):
                raise ValueError(f"{node.name} needs pytest for its arguments. Write its cases as a loop")


def _is_equal(wanted: list[Any], given: list[Any]) -> bool:
    from math_verify import verify  # It brings SymPy, which is slow to import.

    # It rounds to decimal places, which would make all tiny numbers equal.
    size = abs(wanted[0]) if getattr(wanted[0], "is_Number", False) else 0
    zeros = int(-math.log10(size)) if 1e-300 < size < 1 else 0
    return verify(wanted, given, float_rounding=_DIGITS + zeros, timeout_seconds=_time_limit())


def _final_value(text: str) -> list[Any]:
    from math_verify import parse

    text = _final_part(text).strip()
    for spelling, plain in _RESPELLINGS.items():
        text = re.sub(spelling, plain, text)
    # Outside dollars, math-verify would take one number of a formula for its value.
    is_prose = _MARKED_UP.search(text) or _WORD.search(_TEXT_COMMAND.sub("", text))
    is_formula = not (is_prose or _PLAIN_NUMBER.fullmatch(text)) and re.search(r"[\d\\]", text)
    return parse(f"${text.rstrip('.')}$" if is_formula else text, parsing_timeout=_time_limit())


def _final_part(text: str) -> str:
    """Returns the text from the last box on, or else what follows the last mark, less any words after its value."""
    mark = next(reversed(list(_AFTER_MARK.finditer(text))), None)
    box = text.rfind(_BOX)
    if not mark or box > mark.start():
        return text[max(box, 0) :]
    value = _WORD.split(mark[1], maxsplit=1)[0]
    return value if re.search(r"\d", value) else mark[1]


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
    """Names those at the top level."""
    return [node.name for node in _parsed(code).body if isinstance(node, ast.FunctionDef)]


def _parsed(code: str) -> ast.Module:
    """A text that is no Python is an empty module."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])
