"""Loads a model for decoding and evaluation."""

import dataclasses
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from dlmjax.data.tokenizer_specs import read_tokenizer
from dlmjax.errors import UsageError
from dlmjax.language_model import LanguageModel
from dlmjax.models.params import abstract_params, is_matrix
from dlmjax.parallel.mesh import make_mesh
from dlmjax.paths import PathLike, as_path
from dlmjax.workdir.checkpoints import choose_step, has_part, restore_part
from dlmjax.workdir.record import read_record


def load(
    model: PathLike,
    *,
    step: int | None = None,
    weights: str = "raw",
    dtype: str | None = None,
    mesh: Mesh | None = None,
) -> LanguageModel:
    """Loads a workdir's model. It needs neither the training data nor a custom objective's code.

    Args:
      model: the workdir.
      step: which checkpoint; the newest by default.
      weights: `raw`, or `ema` for the moving average.
      dtype: `float32` or `bfloat16`; by default as the run's `model.dtype` says.
      mesh: from `dlmjax.make_mesh`; by default every device holds the weights and takes a share of the rows.
    """
    workdir = as_path(model)
    record = read_record(workdir)
    step = choose_step(workdir, step)
    if weights not in ("raw", "ema"):
        raise UsageError(f"weights must be raw or ema; got {weights!r}.")
    if weights == "ema" and not has_part(workdir, step, "ema"):
        raise UsageError(f"{workdir} kept no moving average: use raw weights, or train with optimizer.ema_decay.")
    tokenizer = read_tokenizer(workdir)
    if tokenizer.fingerprint != record.tokenizer:
        raise UsageError(f"{workdir}/tokenizer.json is not the one that the model was trained with. Restore it.")
    config = dataclasses.replace(record.model, dtype=compute_dtype(dtype or record.config["model"]["dtype"]))
    mesh = make_mesh() if mesh is None else mesh

    def stored_as(path: jax.tree_util.KeyPath, weight: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        # Matrices are cast at every use, so holding them in the compute type changes no result.
        return weight.update(dtype=jnp.dtype(config.dtype)) if is_matrix(path) else weight

    like = jax.tree.map_with_path(stored_as, abstract_params(config, mesh))
    params = restore_part(workdir, step, "params" if weights == "raw" else "ema", like)
    return LanguageModel(config, params, tokenizer, record.pattern, mesh)


def compute_dtype(asked: str) -> Literal["float32", "bfloat16"]:
    """`auto` is bfloat16 on an accelerator. A CPU only emulates that, and is faster in float32."""
    if asked == "auto":
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"
    name = getattr(asked, "__name__", str(asked))
    if name not in ("float32", "bfloat16"):
        raise UsageError(f"dtype must be float32 or bfloat16; got {asked!r}.")
    return cast(Literal["float32", "bfloat16"], name)
