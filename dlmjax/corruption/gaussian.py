"""Gaussian noise on embeddings (Diffusion-LM, arXiv:2205.14217; DiffuSeq, arXiv:2210.08933). T counts steps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

_MAX_BETA = 0.999
_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "sqrt": lambda u: 1 - np.sqrt(u + 1e-4),
    "cosine": lambda u: np.cos((u + 0.008) / 1.008 * np.pi / 2) ** 2,
}


@functools.cache
def signal_shares(schedule: str, steps: int) -> Float[np.ndarray, "T"]:
    """Returns abar, the share of a latent's variance that is signal at each step. sigma is sqrt(1 - abar).

    >>> round(float(np.sqrt(1 - signal_shares("sqrt", 2000)[0])), 7)
    0.1210013
    """
    if schedule == "linear":
        betas = np.linspace(0.1, 20, steps) / steps
    else:
        curve = _CURVES[schedule](np.arange(steps + 1) / steps)
        betas = 1 - curve[1:] / curve[:-1]
    return np.cumprod(1 - np.minimum(betas, _MAX_BETA))


def noised(clean: Array, abar: Array, noise: Array) -> Array:
    return jnp.sqrt(abar) * clean + jnp.sqrt(1 - abar) * noise


def row_noise(keys: PRNGKeyArray, stream: Array | int, shape: tuple[int, ...]) -> Float[Array, "B *shape"]:
    """Draws from each row's own key, so that its noise does not depend on the rows beside it."""
    return jax.vmap(lambda key: jax.random.normal(jax.random.fold_in(key, stream), shape[1:]))(keys)


class ReverseStep(NamedTuple):
    """The next latent is from_prediction · the predicted z0 + from_latent · this latent + std · noise."""

    from_prediction: Any
    from_latent: Any
    std: Any

    def mean(self, prediction: Array, latent: Array) -> Array:
        return self.from_prediction * prediction + self.from_latent * latent


def ancestral_step(abar: Any, next_abar: Any) -> ReverseStep:
    """Goes to the forward posterior's mean, with the variance beta' = 1 - abar / next_abar."""
    beta = (next_abar - abar) / next_abar
    return ReverseStep(next_abar**0.5 * beta / (1 - abar), (1 - beta) ** 0.5 * (1 - next_abar) / (1 - abar), beta**0.5)


def ddim_step(abar: Any, next_abar: Any, eta: float) -> ReverseStep:
    """Keeps the noise that the prediction implies, and with eta above 0 trades some of it for fresh noise."""
    variance = eta**2 * (1 - next_abar) / (1 - abar) * (next_abar - abar) / next_abar
    from_latent = (abs(1 - next_abar - variance) / (1 - abar)) ** 0.5
    return ReverseStep(next_abar**0.5 - from_latent * abar**0.5, from_latent, variance**0.5)
