"""Lets a caller see the samples behind the texts that a task or a benchmark asks a model for."""

from collections.abc import Sequence
from typing import Any, cast

from dlmjax.language_model import LanguageModel
from dlmjax.sampling import Sample


def recording(model: LanguageModel) -> tuple[LanguageModel, list[Sample]]:
    """Returns a stand-in for the model, and the list that gets each sample that it generates, with any trace."""
    recorder = _Recorder(model)
    return cast(LanguageModel, recorder), recorder.drawn


class _Recorder:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.drawn: list[Sample] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def generate(self, prompts: Sequence[Any], **decoding: Any) -> list[str]:
        if not self._model.config.latent:
            decoding["trace"] = True
        samples = self._model.sample(prompts, **decoding)
        self.drawn += samples
        return [sample.text for sample in samples]
