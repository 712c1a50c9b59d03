"""What each layer knows of where tokens stand: its RoPE rotation, and the layout within any window."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from dlmjax.core.types import AnyLayout, Layout
from dlmjax.models.config import ModelConfig
from dlmjax.models.rope import Rotation, rope_rotation

_EVERYWHERE = 2**30


class Reach(NamedTuple):
    rotation: Rotation | None
    layout: AnyLayout


class Reaches:
    """Works out the global and the local layers' once. A scanned layer chooses between them as it runs."""

    def __init__(self, config: ModelConfig, positions: Int[Array, "B L"], layout: Layout) -> None:
        self._window = window = config.window
        rotation = None if config.learned_positions else rope_rotation(positions, config)
        self._global = self._local = Reach(rotation, layout)
        if window:
            local_rotation = rope_rotation(positions, config, window.rope_theta) if window.rope_theta else rotation
            self._global = Reach(rotation, layout.within(positions, _EVERYWHERE))
            self._local = Reach(local_rotation, layout.within(positions, window.radius))

    def at(self, depth: Array | int) -> Reach:
        if self._window is None:
            return self._global
        if isinstance(depth, int):
            return self._local if depth in self._window.layers else self._global
        is_local = jnp.isin(depth, jnp.array(self._window.layers))
        return jax.tree.map(functools.partial(jnp.where, is_local), self._local, self._global)
