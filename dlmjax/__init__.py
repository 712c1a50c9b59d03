"""Diffusion language models in JAX, trained for the way they will be decoded."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from dlmjax import corruption, objectives, sampling, studies, testing
    from dlmjax.config.files import load_config
    from dlmjax.display.pictures import show
    from dlmjax.errors import TrainingDiverged, UsageError
    from dlmjax.evaluating import evaluate
    from dlmjax.evaluation.control import control_success
    from dlmjax.evaluation.diagnostics.run import diagnose
    from dlmjax.exporting import export
    from dlmjax.language_model import LanguageModel
    from dlmjax.loading import load
    from dlmjax.objectives.base import Objective
    from dlmjax.parallel.hosts import join_hosts
    from dlmjax.parallel.mesh import make_mesh
    from dlmjax.patterns import Pattern, document_positions
    from dlmjax.training.driver import train
    from dlmjax.types import Batch, Context, Layout, View

__all__ = [
    "Batch",
    "Context",
    "LanguageModel",
    "Layout",
    "Objective",
    "Pattern",
    "TrainingDiverged",
    "UsageError",
    "View",
    "control_success",
    "corruption",
    "diagnose",
    "document_positions",
    "evaluate",
    "export",
    "join_hosts",
    "load",
    "load_config",
    "make_mesh",
    "objectives",
    "sampling",
    "show",
    "studies",
    "testing",
    "train",
]

# Names load on first use, so that `dlmjax --help` does not wait for JAX.
_HOMES = {
    "Batch": "types",
    "Context": "types",
    "LanguageModel": "language_model",
    "Layout": "types",
    "Objective": "objectives.base",
    "Pattern": "patterns",
    "TrainingDiverged": "errors",
    "UsageError": "errors",
    "View": "types",
    "control_success": "evaluation.control",
    "diagnose": "evaluation.diagnostics.run",
    "document_positions": "patterns",
    "evaluate": "evaluating",
    "export": "exporting",
    "join_hosts": "parallel.hosts",
    "load": "loading",
    "load_config": "config.files",
    "make_mesh": "parallel.mesh",
    "show": "display.pictures",
    "train": "training.driver",
}

if "IPython" in sys.modules:
    importlib.import_module("dlmjax.display.notebook").register_pictures()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"dlmjax.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"dlmjax.{name}")
    raise AttributeError(f"module 'dlmjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
