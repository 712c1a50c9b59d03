"""Metrics of tasks with exact answers: the problems that a model solves, and the errors that it repairs."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlmjax.core.errors import UsageError
from dlmjax.data.chat import ChatFormat
from dlmjax.data.tasks import names
from dlmjax.data.tasks.task import Task
from dlmjax.evaluation.completion import answer, start_ids
from dlmjax.evaluation.options import Options, Scorer, counts
from dlmjax.evaluation.rows import HeldOut
from dlmjax.inference.language_model import LanguageModel

_PROBLEMS = 1000
_TRIES = 100
_Z_95 = 1.959964

_Problems = Sequence[tuple[str, str]]
_TaskMetric = Callable[[LanguageModel, Mapping[str, Any], Options, str, Task, _Problems], dict[str, Any]]


def accuracy(model: LanguageModel, task: Task | str, *, limit: int | None = None, **decoding: Any) -> dict[str, Any]:
    """Returns the `accuracy` on a task's test problems, its 95% Wilson `accuracy_interval`, and how many `problems`.

    A problem that does not fit the model's context counts as wrong, and `scored/accuracy` counts the others.

    Args:
      model: the model to test.
      task: a `Task`, or a name such as `task:sudoku:size=6`, whose options may choose another split.
      limit: use only this many problems. By default up to 1,000.
      **decoding: the keywords of `generate`.

    >>> dlmjax.accuracy(dlmjax.load("runs/mine"), "task:addition:digits=2", limit=4)["problems"]
    4
    """
    options = Options(limit=limit)
    if isinstance(task, Task):
        return solved(model, decoding, options, "task", task, list(task.draw("test", limit or _PROBLEMS)))
    if not names.is_task(task):
        raise UsageError(f"Give a dlmjax.Task, or a name such as task:addition; got {task!r:.60}.")
    return on_each_task(solved, HeldOut(model.as_stored(), [task]), options)(model, decoding)


def on_each_task(metric: _TaskMetric, data: HeldOut, options: Options) -> Scorer:
    """With several tasks, each result's name ends with its task's."""
    if not data.tasks:
        raise UsageError("accuracy and repair need a task:NAME among the data. For pairs, name exact_match.")
    sets = {name: names.parse(names.in_split(name, "test")) for name in data.tasks}
    problems = {name: list(one.pairs(options.items)) for name, one in sets.items()}
    return lambda model, decoding: {
        f"{key}/{name}" if len(sets) > 1 else key: value
        for name, one in sets.items()
        for key, value in metric(model, decoding, options, name, one.task, problems[name]).items()
    }


def solved(
    model: LanguageModel, decoding: Mapping[str, Any], options: Options, name: str, task: Task, problems: _Problems
) -> dict[str, Any]:
    prompts = [prompt for prompt, _ in problems]
    samples = answer(model, prompt_ids(model, prompts), decoding, progress=options.progress)
    answers = [None if sample is None else sample.text.strip() for sample in samples]
    items = [
        {
            "task": name,
            "prompt": prompt,
            "answer": text,
            "is_right": text is not None and bool(task.check(prompt, text)),
        }
        for prompt, text in zip(prompts, answers, strict=True)
    ]
    options.on_items(items, model, decoding)
    right = sum(bool(item["is_right"]) for item in items)
    results = {"accuracy": right / len(items), "accuracy_interval": wilson(right, len(items)), "problems": len(items)}
    return results | counts("accuracy", len(items), len(items) - answers.count(None))


def repaired(
    model: LanguageModel, decoding: Mapping[str, Any], options: Options, name: str, task: Task, problems: _Problems
) -> dict[str, Any]:
    """Returns the share of spoilt answers that `correct` makes right, and of right ones that it leaves unchanged.

    An answer is spoilt by one character, which is replaced by another that answers have.
    """
    rng = random.Random(0)
    alphabet = sorted({character for _, right in problems for character in right})
    spoilt = [_spoilt(task, prompt, right, alphabet, rng) for prompt, right in problems]
    prompts = prompt_ids(model, [prompt for prompt, _ in problems])
    fitting = [
        (prompt, ids, wrong, right)
        for (prompt, right), ids, wrong in zip(problems, prompts, spoilt, strict=True)
        if len(ids) + max(map(len, model.tokenizer.encode_batch([wrong, right]))) <= model.config.context_length
    ]
    drafts = [wrong for _, _, wrong, _ in fitting] + [right for *_, right in fitting]
    corrected = model.correct(drafts, prompts=[ids for _, ids, _, _ in fitting] * 2, **decoding)
    mended = sum(bool(task.check(prompt, text)) for (prompt, *_), text in zip(fitting, corrected, strict=False))
    kept = sum(right == text for (*_, right), text in zip(fitting, corrected[len(fitting) :], strict=True))
    results = {"repaired": mended / len(problems), "left_alone": kept / len(problems)}
    return results | counts("repair", len(problems), len(fitting))


def wilson(right: int, total: int) -> list[float]:
    """The 95% interval of a share, which is sound near 0 and 1 too.

    >>> [round(end, 3) for end in wilson(0, 10)]
    [0.0, 0.278]
    """
    centre = right + _Z_95**2 / 2
    spread = _Z_95 * math.sqrt(right * (total - right) / total + _Z_95**2 / 4)
    low, high = ((centre + sign * spread) / (total + _Z_95**2) for sign in (-1, 1))
    return [low if right else 0.0, high if right < total else 1.0]


def _spoilt(task: Task, prompt: str, right: str, alphabet: Sequence[str], rng: random.Random) -> str:
    for _ in range(_TRIES):
        place = rng.randrange(len(right))
        changed = right[:place] + rng.choice(alphabet) + right[place + 1 :]
        if not task.check(prompt, changed):
            return changed
    raise ValueError(f"No single character makes {right!r} a wrong answer to {prompt!r}.")


def _is_chat(model: LanguageModel) -> bool:
    """Whether pairs were given to it in a chat template."""
    run_config = model.origin.run_config if model.origin else None
    return bool(model.tokenizer.chat_template) and (not run_config or run_config["data"]["chat_template"])


def prompt_ids(model: LanguageModel, prompts: Sequence[str]) -> list[list[int]]:
    if _is_chat(model):
        form = ChatFormat(model.tokenizer)
        return [form.prompt([{"role": "user", "content": prompt}]) for prompt in prompts]
    return [start_ids(model) + model.tokenizer.encode(prompt) for prompt in prompts]
