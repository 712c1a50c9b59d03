"""Separates a model's trained weights from its frozen ones, and merges adapters into their matrices."""

import dataclasses

import jax
import jax.numpy as jnp

from dlmjax.models.config import ModelConfig
from dlmjax.models.params import Params


def trained_part(config: ModelConfig, params: Params) -> Params:
    """Returns the tree with None for each frozen weight. Adapters or a classifier freeze all the rest."""
    if config.lora is None and config.classifier is None:
        return params
    name = "adapters" if config.lora else "classifier"
    return jax.tree.map_with_path(lambda path, leaf: leaf if name in jax.tree_util.keystr(path) else None, params)


def with_part(params: Params, part: Params) -> Params:
    """Puts the weights of `part` back among the rest."""
    return jax.tree.map(lambda whole, new: whole if new is None else new, params, part)


def without_adapters(config: ModelConfig) -> ModelConfig:
    return dataclasses.replace(config, lora=None)


def merged_like(params: Params, config: ModelConfig, like: Params) -> Params:
    """Merges any adapters unless `like` has them too, and casts the weights to its types."""
    is_alike = len(jax.tree.leaves(params)) == len(jax.tree.leaves(like))

    def merge(params: Params) -> Params:
        merged = merge_adapters(params, config.lora.scale) if config.lora and not is_alike else params
        return jax.tree.map(lambda new, leaf: new.astype(leaf.dtype), merged, like)

    return jax.jit(merge)(params)


def merge_adapters(params: Params, scale: float) -> Params:
    """Returns the parameters of the same function as a model with no adapters."""
    merged: Params = {
        name: merge_adapters(value, scale) if isinstance(value, dict) else value
        for name, value in params.items()
        if name != "adapters"
    }
    for name, adapter in params.get("adapters", {}).items():
        merged[name] += scale * jnp.matmul(adapter["a"], adapter["b"], precision="highest")
    return merged
