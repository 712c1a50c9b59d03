"""What a post-training method adds to a validation: its own terms on preferences, or the reward of fresh rollouts."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from dlmjax.core.types import Batch, Terms
from dlmjax.data.preference_rows import PreferenceRows
from dlmjax.data.rows import DocumentRows, Rows
from dlmjax.data.splits import PrefixSampler
from dlmjax.models.params import bind
from dlmjax.objectives.post_training import method_of
from dlmjax.parallel.transfer import fetch, put_whole_rows
from dlmjax.training.copies import against_copies
from dlmjax.training.rollouts import Roller
from dlmjax.training.setup.run import Run
from dlmjax.training.state import TrainState

_SUMMARIES = {"ranked_rightly": "{:.3f} of the pairs ranked rightly", "reward": "mean reward {:.3f}"}
# Training's turns count up from 1, so these never meet them.
_FIRST_TURN = 2**31 - 1


class HeldOutTerms:
    """Each validation has the same rows and the same noise. Sources get even shares of `eval.rows`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._method = method_of(run.program.objective)
        self._batch_size = run.settings.train.batch_size

    def __call__(self, state: TrainState, step: int) -> dict[str, float]:
        totals: dict[str, float] = collections.defaultdict(float)
        count = 0
        for terms, rows in self._measure(state, step):
            count += rows
            for name, value in terms.items():
                totals[name] += rows * float(value)
        return {name: total / count for name, total in totals.items()}

    def _measure(self, state: TrainState, step: int) -> Iterator[tuple[dict[str, Any], int]]:
        """Yields the means of each batch, and how many rows they are of."""
        run = self._run
        for index, rows in enumerate(run.corpora.held_out_rows):
            reward = run.valid_rewards[index] if run.valid_rewards else None
            if self._method and self._method.reads_rejected and isinstance(rows, PreferenceRows):
                size = self._batch_size // run.program.microbatches
                for turn, (batch, count, _) in enumerate(self._batches(rows.with_rejected(), size)):
                    is_row = np.arange(size)[:, None] < count
                    batch = put_whole_rows(batch._replace(segments=batch.segments * is_row), run.program.mesh)
                    yield fetch(self._terms(state, batch, np.int32(turn))), count
            elif run.rollouts and reward and isinstance(rows, DocumentRows | PreferenceRows):
                size = self._batch_size
                roll = Roller(run.rollouts.for_rows(rows, reward), run.program, size, np.arange(size))
                for turn, (batch, count, indices) in enumerate(self._batches(rows, size)):
                    problems = [(0, run.valid_problems[index][row]) for row in indices]
                    when = f"In the validation of step {step}"
                    rollouts, _ = roll(state, batch, problems.__getitem__, _FIRST_TURN - turn, when)
                    yield {"reward": fetch(rollouts.rewards)[:count].mean()}, count

    def _batches(self, rows: Rows, size: int) -> Iterator[tuple[Batch, int, list[int]]]:
        """Yields each with its count of rows and their indices. The last row is repeated to fill the last batch."""
        count = min(len(rows), -(-self._run.settings.eval.rows // len(self._run.corpora.held_out_rows)))
        split = functools.partial(PrefixSampler("prompt").split, rng=np.random.default_rng(0))
        for first in range(0, count, size):
            indices = np.minimum(np.arange(first, first + size), count - 1) * len(rows) // count
            batch = jax.tree.map(lambda *leaves: np.stack(leaves), *(split(rows[int(index)]) for index in indices))
            yield batch, min(size, count - first), indices.tolist()

    @functools.cached_property
    def _terms(self) -> Any:
        program = self._run.program

        def terms(state: TrainState, batch: Batch, turn: jax.Array) -> Terms:
            objective = against_copies(program.objective, program.model, state.params, state.reference, None)
            view = program.corrupt(batch, turn, state.objective, seed=0)
            found = objective.loss(bind(program.model, state.params), view)
            return {name: term for name, term in found.items() if term.ndim == 0}

        return jax.jit(terms)


def summarize(terms: dict[str, float]) -> list[str]:
    return [form.format(terms[name]) for name, form in _SUMMARIES.items() if name in terms]
