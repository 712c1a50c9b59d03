"""Reward functions: the built-in ones, a user's, and a call that names the answer which made one fail."""

import decimal
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlmjax.core.errors import UsageError, first_line, suggestion
from dlmjax.core.user_code import run_file
from dlmjax.data.tasks import names
from dlmjax.data.tasks.task import Task
from dlmjax.evaluation.tasks.execution import passes

Reward = Callable[..., Any]
"""Takes lists of prompts and answers, and of `references` if it names them. Returns a number for each answer."""

OWN = "custom"
"""What a workdir records of a function that was given to `Trainer`."""

_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_MARKED_NUMBER = re.compile(rf"(?:####|\\boxed\{{)[\s\\$]*({_NUMBER})")
_CODE_BLOCK = re.compile(r"```(?:python3?|py)?\n(.*?)```", re.DOTALL)
_SHOWN_CHARACTERS = 4000


class Attempt(NamedTuple):
    prompt: str
    answer: str
    reference: str
    """The data's own response, if it has one."""


class Fault(Exception):
    """What was wrong with a reward's call."""


def number_match(prompts: Sequence[str], answers: Sequence[str], references: Sequence[str]) -> list[bool]:
    r"""Whether each answer's final number is its reference's, as in GSM8K.

    That is the last one after `####` or in `\boxed{}`, or else the last of all.

    >>> number_match([""] * 3, ["So 1,250.0 in all.", "#### 7 (not 1250)", "No idea"], ["2*625=1250\n#### 1250"] * 3)
    [True, False, False]
    """
    wanted = list(map(_final_number, references))
    if None in wanted:
        raise ValueError("the record's response holds no number to match. Was it cut off, or left out?")
    return [_final_number(answer) == number for answer, number in zip(answers, wanted, strict=True)]


def run_python(prompts: Sequence[str], answers: Sequence[str], references: Sequence[str]) -> list[bool]:
    """Whether each answer, or its first block of code, passes the tests that are its reference. It is no sandbox."""
    if not all(map(str.strip, references)):
        raise ValueError("the record has no response, which must hold the tests to run")
    programs = (next(iter(_CODE_BLOCK.findall(answer)), answer) for answer in answers)
    return passes([f"{program}\n\n{tests}" for program, tests in zip(programs, references, strict=True)])


_BUILT_IN: dict[str, Reward] = {"number": number_match, "run_python": run_python}


def find_reward(name: str | None, own: Reward | None) -> Reward | None:
    """Returns None for `task`, which each source has its own of."""
    if name == OWN:
        if own is None:
            raise UsageError("This run's reward is a function of your own. Give it as Trainer(..., reward=...).")
        return own
    if name in (None, "task"):
        return None
    return _BUILT_IN.get(name) or _from_file(name)


def task_reward(source: str) -> Reward | None:
    return functools.partial(_checked, names.parse(source).task) if names.is_task(source) else None


def reads_references(reward: Reward) -> bool:
    return "references" in inspect.signature(reward).parameters


def check_signature(reward: Any, name: str) -> None:
    try:
        inspect.signature(reward).bind([], [], **_keywords(reward, []))
    except TypeError:
        raise UsageError(
            f"{name} must be a function of (prompts, answers) or of (prompts, answers, references); got {reward!r:.60}."
        ) from None


def rewards_of(reward: Reward, attempts: Sequence[Attempt], when: str) -> np.ndarray:
    """If the reward raises, it is tried on each answer alone, to find the one to show."""
    try:
        values = _call(reward, attempts)
    except Fault as fault:
        for attempt in attempts:
            try:
                _call(reward, [attempt])
            except Fault as own_fault:
                raise _stop(f"{own_fault}", "It was given", attempt, when) from own_fault.__cause__
        which = f"It does so on none of these {len(attempts)} answers alone. The first is"
        raise _stop(f"{fault}", which, attempts[0], when) from fault.__cause__
    for attempt, value in zip(attempts, values, strict=True):
        if not _is_finite(value):
            raise _stop(f"returned {value!r:.60}, which is no finite number", "It was given", attempt, when)
    return np.array([float(value) for value in values], np.float32)


def _call(reward: Reward, attempts: Sequence[Attempt]) -> list[Any]:
    prompts, answers, references = map(list, zip(*attempts, strict=True))
    try:
        values = reward(prompts, answers, **_keywords(reward, references))
        is_scalar = not hasattr(values, "__iter__") or getattr(values, "shape", None) == ()
        listed = None if is_scalar or isinstance(values, str | dict) else list(values)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise Fault(
            f"raised {type(error).__name__}: {first_line(error)} ({frame.filename}, line {frame.lineno})"
        ) from error
    if listed is None or len(listed) != len(attempts):
        raise Fault(f"returned {values!r:.60}, and must return a list with one number for each answer")
    return listed


def _keywords(reward: Reward, references: list[str]) -> dict[str, list[str]]:
    return {"references": references} if reads_references(reward) else {}


def _is_finite(value: Any) -> bool:
    try:
        return not isinstance(value, str | bytes) and abs(float(value)) <= float(np.finfo(np.float32).max)
    except (TypeError, ValueError, OverflowError):
        return False


def _stop(what: str, which: str, attempt: Attempt, when: str) -> UsageError:
    return UsageError(
        f"{when} the reward {what}. {which}:\n"
        f"  prompt: {attempt.prompt[-_SHOWN_CHARACTERS:]!r}\n"
        f"  answer: {attempt.answer[:_SHOWN_CHARACTERS]!r}\n"
        "The steps before it are saved. To go on with a mended reward, name this workdir as fork_from in a new one."
    )


def _checked(task: Task, prompts: Sequence[str], answers: Sequence[str]) -> list[bool]:
    return [bool(task.check(prompt, answer.strip())) for prompt, answer in zip(prompts, answers, strict=True)]


def _final_number(text: str) -> decimal.Decimal | None:
    found = _MARKED_NUMBER.findall(text) or re.findall(_NUMBER, text)
    return decimal.Decimal(found[-1].replace(",", "")) if found else None


def _from_file(name: str) -> Reward:
    path, _, function = name.partition(".py:")
    file = Path(f"{path}.py" if function else name).expanduser()
    if file.suffix != ".py":
        choices = suggestion(name, ["task", *_BUILT_IN])
        raise UsageError(f"rollout.reward cannot be {name!r}. {choices} Or name your own FILE.py.")
    if not file.is_file():
        raise UsageError(f"rollout.reward names {file}, which does not exist.")
    function = function or "reward"
    defined = run_file(file)
    if function not in defined:
        raise UsageError(f"{file} must define {function}(prompts, answers).")
    check_signature(defined[function], f"{function} in {file}")
    return defined[function]
