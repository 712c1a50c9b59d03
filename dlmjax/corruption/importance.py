"""Loss-aware sampling of t: in proportion to the root mean square of each step's recent losses."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_DECAY = 0.9
_UNIFORM_SHARE = 1e-3


class LossHistory(NamedTuple):
    """Sums for each t, in which a loss fades once some ten newer ones have come at that t."""

    squares: Float[Array, "T"]
    counts: Float[Array, "T"]

    def add(self, squares: Float[Array, "T"], counts: Float[Array, "T"]) -> "LossHistory":
        kept = _DECAY**counts
        return LossHistory(kept * self.squares + squares, kept * self.counts + counts)

    @property
    def probabilities(self) -> Float[Array, "T"]:
        # One made-up loss of the mean size at every t makes the draw start uniform, and keeps unseen steps in it.
        typical = (self.squares.sum() + 1e-12) / (self.counts.sum() + 1e-12)
        sizes = jnp.sqrt((self.squares + typical) / (self.counts + 1))
        return (1 - _UNIFORM_SHARE) * sizes / sizes.sum() + _UNIFORM_SHARE / len(sizes)

    def draw(self, uniform: Float[Array, "B"]) -> tuple[Int[Array, "B"], Float[Array, "B"]]:
        """Returns steps, and the weights that give their losses the expectation of a uniform draw."""
        probabilities = self.probabilities
        t = jnp.minimum(jnp.searchsorted(jnp.cumsum(probabilities), uniform), len(probabilities) - 1)
        return t, 1 / (len(probabilities) * probabilities[t])
