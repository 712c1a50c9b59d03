"""Training objectives. Each is two pure functions; see `Objective`."""

from dlmjax.objectives.autoregressive import ar
from dlmjax.objectives.base import Objective, weighted_cross_entropy
from dlmjax.objectives.block_diffusion import block
from dlmjax.objectives.continuous_diffusion import continuous
from dlmjax.objectives.ctc import Ctc
from dlmjax.objectives.distance_penalty import DistancePenalty
from dlmjax.objectives.masked_diffusion import masked
from dlmjax.objectives.papl import Papl
from dlmjax.objectives.prefix_conditioned import pcd

__all__ = [
    "Ctc",
    "DistancePenalty",
    "Objective",
    "Papl",
    "ar",
    "block",
    "continuous",
    "masked",
    "pcd",
    "weighted_cross_entropy",
]
