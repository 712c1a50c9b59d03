"""The gap that PCD closes: training corrupts the prompt, and generation leaves it clean."""

from typing import Any

import numpy as np

from dlmjax.evaluation.diagnostics.estimates import mean_where
from dlmjax.evaluation.diagnostics.probe import Probe, random_ranks
from dlmjax.evaluation.diagnostics.protocol import Documents, Protocol


def prompt_gap(probe: Probe, documents: Documents, protocol: Protocol) -> dict[str, Any]:
    """Bounds a continuation under the same masks twice: after a clean prompt, and after one masked at their rate.

    A document with no prompt of its own is asked at every power of two. Others count under the one below theirs.
    """
    lengths = 2 ** np.arange(int(protocol.seq_len - 1).bit_length())
    own = documents.prompt[:, None]
    asked = np.where(own > 0, (lengths <= own) & (own < 2 * lengths), lengths < documents.text[:, None])
    rows, bins = (np.repeat(index, protocol.draws) for index in np.nonzero(asked))
    cases = documents.take(rows)
    rng = protocol.rng("prompt_gap")
    canvas = probe.canvas(cases, np.where(cases.prompt > 0, cases.prompt, lengths[bins]))

    # As in the continuation bound, exactly l of the A real tokens are masked, with l spread over 1..A.
    real = canvas.valid & ~canvas.is_prefix & cases.between(0, cases.text + 1)
    sizes = real.sum(axis=1, keepdims=True)
    levels = (rng.random((len(rows) // protocol.draws, 1)) + np.arange(protocol.draws)) / protocol.draws
    counts = np.floor(levels.reshape(-1, 1) * sizes) + 1
    scored = random_ranks(real, rng) < counts
    noise = canvas.valid & ~real & (rng.random(real.shape) < counts / sizes)

    losses = {}
    for name, masks in (("clean", scored | (noise & ~canvas.is_prefix)), ("corrupted", scored | noise)):
        nll = mean_where(probe.nll(probe.masked(canvas, masks), cases.tokens, scored), scored)
        losses[name] = np.full(asked.shape, np.nan)
        losses[name][asked] = nll.reshape(-1, protocol.draws).mean(axis=1)
    losses["gap"] = losses["corrupted"] - losses["clean"]
    by_length = [
        {"length": int(lengths[index]), **{name: table[:, index] for name, table in losses.items()}}
        for index in np.flatnonzero(asked.sum(axis=0) > 1)
    ]
    return {name: mean_where(table) for name, table in losses.items()} | {"by_length": by_length}
