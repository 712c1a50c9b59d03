"""Training objectives. Each is two pure functions; see `Objective`."""

from dlmjax.objectives.autoregressive import ar
from dlmjax.objectives.base import Objective, weighted_cross_entropy
from dlmjax.objectives.block_diffusion import block
from dlmjax.objectives.ctc import Ctc
from dlmjax.objectives.masked_diffusion import masked
from dlmjax.objectives.papl import Papl
from dlmjax.objectives.prefix_conditioned import pcd

__all__ = ["Ctc", "Objective", "Papl", "ar", "block", "masked", "pcd", "weighted_cross_entropy"]
