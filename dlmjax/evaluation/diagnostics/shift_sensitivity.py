"""The gap that CTC-S closes: cross-entropy demands exact positions, and parallel decoding makes small shifts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlmjax.evaluation.completion import shifting
from dlmjax.evaluation.diagnostics.probe import Probe
from dlmjax.evaluation.diagnostics.protocol import Documents, Protocol
from dlmjax.sampling import Sample
from dlmjax.sampling.options import TracedHook

DOSES = (0.01, 0.02, 0.04, 0.06)


def shift_sensitivity(probe: Probe, documents: Documents, protocol: Protocol) -> dict[str, Any]:
    """Decodes each prompt with the model's own decoder, unshifted and at each dose, with the same randomness."""
    # With a row as its context, every model gets the same canvas after a prompt.
    model = dataclasses.replace(
        probe.model, config=dataclasses.replace(probe.model.config, context_length=protocol.seq_len)
    )
    ends = np.where(documents.prompt > 0, documents.prompt, np.maximum(documents.text // 4, 1))
    prompts = [row[:end].tolist() for row, end in zip(documents.tokens, ends, strict=True)]
    options: dict[str, Any] = {
        "temperature": protocol.temperature,
        "seed": protocol.seed,
        "batch_size": probe.batch_size,
        "trace": True,
    }

    shift = shifting(model, DOSES[0])["hook"].with_share

    def decode(dose: float) -> list[Sample]:
        # The dose is an argument of the compiled loop, so all of them share it.
        hook: dict[str, Any] = {"hook": TracedHook(shift, np.float32(dose))} if dose else {}
        samples = model.sample(prompts, **options | hook)
        probe.on_pass()
        return samples

    unshifted = decode(0)
    return {
        "by_dose": [_compare(0.0, unshifted, unshifted), *(_compare(dose, decode(dose), unshifted) for dose in DOSES)]
    }


def _compare(dose: float, samples: Sequence[Sample], unshifted: Sequence[Sample]) -> dict[str, Any]:
    def figures(sample: Sample, plain: Sample) -> dict[str, float]:
        tokens = np.array(sample.tokens)
        slack = sample.slack or 0
        moved = sample.trace.step.count(-1) if sample.trace else 0
        return {
            "moved": _share(moved, len(tokens)),
            "changed": edit_distance(sample.tokens, plain.tokens) / max(len(tokens), len(plain.tokens), 1),
            "repeats": _share(int(np.sum(tokens[1:] == tokens[:-1])), len(tokens) - 1),
            "slack": _share(slack, len(tokens) + slack),
            "length": len(tokens),
        }

    rows = list(map(figures, samples, unshifted))
    return {"dose": dose, **{name: np.array([row[name] for row in rows], float) for name in rows[0]}}


def _share(part: int, whole: int) -> float:
    return part / whole if whole > 0 else np.nan


def edit_distance(left: Sequence[int], right: Sequence[int]) -> int:
    """Levenshtein's, so that text which has only moved along counts as unchanged.

    >>> edit_distance(list(b"kitten"), list(b"sitting")), edit_distance([], [1, 2])
    (3, 2)
    """
    others = np.array(right)
    columns = np.arange(len(right) + 1)
    costs = columns
    for token in left:
        costs = np.concatenate([costs[:1] + 1, np.minimum(costs[1:] + 1, costs[:-1] + (others != token))])
        costs = np.minimum.accumulate(costs - columns) + columns
    return int(costs[-1])
