"""The hybrid process: its bound, and which of its rules decodes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from dlmjax.core.errors import UsageError
from dlmjax.core.types import Context
from dlmjax.processes.hybrid import rules
from dlmjax.processes.hybrid.divergence import divergence, make_labels
from dlmjax.processes.hybrid.noise import Noise
from dlmjax.processes.masked import states_given
from dlmjax.processes.token_loop import TokenLoop
from dlmjax.processes.types import Canvas, Draw, Estimate, Model
from dlmjax.sampling import Decoding, planners
from dlmjax.sampling.options import asked_planner
from dlmjax.sampling.rules import Rule

_SAMPLERS = ("ancestral", "entropy_bound")
_FOR_MASKS_ALONE = ("quota", "eos_last", "guidance")
_LEAST_T = 1e-4
_CORRECTION_THRESHOLD = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridDecoding(Decoding):
    """The keywords of `generate` for a hybrid model. Its `planner` is `ancestral` or `entropy_bound`."""

    final_temperature: float | None = None
    """For `entropy_bound`: the temperature of a block's last step. By default that of its first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.planner not in _SAMPLERS:
            raise UsageError(
                f"A hybrid model is sampled by planner=ancestral or entropy_bound, and {self.planner} only chooses "
                "among masks. Choose one of the two."
            )
        for name in _FOR_MASKS_ALONE:
            if getattr(self, name) != getattr(Decoding, name):
                raise UsageError(f"{name} is for masked models, and this one is hybrid. Leave it out.")
        if self.attention == "causal":
            raise UsageError("attention=causal takes no noise, and a hybrid model starts from noise. Leave it out.")
        final = self.final_temperature
        if final is not None and not (self.planner == "entropy_bound" and self.temperature > 0 and final > 0):
            raise UsageError("final_temperature must be above 0, and needs planner=entropy_bound and a temperature.")


@dataclasses.dataclass(frozen=True)
class Hybrid(TokenLoop):
    """Noise that is the mask or, with probability `uniform_share`, a random token. A model of it can fix a token.

    Attributes:
      uniform_share: 0 is pure masking, and 1 uniform diffusion.
      output: what the softmax at position i means. The bound trains it to be p(x_i | the other noisy tokens), and
        cross-entropy to be the posterior p(x_i | all of them). Each is converted to the other where that is needed.
    """

    name = "hybrid"
    Options = HybridDecoding
    uses_mask = True

    uniform_share: float = 0.2
    output: Literal["leave_one_out", "posterior"] = "leave_one_out"

    def __post_init__(self) -> None:
        if not 0 <= self.uniform_share <= 1:
            raise UsageError(f"uniform_share must be from 0 to 1; got {self.uniform_share}.")
        if self.output not in ("leave_one_out", "posterior"):
            raise UsageError(f"output must be leave_one_out or posterior; got {self.output!r}.")

    @property
    def is_posterior(self) -> bool:
        return self.output == "posterior"

    def noise(self, context: Context) -> Noise:
        return Noise(self.uniform_share, context.vocab_size, context.mask_id)

    def bound(self, network: Any, canvas: Canvas, draw: Draw) -> Estimate:
        noise = self.noise(canvas.context)
        clean = canvas.tokens
        t = jnp.maximum(draw.t, _LEAST_T)
        uniform = jax.random.uniform(draw.key, (*clean.shape, 3))
        noisy = jnp.where(canvas.free & (uniform[..., 2] < t), noise.draw(uniform[..., :2]), clean)
        hidden = states_given(network, noisy, clean, canvas.positions, canvas.layout, canvas.pattern)
        weights = jnp.where(canvas.free, noise.weight(noisy, clean, t), 0.0)
        _, terms = divergence(network, hidden, make_labels(noise, clean, noisy, t, self.is_posterior), weights)
        return Estimate(weights * terms)

    def default_options(self, model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
        inherited = super().default_options(model, given).items()
        defaults = {name: value for name, value in inherited if name not in _FOR_MASKS_ALONE}
        return defaults if defaults.get("planner") in _SAMPLERS else defaults | {"planner": "entropy_bound"}

    def rule(self, model: Model, options: Any) -> Rule:
        if options.edit_threshold is not None:
            raise UsageError("A hybrid model revises tokens as it samples. edit_threshold is only for its correct().")
        noise = self.noise(model.context)
        if asked_planner(options) == "ancestral":
            return rules.Ancestral(noise, self.is_posterior)
        bound = planners.ENTROPY_BOUND if options.entropy_bound is None else options.entropy_bound
        last_temperature = options.final_temperature / options.temperature if options.final_temperature else 1.0
        return rules.Renoising(noise, self.is_posterior, bound, last_temperature)

    def correcting_rule(self, model: Model, options: Any) -> Rule:
        if not self.uniform_share:
            raise self.lacks("way to correct a text, as its uniform_share is 0")
        threshold = _CORRECTION_THRESHOLD if options.edit_threshold is None else options.edit_threshold
        return rules.CorrectingNoise(threshold, self.noise(model.context), self.is_posterior)
