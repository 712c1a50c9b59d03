"""The standard sampling workload: 4 prompts of 128 tokens, 128 new tokens in blocks of 32, and 32 steps."""

import statistics
from typing import Any

import jax
import numpy as np

from dlmjax.bench import workload
from dlmjax.models.params import bind, init_params
from dlmjax.models.weights import is_matrix
from dlmjax.parallel.mesh import make_mesh
from dlmjax.patterns import Attention, Pattern
from dlmjax.sampling import Decoding
from dlmjax.sampling.decode import decode
from dlmjax.sampling.program import ModelTraits

ROWS, PROMPT_LENGTH, NEW_TOKENS, BLOCK_SIZE, STEPS = 4, 128, 128, 32, 32


class SamplingWorkload:
    """Each call decodes the same random prompts with the same random weights, from ids to ids."""

    def __init__(self, prompt_length: int = PROMPT_LENGTH, attention: Attention = "bidirectional") -> None:
        self.config = workload.standard_model(context_length=prompt_length + NEW_TOKENS)
        # At their initial size the weights make every mask predict one token, with confidences that tie to
        # within rounding. Larger ones cost the same, and give tokens that are worth comparing with a peer's.
        params = jax.jit(init_params, static_argnums=0)(self.config, jax.random.key(0))
        self.params = jax.tree.map_with_path(lambda path, weight: weight * (4 if is_matrix(path) else 1), params)
        vocab_size = self.config.vocab_size
        self.prompts = np.random.default_rng(0).integers(0, vocab_size - 2, (ROWS, prompt_length)).tolist()
        self._traits = ModelTraits(
            Pattern(attention), vocab_size, vocab_size - 1, vocab_size - 2, self.config.context_length
        )
        self._mesh = make_mesh(data=1)

    def __call__(self, **decoding: Any) -> list[list[int]]:
        options = Decoding(max_new_tokens=NEW_TOKENS, block_size=BLOCK_SIZE, steps=STEPS, stop_at_eos=False, **decoding)
        samples = decode(bind(self.config, self.params), self._traits, self._mesh, self.prompts, options)
        return [sample.tokens for sample in samples]

    def useful_flops(self) -> float:
        """Every step's full pass over the canvas, with the head on the active block."""
        length = self.config.context_length
        return STEPS * ROWS * length * workload.forward_flops_per_token(self.config, length, BLOCK_SIZE / length)


def measure(repeats: int = 3) -> dict[str, Any]:
    sample, peak = SamplingWorkload(), workload.Peak()
    tasks = {"greedy": sample, "warm": lambda: sample(temperature=1.0), "peak": peak}
    seconds = workload.time_in_turns(tasks, repeats)  # type: ignore[arg-type]
    greedy, warm = (statistics.median(seconds[name]) for name in ("greedy", "warm"))
    return {
        "tokens_per_second": ROWS * NEW_TOKENS / greedy,
        "fraction_of_peak": sample.useful_flops() / greedy / peak.flops,
        "temperature_1_cost": warm / greedy,
        "peak_gflops": peak.flops / 1e9,
        "peak_memory_gb": workload.peak_memory_bytes() / 1e9,
    } | workload.machine()
