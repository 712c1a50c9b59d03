"""Turns settings into the mesh, model and objective that they describe, and checks them against each other."""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from dlmjax import corruption, objectives
from dlmjax.config.parsing import flatten
from dlmjax.config.settings import ObjectiveSettings, Settings
from dlmjax.data.tokenizer import Tokenizer
from dlmjax.errors import UsageError
from dlmjax.loading import compute_dtype
from dlmjax.models.config import ModelConfig
from dlmjax.parallel.mesh import make_mesh
from dlmjax.parallel.sharding import shard_count

_NOT_ARCHITECTURE = ("dtype", "scan", "remat", "context_length")
_NOISE_KEYS = ("schedule", "power", "t_range", "weighted")
_KEYS_READ_BY = {
    "pcd": (*_NOISE_KEYS, "score_prompt", "pcd"),
    "masked": (*_NOISE_KEYS, "shift"),
    "ar": ("score_prompt",),
    "custom": (),
}


def build_mesh(settings: Settings) -> Mesh:
    mesh, train = make_mesh(**settings.mesh.model_dump()), settings.train
    shards = shard_count("rows", mesh)
    if train.batch_size % (shards * train.microbatches):
        raise UsageError(
            f"train.batch_size={train.batch_size} cannot be divided among {shards} device(s) along the mesh's "
            f"data, fsdp and expert axes and train.microbatches={train.microbatches}. "
            f"Make it a multiple of {shards * train.microbatches}."
        )
    return mesh


def build_model_config(settings: Settings, tokenizer: Tokenizer) -> ModelConfig:
    model = settings.model
    if model.head_dim is None and model.width % model.heads:
        raise UsageError(
            f"model.width={model.width} is not a multiple of model.heads={model.heads}. "
            "Change one of them, or set model.head_dim."
        )
    if (model.vocab_size or tokenizer.vocab_size) < tokenizer.vocab_size:
        raise UsageError(
            f"model.vocab_size={model.vocab_size} is below the tokenizer's {tokenizer.vocab_size}. Leave it unset."
        )
    derived: dict[str, Any] = {
        "vocab_size": model.vocab_size or tokenizer.vocab_size,
        "mask_id": tokenizer.mask_id,
        "context_length": model.context_length or settings.data.seq_len,
        "kv_heads": model.kv_heads or model.heads,
        "head_dim": model.head_dim or model.width // model.heads,
        "mlp_width": model.mlp_width or -(-model.width * 8 // (3 * 64)) * 64,
        "dtype": compute_dtype(model.dtype),
    }
    return ModelConfig(**(model.model_dump() | derived))


def architecture(config: ModelConfig) -> dict[str, Any]:
    """Returns the fields that weights are tied to, under their config keys."""
    return {f"model.{key}": value for key, value in vars(config).items() if key not in _NOT_ARCHITECTURE}


def with_architecture(config: ModelConfig, source: ModelConfig) -> ModelConfig:
    return dataclasses.replace(source, **{key: getattr(config, key) for key in _NOT_ARCHITECTURE})


def check_divisible(config: ModelConfig, mesh: Mesh) -> None:
    """Refuses a mesh that would silently copy the weights that it was asked to split."""
    for axis, keys in (("tensor", ("heads", "mlp_width")), ("fsdp", ("width",))):
        for key in keys:
            if getattr(config, key) % mesh.shape[axis]:
                raise UsageError(
                    f"mesh.{axis}={mesh.shape[axis]} does not divide model.{key}={getattr(config, key)}. "
                    "Change one of them."
                )


def build_objective(settings: ObjectiveSettings) -> objectives.Objective:
    if settings.name == "custom":
        if not isinstance(settings.custom, objectives.Objective):
            raise UsageError(
                "A custom objective must be a dlmjax.Objective, given as config.objective.custom or as "
                f"dlmjax.train(..., objective=...); got {settings.custom!r}."
            )
        return settings.custom
    if settings.shift and settings.name != "masked":
        raise UsageError(f"Only the masked objective can be shifted, not {settings.name}. Unset objective.shift.")
    if settings.name == "ar":
        return objectives.ar(score_prompt=settings.score_prompt)
    schedules = {
        "linear": corruption.linear(),
        "cosine": corruption.cosine(),
        "polynomial": corruption.polynomial(settings.power),
    }
    noise: dict[str, Any] = {
        "schedule": schedules[settings.schedule],
        "t_range": settings.t_range,
        "weighted": settings.weighted,
    }
    try:
        if settings.name == "masked":
            return objectives.masked(shift=settings.shift, **noise)
        return objectives.pcd(score_prompt=settings.score_prompt, **settings.pcd.model_dump(), **noise)
    except UsageError as error:
        raise UsageError(f"In the config's objective group: {error}") from None


def ignored_objective_keys(settings: ObjectiveSettings) -> list[str]:
    """Lists the keys that were set but that this objective does not read."""
    defaults, read = flatten(ObjectiveSettings().model_dump()), ("name", *_KEYS_READ_BY[settings.name])
    changed = (key for key, value in flatten(settings.model_dump()).items() if value != defaults[key])
    return [f"objective.{key}" for key in changed if key.partition(".")[0] not in read]
