"""What a run does at each `eval.every`: the continuation bound on validation data, and a few samples."""

import dataclasses
from typing import Any

from dlmjax.evaluation.likelihood import Bound, continuation_bound
from dlmjax.models.lora import with_part
from dlmjax.training.setup import Run
from dlmjax.training.step import TrainState
from dlmjax.workdir.metrics import MetricsSink

_PROMPT_TOKENS = 16


@dataclasses.dataclass(frozen=True)
class Validation:
    bound: Bound
    samples: list[dict[str, str]]

    def summary(self) -> str:
        error = "" if self.bound.nelbo_stderr is None else f" ± {self.bound.nelbo_stderr:.3f}"
        return f"continuation bound {self.bound.nelbo:.3f}{error} nats a token"


class Validator:
    def __init__(self, run: Run) -> None:
        self._run, self._settings = run, run.settings.eval
        context = run.record.model.context_length
        self._prompts = [run.tokenizer.encode(prompt) for prompt in self._settings.prompts] or self._data_prompts()
        if not self._settings.samples:
            self._prompts = []
        elif self._settings.prompts:
            # A preset's prompts must not stop a run whose rows were made shorter.
            self._prompts = [prompt[: context // 2] for prompt in self._prompts]
        self._new_tokens = min(self._settings.sample_tokens, context - max(map(len, self._prompts), default=0))

    def __call__(self, state: TrainState, step: int, writer: MetricsSink) -> Validation:
        bound = self._bound(state.params)
        values: dict[str, Any] = {
            "valid/nelbo": bound.nelbo,
            "valid/nelbo_stderr": bound.nelbo_stderr,
            "valid/bits_per_byte": bound.bits_per_byte,
            **{f"valid/by_t/{span}": value for span, value in bound.by_t.items()},
            **{f"valid/by_position/{span}": value for span, value in bound.by_position.items()},
        }
        if state.ema is not None:
            values["valid/ema_nelbo"] = self._bound(with_part(state.params, state.ema)).nelbo
        if samples := self._samples(state):
            values["samples"] = samples
            writer.write_texts(step, [sample["prompt"] + sample["text"] for sample in samples])
        writer.write(step, values)
        return Validation(bound, samples)

    def _bound(self, params: Any) -> Bound:
        train = self._run.settings.train
        return continuation_bound(
            self._run.model(params),
            self._run.corpora.valid,
            max_rows=self._settings.rows,
            batch_size=train.batch_size // train.microbatches,
        )

    def _samples(self, state: TrainState) -> list[dict[str, str]]:
        samples = self._run.model(state.params).sample(
            self._prompts,
            max_new_tokens=self._new_tokens,
            temperature=self._settings.temperature,
            seed=self._run.settings.seed,
        )
        return [
            {"prompt": self._run.tokenizer.decode(prompt), "text": sample.text}
            for prompt, sample in zip(self._prompts, samples, strict=True)
        ]

    def _data_prompts(self) -> list[list[int]]:
        """Takes validation rows' own prompts, or else the start of their first documents."""
        valid, context = self._run.corpora.valid, self._run.record.model.context_length
        count, prompts = min(self._settings.samples, len(valid)), []
        for row in (valid[index * len(valid) // count] for index in range(count)):
            text = (row.segments == 1) & (row.tokens != self._run.tokenizer.eos_id)
            own = (
                row.tokens[row.is_prompt]
                if row.is_prompt.any()
                else row.tokens[text][: min(_PROMPT_TOKENS, context // 2)]
            )
            prompts.append(own[: context - 1].tolist())
        return prompts
