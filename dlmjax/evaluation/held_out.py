"""A model's score on held-out rows: the continuation bound, or what its process has in place of one."""

from typing import Any

import grain
import numpy as np

from dlmjax.data.rows import Rows
from dlmjax.data.splits import PrefixSampler
from dlmjax.evaluation.likelihood import continuation_bound
from dlmjax.inference.language_model import LanguageModel
from dlmjax.processes.types import Scores


def held_out_scores(model: LanguageModel, rows: Rows, **protocol: Any) -> Scores | None:
    """Takes max_rows, draws, seed and batch_size. Returns None if the process has no score at all."""
    if not model.process.has_bound:
        prompts_only = PrefixSampler("prompt")
        batches: Any = grain.MapDataset.source(rows).map(lambda row: prompts_only.split(row, np.random.default_rng(0)))
        return model.process.scores(model, batches, **protocol)
    bound = continuation_bound(model, rows, **protocol)
    metrics = {
        "nelbo": bound.nelbo,
        "nelbo_stderr": bound.nelbo_stderr,
        "bits_per_byte": bound.bits_per_byte,
        **{f"by_t/{span}": value for span, value in bound.by_t.items()},
        **{f"by_position/{span}": value for span, value in bound.by_position.items()},
    }
    error = "" if bound.nelbo_stderr is None else f" ± {bound.nelbo_stderr:.3f}"
    return Scores(bound.figures(), metrics, f"continuation bound {bound.nelbo:.3f}{error} nats a token")
