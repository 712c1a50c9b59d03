"""Measures a model under each combination of decoding settings, and counts what each costs."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from dlmjax.errors import UsageError
from dlmjax.evaluation.completion import sees_suffix
from dlmjax.evaluation.text import mean
from dlmjax.language_model import LanguageModel


class Point(NamedTuple):
    decoding: dict[str, Any]
    """The swept settings."""
    forward_passes: float
    """The mean for an output."""
    figures: dict[str, float]


def sweep(
    model: LanguageModel,
    measure: Callable[[LanguageModel, dict[str, Any]], dict[str, float]],
    grid: Mapping[str, Sequence[Any]],
    decoding: Mapping[str, Any],
) -> list[Point]:
    """Calls `measure(model, decoding)` for each point of `grid`. All the points' settings are checked first."""
    settings = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    for setting in settings:
        model.options({**decoding, **setting})
        sees_suffix(model, {**decoding, **setting})  # It refuses what the model's pattern rules out.
    points = []
    for setting in settings:
        counted = _Counted(model)
        figures = measure(cast(LanguageModel, counted), {**decoding, **setting})
        if not counted.passes:
            raise UsageError("Nothing was decoded, so there is nothing to sweep. Choose a task that scores text.")
        points.append(Point(setting, mean(counted.passes), figures))
    return points


class _Counted:
    """Stands for a model, and notes the forward passes behind each text that it generates."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.passes: list[int] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def generate(self, prompts: Sequence[Any], suffixes: Any = None, **decoding: Any) -> list[str]:
        if self._model.config.latent:
            options: Any = self._model.options(decoding)
            self.passes += [options.steps * options.candidates] * len(prompts)
            return self._model.generate(prompts, suffixes=suffixes, **decoding)
        decoding["trace"] = True
        samples = self._model.sample(prompts, suffixes=suffixes, **decoding)
        self.passes += [sample.trace.forward_passes for sample in samples if sample.trace]
        return [sample.text for sample in samples]
