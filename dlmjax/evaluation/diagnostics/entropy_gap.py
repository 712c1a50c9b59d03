"""The gap that position bias closes: training sees the future, and answering must marginalize over it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dlmjax.evaluation.diagnostics.estimates import mean_where
from dlmjax.evaluation.diagnostics.probe import Canvas, Probe, at_slots, random_ranks
from dlmjax.evaluation.diagnostics.protocol import Documents, Protocol


def entropy_gap(probe: Probe, documents: Documents, protocol: Protocol) -> dict[str, Any]:
    """Scores a token given its prefix and a masked, a true and a generated future.

    For a perfect model the first less the second is I(token; future | prefix), in NLL and in entropy alike.
    """
    count = len(documents.tokens)
    rng = protocol.rng("entropy_gap")
    slot = documents.splits(protocol.draws, rng).reshape(-1, 1)
    cases = documents.take(np.repeat(np.arange(count), protocol.draws))
    clean = probe.canvas(cases, slot[:, 0])
    here = cases.between(slot, slot + 1)
    blank = probe.masked(clean, clean.valid & ~clean.is_prefix)

    def score(canvas: Canvas, exact: bool = True) -> dict[str, np.ndarray]:
        reader = _score if exact else _describe
        found = probe.read(probe.masked(canvas, here), slot, reader, at_slots(cases.tokens, slot), exact=exact)
        return {name: values.reshape(count, -1).mean(axis=1) for name, values in found.items()}

    masked = score(blank)
    if probe.model.process.is_exact:
        return {"masked": masked}
    filled, trace = _generate(probe, blank, cases, slot, protocol, rng)
    # A generated future may be one that the source cannot make, so it has no exact conditional.
    true = score(clean)
    generated = score(filled, exact=False)
    gap = {name: masked[name] - true[name] for name in ("nll", "entropy")}
    return {"masked": masked, "true": true, "generated": generated, "gap": gap, "trace": _summarize(trace, count)}


def _generate(
    probe: Probe, canvas: Canvas, cases: Documents, slot: np.ndarray, protocol: Protocol, rng: np.random.Generator
) -> tuple[Canvas, dict[str, np.ndarray]]:
    """Fills the masks in random order at temperature 1. Also returns [B, steps, span] readings of those still open."""
    free = canvas.valid & ~canvas.is_prefix
    due = np.full(canvas.tokens.shape, -1)
    text = cases.between(0, cases.text)
    for group in (free & text, free & ~text):  # Apart, so that fill does not crowd the text into fewer steps.
        shares = (random_ranks(group, rng) + rng.random((len(due), 1))) / np.maximum(
            group.sum(axis=1, keepdims=True), 1
        )
        due = np.where(group, (shares * protocol.steps).astype(int), due)
    most = max(np.sum(due == step, axis=1).max() for step in range(protocol.steps))

    watched = slot + np.arange(protocol.span)
    readings = []
    for step in range(protocol.steps):
        opening = np.argsort(due != step, axis=1, kind="stable")[:, :most]
        slots = np.concatenate([watched, opening], axis=1)
        seeds = rng.integers(2**31, size=len(due))
        found, drawn = probe.read(canvas, slots, _watch_and_draw, at_slots(cases.tokens, watched), seeds)
        is_open = (at_slots(due, watched) >= step) & (watched < cases.text[:, None])
        readings.append({name: np.where(is_open, found[name], np.nan) for name in ("nll", "entropy")})
        tokens = canvas.tokens.copy()
        np.put_along_axis(tokens, opening, drawn, axis=1)
        canvas = canvas._replace(tokens=np.where(due == step, tokens, canvas.tokens))
    return canvas, {name: np.stack([reading[name] for reading in readings], axis=1) for name in readings[0]}


def _summarize(trace: dict[str, np.ndarray], documents: int) -> dict[str, Any]:
    by_document = {name: values.reshape(documents, -1, *values.shape[1:]) for name, values in trace.items()}
    by_step = {name: mean_where(values, axis=(1, 3)).T for name, values in by_document.items()}
    grids = {name: mean_where(values, axis=0) for name, values in trace.items()}
    return {
        "by_step": [
            {"step": step, **{name: values[step] for name, values in by_step.items()}}
            for step in range(len(by_step["nll"]))
        ],
        "by_step_and_position": {name: np.where(np.isnan(grid), None, grid).tolist() for name, grid in grids.items()},  # type: ignore[call-overload]
    }


@jax.jit
def _describe(log_probs: Float[Array, "B S V"], truth: Int[Array, "B S"]) -> dict[str, Array]:
    return {
        "nll": -jnp.take_along_axis(log_probs, truth[..., None], axis=-1)[..., 0],
        "entropy": -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1),
        "accuracy": log_probs.argmax(axis=-1) == truth,
    }


@jax.jit
def _score(log_probs: Float[Array, "B S V"], exact: Array | None, truth: Int[Array, "B S"]) -> dict[str, Array]:
    if exact is None:
        return _describe(log_probs, truth)
    divergence = jnp.sum(jnp.exp(exact) * (exact - log_probs[..., : exact.shape[-1]]), axis=-1)
    return _describe(log_probs, truth) | {"kl": divergence}


@jax.jit
def _watch_and_draw(log_probs: Array, truth: Array, seeds: Array) -> tuple[dict[str, Array], Array]:
    watched, opening = jnp.split(log_probs, [truth.shape[1]], axis=1)
    draw = jax.vmap(lambda seed, own: jax.random.categorical(jax.random.key(seed), own, mode="high"))
    return _describe(watched, truth), draw(seeds, opening)
