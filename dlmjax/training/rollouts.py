"""Samples a batch's answers on the mesh, and has them rewarded on the hosts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from dlmjax.core.errors import UsageError
from dlmjax.core.types import Batch
from dlmjax.models.config import ModelConfig
from dlmjax.models.flops import forward_flops
from dlmjax.models.lora import with_part
from dlmjax.models.params import Params, bind
from dlmjax.objectives.post_training import Rollouts
from dlmjax.parallel.sharding import constrain
from dlmjax.parallel.transfer import fetch, largest_of_hosts, put_own_rows
from dlmjax.sampling.canvas import Canvas
from dlmjax.sampling.program import Program
from dlmjax.sampling.rollouts import Answered, RowSampler
from dlmjax.training.rewards import Attempt, Problem, Reward, rewards_of
from dlmjax.training.setup.rollout_plan import RolloutPlan
from dlmjax.training.state import TrainState
from dlmjax.training.step import StepProgram

ProblemAt = Callable[[int], tuple[int, Problem]]
"""Gives a row of the global batch its source's number and its record."""


class Roller:
    """Call it under the mesh, and alike on every host."""

    def __init__(self, plan: RolloutPlan, program: StepProgram, batch_size: int, own_rows: np.ndarray) -> None:
        self._plan = plan
        self._program = program
        self._batch_size = batch_size
        self._own_rows = own_rows
        self._geometry = plan.sampler.geometry

    def __call__(
        self, state: TrainState, batch: Batch, problem_at: ProblemAt, turn: int, when: str
    ) -> tuple[Rollouts, float]:
        """Also returns their FLOPs.

        `batch` has this host's rows. The noise follows from the seed and the `turn`. `when` opens an error.
        """
        plan = self._plan
        program = self._program
        prompts = [tokens[is_prompt] for tokens, is_prompt in zip(batch.tokens, batch.is_prompt, strict=True)]
        canvas = self._put(plan.sampler.paint(prompts, self._geometry))
        params = state.params
        if plan.sampling.model == "reference":
            assert state.reference is not None
            params = with_part(params, state.reference)
        static = plan.sampler, program.model, plan.sampling.group_size, program.microbatches
        answered, prompt_lengths = _sample(*static, params, canvas, np.uint32(program.seed), np.int32(turn))
        rewards = np.zeros(answered.ends.shape, np.float32)
        if plan.rewards:
            rewards = self._rewards(fetch(answered), fetch(prompt_lengths), problem_at, when)
        whole = NamedSharding(program.mesh, PartitionSpec())
        on_mesh = jax.make_array_from_callback(rewards.shape, whole, lambda index: rewards[index])
        sizes = fetch((prompt_lengths[:, None], answered.ends, answered.widths[:, None], answered.steps))
        flops = rollout_flops(program.model, plan.sampler.program, *sizes)
        return Rollouts(answered.tokens, answered.ends, answered.widths, on_mesh), flops

    def _rewards(self, answered: Answered, prompt_lengths: np.ndarray, problem_at: ProblemAt, when: str) -> np.ndarray:
        """Each host rewards its share of the prompts, so all end with the same figures whatever the function does."""
        mesh = self._program.mesh
        hosts, host = (jax.process_count(), jax.process_index()) if mesh.is_multi_process else (1, 0)
        by_function: dict[int, tuple[Reward, dict[int, Problem]]] = {}
        for row in np.array_split(np.arange(self._batch_size), hosts)[host].tolist():
            source, problem = problem_at(row)
            function = self._plan.rewards[source]
            by_function.setdefault(id(function), (function, {}))[1][row] = problem

        rewards = np.full(answered.ends.shape, -np.inf, np.float32)
        failure = None
        try:
            for function, problems in by_function.values():
                attempts = [
                    Attempt(problem, answer)
                    for row, problem in problems.items()
                    for answer in self._answers(answered, row, prompt_lengths[row])
                ]
                rewards[list(problems)] = rewards_of(function, attempts, when).reshape(len(problems), -1)
        except UsageError as error:  # The other hosts must learn of it, as a save takes them all.
            failure = error
            rewards[:] = np.inf
        if mesh.is_multi_process:
            rewards = fetch(largest_of_hosts(rewards.ravel(), mesh)).reshape(rewards.shape)
        if np.isinf(rewards).any():
            raise failure or UsageError(f"{when} the reward failed on another host, whose log has the answer.")
        return rewards

    def _answers(self, answered: Answered, row: int, start: int) -> list[str]:
        group = zip(np.asarray(answered.tokens[row]), answered.ends[row], strict=True)
        return [self._plan.texts.answer(tokens[:start], tokens[start:end]) for tokens, end in group]

    def _put(self, rows: Any) -> Any:
        return put_own_rows(rows, self._own_rows, self._batch_size, self._program.mesh)


def rollout_flops(
    config: ModelConfig, program: Program, prompts: np.ndarray, ends: np.ndarray, widths: np.ndarray, steps: np.ndarray
) -> float:
    """Counts the FLOPs of answers that took these `steps`, each taken at the mean size of that answer's steps.

    `prompts` are lengths, and `ends` and `widths` are as in `Rollouts`. A row that only waits for others costs nothing.
    """
    prompts, ends, widths, steps = (array.astype(float) for array in np.broadcast_arrays(prompts, ends, widths, steps))
    slots = widths - prompts
    block = np.minimum(program.block_size or slots, slots)
    blocks = np.ceil((ends - prompts) / block)
    keys = widths if program.sees_later_blocks else prompts + block * (blocks + 1) / 2
    if program.cache == "none":
        computed, cached = widths, 0.0
    elif program.cache != "exact":  # A full pass opens each block.
        computed = block if program.cache == "dual" else slots - block * (blocks - 1) / 2
        cached = blocks * (widths - computed)
    elif program.sees_later_blocks:
        computed, cached = slots, 0.0
    else:  # A finished block is run once more, unless it is one causal token.
        computed, cached = block, (program.attention != "causal") * block * (blocks - 1)
    flops = forward_flops(config, steps * computed + cached, steps * (block + 1) / 2, keys)
    if program.cache == "exact":
        flops += forward_flops(config, prompts, 0, (prompts + 1) / 2)
    return float(flops.sum()) * (2 if program.guidance else 1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _sample(
    sampler: RowSampler,
    model: ModelConfig,
    group_size: int,
    parts: int,
    params: Params,
    canvas: Canvas,
    seed: jax.Array,
    turn: jax.Array,
) -> tuple[Answered, jax.Array]:
    """Also gives the prompts' lengths. Its results are whole on every device, as the state keeps them."""
    answered = sampler.sample(bind(model, params), canvas, seed, turn, group_size, parts)
    prompt_lengths = jnp.sum(canvas.valid & ~canvas.free, axis=1)
    return jax.tree.map(lambda leaf: constrain(leaf.astype(jnp.int32)), (answered, prompt_lengths))
