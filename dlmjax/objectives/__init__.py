"""Training objectives. Each is two pure functions; see `Objective`. The masked ones are chains of stages."""

from dlmjax.objectives import estimators
from dlmjax.objectives.autoregressive import ar
from dlmjax.objectives.base import Objective, weighted_cross_entropy
from dlmjax.objectives.block_diffusion import block
from dlmjax.objectives.certainty_forcing import dparallel
from dlmjax.objectives.continuous_diffusion import continuous
from dlmjax.objectives.ctc import Ctc
from dlmjax.objectives.direct_preference import preference
from dlmjax.objectives.distance_penalty import DistancePenalty
from dlmjax.objectives.editing import Editing
from dlmjax.objectives.eos_padding import mask_tails, score_padding
from dlmjax.objectives.hybrid_diffusion import hybrid
from dlmjax.objectives.masked_diffusion import masked
from dlmjax.objectives.papl import Papl
from dlmjax.objectives.policy_gradient import diffu_grpo, espo
from dlmjax.objectives.position_bias import bias_positions
from dlmjax.objectives.post_training import Models, PostTraining, Sampling
from dlmjax.objectives.prefix_conditioned import pcd
from dlmjax.objectives.recipe import Draft, LossStage, Scoring, Stage, chain
from dlmjax.objectives.self_conditioning import self_condition
from dlmjax.objectives.self_distillation import sdtt
from dlmjax.objectives.weight_cap import cap_weights

__all__ = [
    "Ctc",
    "DistancePenalty",
    "Draft",
    "Editing",
    "LossStage",
    "Models",
    "Objective",
    "Papl",
    "PostTraining",
    "Sampling",
    "Scoring",
    "Stage",
    "ar",
    "bias_positions",
    "block",
    "cap_weights",
    "chain",
    "continuous",
    "diffu_grpo",
    "dparallel",
    "espo",
    "estimators",
    "hybrid",
    "mask_tails",
    "masked",
    "pcd",
    "preference",
    "score_padding",
    "sdtt",
    "self_condition",
    "weighted_cross_entropy",
]
