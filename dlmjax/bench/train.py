"""The standard training workload: whole steps of the real trainer on 8 rows of 256 tokens."""

import dataclasses
import statistics
from typing import Any

import jax
import numpy as np

from dlmjax import objectives
from dlmjax.bench import workload
from dlmjax.config.settings import BalanceSettings, OptimizerSettings
from dlmjax.models.config import ExpertConfig
from dlmjax.parallel.mesh import make_mesh
from dlmjax.parallel.sharding import put_rows
from dlmjax.training.optimizer import make_optimizer, make_schedule
from dlmjax.training.step import Trainer
from dlmjax.types import Batch, Context

ROWS, LENGTH = 8, 256


class TrainingWorkload:
    """Each call takes one step on new random tokens, with uniform prefix lengths."""

    def __init__(
        self, objective: objectives.Objective, vocab_size: int = 50_257, experts: ExpertConfig | None = None
    ) -> None:
        self.config = dataclasses.replace(workload.standard_model(vocab_size), experts=experts)
        self._rng = np.random.default_rng(0)
        optimizer, mesh = OptimizerSettings(), make_mesh(data=1)
        context = Context(mask_id=vocab_size - 1, eos_id=vocab_size - 2, vocab_size=vocab_size, slack_id=0)
        self._trainer = Trainer(
            self.config,
            objective,
            context,
            make_optimizer(optimizer),
            make_schedule(optimizer, 1000),
            mesh,
            clip_norm=optimizer.clip_norm,
            bias_rate=BalanceSettings().bias_rate,
        )
        with jax.set_mesh(mesh):
            self._state = self._trainer.init()
        self._scored: list[int] = []

    def __call__(self) -> None:
        tokens = self._rng.integers(0, self.config.vocab_size - 2, (ROWS, LENGTH), np.int32)
        is_prefix = np.arange(LENGTH) < self._rng.integers(0, LENGTH, (ROWS, 1))
        batch = Batch(tokens, np.ones_like(tokens), np.zeros_like(is_prefix), is_prefix)  # type: ignore[arg-type]
        with jax.set_mesh(self._trainer.mesh):
            self._state, metrics = self._trainer.step(self._state, put_rows(batch, self._trainer.mesh))
        jax.block_until_ready(self._state)
        self._scored.append(int(metrics["scored_tokens"]))

    def figures(self, seconds: list[float], peak_flops: float) -> dict[str, float]:
        """Sums up the last steps. Their FLOPs count the head at the positions that they really scored."""
        scored_share = statistics.mean(self._scored[-len(seconds) :]) / (ROWS * LENGTH)
        tokens_per_second = ROWS * LENGTH / statistics.mean(seconds)
        flops = 3 * workload.forward_flops_per_token(self.config, LENGTH, scored_share)
        return {
            "tokens_per_second": tokens_per_second,
            "fraction_of_peak": tokens_per_second * flops / peak_flops,
            "scored_share": scored_share,
        }


def measure(repeats: int = 12) -> dict[str, Any]:
    steps, peak = TrainingWorkload(objectives.masked()), workload.Peak()
    seconds = workload.time_in_turns({"step": steps, "peak": peak}, repeats, warmup=2)
    memory = {"peak_gflops": peak.flops / 1e9, "peak_memory_gb": workload.peak_memory_bytes() / 1e9}
    return steps.figures(seconds["step"], peak.flops) | memory | workload.machine()
