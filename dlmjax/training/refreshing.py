"""Brings the state up to date for a step: the copies that are due, and the rollouts of a new batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from dlmjax.core.types import Batch
from dlmjax.data.pipeline import OrderedRows
from dlmjax.models.lora import trained_part
from dlmjax.models.params import Params
from dlmjax.objectives.post_training import method_of
from dlmjax.training.rewards import Problem
from dlmjax.training.rollouts import Roller
from dlmjax.training.setup.run import Run
from dlmjax.training.state import TrainState


class Refresher:
    """What is due follows from the step alone, and the state holds the rest, so a resumed run needs nothing more."""

    def __init__(self, run: Run, own_rows: np.ndarray) -> None:
        self._run = run
        self._ordered = OrderedRows(run.corpora.train, run.order)
        method = method_of(run.program.objective)
        self._reference_every = method.reference_every if method and method.uses_reference else 0
        self._roll = run.rollouts and Roller(run.rollouts, run.program, run.settings.train.batch_size, own_rows)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, run.program.abstract_state.params)
        self._copy = jax.jit(_copy, out_shardings=trained_part(run.program.model, shardings))

    def __call__(self, state: TrainState, batch: Batch, step: int) -> tuple[TrainState, float]:
        """Also returns the FLOPs of any rollouts. `step` is about to be taken, and counts from 1."""
        flops = 0.0
        every = self._reference_every
        if every and step > every and self._is_first_taken(step, since=step - (step - 1) % every):
            state = state._replace(reference=self._weights(state))
        if self._roll and self._is_first_taken(step, since=self._run.record.pace.first_step_on_batch(step)):
            rollouts, flops = self._roll(state, batch, functools.partial(self._problem, step), step, f"At step {step}")
            state = state._replace(rollouts=rollouts)
            if state.old_policy is not None:
                state = state._replace(old_policy=self._weights(state))
        return state, flops

    def _problem(self, step: int, row: int) -> tuple[int, Problem]:
        source, number, _ = self._ordered.address(self._run.record.pace.first_row_of(step) + row)
        return source, self._run.problems[source][number]

    def _is_first_taken(self, step: int, since: int) -> bool:
        return all(map(self._run.settings.train.skips, range(since, step)))

    def _weights(self, state: TrainState) -> Params:
        return self._copy(trained_part(self._run.program.model, state.params))


def _copy(tree: Params) -> Params:
    return jax.tree.map(jnp.copy, tree)
