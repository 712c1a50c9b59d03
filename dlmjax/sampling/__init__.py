"""Decoding: one compiled loop that predicts, draws candidates and lets a planner choose."""

from dlmjax.sampling.continuous.options import LatentDecoding
from dlmjax.sampling.options import Decoding
from dlmjax.sampling.planners import Planner, Step, take_best
from dlmjax.sampling.results import Progress, Sample, Trace
from dlmjax.sampling.shift import Shift
from dlmjax.sampling.tokens import Candidates

__all__ = [
    "Candidates",
    "Decoding",
    "LatentDecoding",
    "Planner",
    "Progress",
    "Sample",
    "Shift",
    "Step",
    "Trace",
    "take_best",
]
