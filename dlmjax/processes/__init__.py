"""Processes: how a kind of model is sampled and bounded. Nothing outside this package tests which one it has."""

from dlmjax.processes.autoregressive import Autoregressive
from dlmjax.processes.base import Process
from dlmjax.processes.description import Description
from dlmjax.processes.editing import MaskedWithEditing
from dlmjax.processes.gaussian.process import Gaussian
from dlmjax.processes.hybrid.process import Hybrid
from dlmjax.processes.masked import Masked
from dlmjax.processes.types import Canvas, Draw, Estimate, Options

__all__ = [
    "Autoregressive",
    "Canvas",
    "Description",
    "Draw",
    "Estimate",
    "Gaussian",
    "Hybrid",
    "Masked",
    "MaskedWithEditing",
    "Options",
    "Process",
]
