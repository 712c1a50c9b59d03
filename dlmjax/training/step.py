"""The training state, and the one compiled step that advances it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray

from dlmjax.models.config import ModelConfig
from dlmjax.models.params import Params, abstract_params, bind, init_params
from dlmjax.objectives import Objective
from dlmjax.parallel.sharding import constrain, shard_count
from dlmjax.types import Batch, Context, Terms, View

_INIT_STREAM, _NOISE_STREAM = range(2)


class Counters(NamedTuple):
    step: Int[Array, ""]
    skipped: Int[Array, ""]
    skipped_in_a_row: Int[Array, ""]


class TrainState(NamedTuple):
    """Each field is one part of a checkpoint. There is no key here: noise follows from seed and step."""

    counters: Counters
    params: Params
    optimizer: optax.OptState
    ema: Params | None
    objective: Any


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The pure functions of a run. Call the compiled ones under `jax.set_mesh(mesh)`."""

    model: ModelConfig
    objective: Objective
    context: Context
    optimizer: optax.GradientTransformation
    schedule: optax.Schedule
    mesh: Mesh
    seed: int = 0
    microbatches: int = 1
    clip_norm: float = 0.0
    ema_decay: float = 0.0

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes and shardings. Whatever mirrors a weight is sharded like that weight."""
        weights = dict(jax.tree.leaves_with_path(abstract_params(self.model, self.mesh)))

        def place(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            mirrored = (weights[path[start:]] for start in range(len(path)) if path[start:] in weights)
            shardings = (weight.sharding for weight in mirrored if weight.shape == leaf.shape)
            sharding = next(shardings, NamedSharding(self.mesh, PartitionSpec()))
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, jax.eval_shape(self._init, None))

    @functools.cached_property
    def init(self) -> Callable[[Params | None], TrainState]:
        """Creates the state in its shards, around the given parameters or around new ones."""
        return jax.jit(self._init, out_shardings=self._shardings, donate_argnums=0)

    @functools.cached_property
    def step(self) -> Callable[[TrainState, Batch], tuple[TrainState, Terms]]:
        return jax.jit(self._step, out_shardings=(self._shardings, None), donate_argnums=0)

    def corrupt(self, batch: Batch, step: Array | int, objective_state: Any) -> View:
        key = jax.random.fold_in(self._key(_NOISE_STREAM), step)
        return self.objective.corrupt(key, batch, self.context._replace(step=step, state=objective_state))

    def _init(self, params: Params | None) -> TrainState:
        params = init_params(self.model, self._key(_INIT_STREAM)) if params is None else params
        return TrainState(
            counters=Counters(*jnp.zeros(3, jnp.int32)),
            params=params,
            optimizer=self.optimizer.init(params),
            ema=jax.tree.map(jnp.copy, params) if self.ema_decay else None,
            # An explicit type keeps a Python number from being weakly typed, which would compile twice.
            objective=jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), self.objective.init()),
        )

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Terms]:
        step, skipped, skipped_in_a_row = state.counters
        grads, terms = self._accumulate(state.params, self.corrupt(batch, step, state.objective))
        grad_norm, learning_rate = optax.tree.norm(grads), self.schedule(step)

        def apply(state: TrainState) -> TrainState:
            # Optax's clipping would compute the norm a second time.
            clipped = optax.tree.scale(jnp.minimum(1.0, self.clip_norm / grad_norm), grads) if self.clip_norm else grads
            updates, optimizer = self.optimizer.update(clipped, state.optimizer, state.params)
            params, ema = optax.tree.add_scale(state.params, learning_rate, updates), state.ema
            if ema is not None:
                # The decay ramps up, so that the average soon forgets the random initial weights.
                ema = optax.incremental_update(params, ema, 1 - jnp.minimum(self.ema_decay, (1 + step) / (10 + step)))
            objective = self.objective.update(state.objective, terms)
            return optax.tree.cast_like(TrainState(state.counters, params, optimizer, ema, objective), state)

        finite = jnp.isfinite(terms["loss"]) & jnp.isfinite(grad_norm)
        # Choosing array by array instead would make XLA keep a copy of the optimizer's old state.
        state = jax.lax.cond(finite, apply, lambda state: state, state)
        counters = Counters(step + 1, skipped + ~finite, jnp.where(finite, 0, skipped_in_a_row + 1))
        return state._replace(counters=counters), {name: term for name, term in terms.items() if term.ndim == 0} | {
            "grad_norm": grad_norm,
            "learning_rate": jnp.asarray(learning_rate),
            "tokens": jnp.count_nonzero(batch.segments),
            "skipped_steps": counters.skipped,
            "skipped_in_a_row": counters.skipped_in_a_row,
        }

    def _accumulate(self, params: Params, view: View) -> tuple[Params, Terms]:
        """Adds up the microbatches. Weights are divided by global counts, so the sum needs no scaling."""

        @functools.partial(jax.grad, has_aux=True)
        def gradient(params: Params, view: View) -> tuple[Array, Terms]:
            view = jax.tree.map(lambda leaf: constrain(leaf, "rows"), view)
            terms = jax.tree.map(jnp.asarray, self.objective.loss(bind(self.model, params), view))
            return terms["loss"], terms

        if self.microbatches == 1:
            return gradient(params, view)

        def add(total: tuple[Params, Terms], view: View) -> tuple[tuple[Params, Terms], None]:
            grads, terms = optax.tree.add(total, gradient(params, view))
            return (jax.lax.with_sharding_constraint(grads, self._shardings.params), terms), None

        views = jax.tree.map(self._cut_into_microbatches, view)
        shapes = jax.eval_shape(gradient, params, jax.tree.map(lambda leaf: leaf[0], views))
        return jax.lax.scan(add, jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes), views)[0]

    def _cut_into_microbatches(self, leaf: Array) -> Array:
        """Each device cuts up its own rows, so none moves."""
        by_device = leaf.reshape(shard_count("rows", self.mesh), self.microbatches, -1, *leaf.shape[1:])
        return constrain(by_device.swapaxes(0, 1).reshape(self.microbatches, -1, *leaf.shape[1:]), None, "rows")

    def _key(self, stream: int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.key(self.seed), stream)

    @property
    def _shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
