"""The built-in kinds of measure. Each takes a `Trained` and returns figures by name."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from dlmjax.errors import UsageError
from dlmjax.sampling import Decoding, LatentDecoding
from dlmjax.studies.measures.benchmarks import judged, tasks
from dlmjax.studies.measures.generating import control, generation, proteins, samples
from dlmjax.studies.measures.scoring import bound, prefix_only, recall
from dlmjax.studies.spec import DATA, Measure, plain, require_known

Function = Callable[..., Mapping[str, float | None]]

_FUNCTIONS: tuple[Function, ...] = (bound, prefix_only, recall, generation, samples, control, proteins, tasks, judged)
_KINDS = {function.__name__: function for function in _FUNCTIONS}
_TRIAL_ROWS = 4


def function_of(measure: Measure) -> Function:
    if not isinstance(measure.kind, str):
        return measure.kind
    require_known(measure.kind, _KINDS, "The measure")
    return _KINDS[measure.kind]


def check(measure: Measure) -> None:
    """Finds a mistyped argument before the hours of training that come before its use."""
    signature = inspect.signature(function_of(measure))
    known = [name for name, one in signature.parameters.items() if one.kind != one.VAR_KEYWORD][1:]
    if "decoding" in signature.parameters:
        known += [field.name for kind in (Decoding, LatentDecoding) for field in dataclasses.fields(kind)]
    for name in measure.arguments if isinstance(measure.kind, str) else ():
        require_known(name, known, f"In the measure {measure.name}, the argument")
    try:
        signature.bind(None, **measure.arguments)
    except TypeError as error:
        raise UsageError(f"In the measure {measure.name}: {error}.") from None
    for name, value in plain(measure.arguments).items():
        if not _is_plain(value):
            raise UsageError(
                f"In the measure {measure.name}, {name} is stored with the result, so it must be a number, a text or "
                f"a list of them; got {value!r}."
            )


def arguments_of(measure: Measure, trial: bool) -> dict[str, Any]:
    arguments = plain(measure.arguments)
    if trial and "max_rows" in inspect.signature(function_of(measure)).parameters:
        arguments["max_rows"] = min(arguments.get("max_rows") or _TRIAL_ROWS, _TRIAL_ROWS)
    return arguments


def describe(measure: Measure) -> str:
    arguments = ", ".join(f"{name}={value}".replace(DATA, "") for name, value in plain(measure.arguments).items())
    return f"{measure.name}({arguments})"


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
