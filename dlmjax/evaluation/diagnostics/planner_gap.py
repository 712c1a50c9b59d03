"""The gap that PAPL closes: training unmasks in uniform order, and decoding follows a planner.

It is measured by PAPL's planner-aware bound (arXiv:2509.23405), one step of a path at a time. N counts slots.
A sampler draws candidates z at every mask, and a planner G(z) picks the one to commit. F_i is the chance that it
picks slot i when that slot's candidate is the true token. Along paths that reveal true tokens in G's order,

    log p(x) >= E Σ_steps (Σ_i G_i · log D_i(x_i) - Σ_i G_i · log(G_i / F_i))
"""

import functools
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from dlmjax.evaluation.diagnostics.probe import Probe, at_slots
from dlmjax.evaluation.diagnostics.protocol import Documents, Protocol

PathPlanner = Literal["uniform", "greedy", "soft_greedy"]


class PathStep(NamedTuple):
    """Both terms are negated, so they add up to a bound on the negative log-likelihood."""

    denoising: Float[Array, ""]
    planning: Float[Array, ""]
    order: Float[Array, "N"]
    """G: the chance that each slot is revealed next."""


def planner_gap(probe: Probe, documents: Documents, protocol: Protocol) -> dict[str, Any]:
    """Bounds `span` tokens after a prefix under each planner, along one path a document, in nats a token."""
    rng = protocol.rng("planner_gap")
    start = documents.splits(1, rng)
    clean = probe.canvas(documents, start[:, 0])
    slots = start + np.arange(protocol.span)
    scored = slots < np.minimum(documents.text + 1, clean.valid.sum(axis=1))[:, None]
    rows = np.arange(len(slots))
    truth = at_slots(documents.tokens, slots)

    bounds: dict[str, Any] = {}
    for planner in get_args(PathPlanner):
        hidden = clean.valid & ~clean.is_prefix
        masked = scored.copy()
        terms = np.zeros((2, len(rows)))
        reader = functools.partial(_path_steps, planner=planner, tau=protocol.tau)
        while masked.any():
            going = masked.any(axis=1)
            seeds = rng.integers(2**31, size=len(rows))
            step = probe.read(probe.masked(clean, hidden), slots, reader, truth, masked, seeds)
            terms += step.denoising, step.planning
            chosen = np.argmax(step.order / rng.exponential(size=masked.shape), axis=1)
            masked[rows, chosen] = False
            hidden[rows[going], slots[rows, chosen][going]] = False
        denoising, planning = terms / scored.sum(axis=1)
        bounds[planner] = {"nelbo": denoising + planning, "denoising": denoising, "planning": planning}
        if planner != "uniform":
            bounds[planner]["gap"] = denoising + planning - bounds["uniform"]["nelbo"]
    return bounds


@functools.partial(jax.jit, static_argnames="planner")
def _path_steps(
    log_probs: Array, truth: Array, masked: Array, seeds: Array, planner: PathPlanner, tau: float
) -> PathStep:
    keys = jax.vmap(jax.random.key)(seeds)
    return jax.vmap(functools.partial(path_step, planner=planner, tau=tau))(keys, log_probs, truth, masked)


@functools.partial(jax.jit, static_argnames=("planner", "samples"))
def path_step(
    key: PRNGKeyArray,
    log_probs: Float[Array, "N V"],
    truth: Int[Array, "N"],
    masked: Bool[Array, "N"],
    planner: PathPlanner,
    tau: float = 1.0,
    samples: int = 256,
) -> PathStep:
    """Returns one step's terms, which are 0 if nothing is masked.

    `soft_greedy` has G ∝ D^(1 / tau). Its F is estimated from `samples` draws, so log F is biased low, and the
    bound is a little looser than the exact one.
    """
    confidence = jnp.take_along_axis(log_probs, truth[:, None], axis=1)[:, 0]
    if planner == "uniform":
        log_order = log_chance = jax.nn.log_softmax(jnp.zeros(len(masked)), where=masked)
    elif planner == "greedy":
        log_order, log_chance = _greedy(log_probs, confidence, masked)
    else:
        log_order = jax.nn.log_softmax(confidence / tau, where=masked)
        log_chance = _soft_greedy_chance(key, log_probs, confidence, masked, tau, samples)
    order = jnp.where(masked, jnp.exp(log_order), 0.0)
    denoising, planning = (jnp.sum(order * term, where=order > 0) for term in (-confidence, log_order - log_chance))
    return PathStep(denoising, planning, order)


def _greedy(log_probs: Array, confidence: Array, masked: Array) -> tuple[Array, Array]:
    """F is exact: every other mask must draw a less probable candidate. Ties go to the lower slot."""
    slots = jnp.arange(len(masked))
    best = jnp.argmax(jnp.where(masked, confidence, -jnp.inf))
    loses = jnp.where((slots < best)[:, None], log_probs < confidence[best], log_probs <= confidence[best])
    log_chance = jnp.sum(jax.nn.logsumexp(log_probs, axis=1, where=loses), where=masked & (slots != best))
    return jnp.where(slots == best, 0.0, -jnp.inf), log_chance


def _soft_greedy_chance(
    key: PRNGKeyArray, log_probs: Array, confidence: Array, masked: Array, tau: float, samples: int
) -> Float[Array, "N"]:
    def draw(key: PRNGKeyArray, own: Array) -> Array:
        return jax.random.choice(key, own, (samples,), p=jnp.exp(own))

    drawn = jax.vmap(draw, out_axes=1)(jax.random.split(key, len(masked)), log_probs)
    # For each slot i, the scores with the true token at i and a draw everywhere else.
    scores = jnp.where(jnp.eye(len(masked), dtype=bool), confidence, drawn[:, None]) / tau
    picked = confidence / tau - jax.nn.logsumexp(scores, axis=2, where=masked)
    return jax.nn.logsumexp(picked, axis=0) - jnp.log(samples)
