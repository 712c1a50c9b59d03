"""Fits a stored model's weights to the model that will go on training from them."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from dlmjax.models.config import ModelConfig
from dlmjax.models.params import Params, init_params

_VOCABULARY_MULTIPLE = 64


def with_mask_token(config: ModelConfig, mask_id: int) -> ModelConfig:
    """Takes a spare row for the mask, or grows the table to a size that still shards evenly."""
    grown = -(-(mask_id + 1) // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
    vocab_size = config.vocab_size if mask_id < config.vocab_size else grown
    return dataclasses.replace(config, mask_id=mask_id, vocab_size=vocab_size)


def convert(params: Params, source: ModelConfig, target: ModelConfig, tokens: int, key: PRNGKeyArray) -> Params:
    """Adds what `target` has and `source` lacks: a mask token, and adapters. `tokens` counts the tokenizer's ids."""
    params = dict(params)
    if source.mask_id is None and target.mask_id is not None:
        for name in {"embedding", "head"} & params.keys():
            # A random or never-trained row would start the loss far above that of a uniform guess.
            ordinary = (jnp.arange(source.vocab_size) < tokens) & (jnp.arange(source.vocab_size) != target.mask_id)
            mean = params[name].mean(axis=0, where=ordinary[:, None])
            fresh = jnp.tile(mean, (target.vocab_size - source.vocab_size, 1))
            params[name] = jnp.concatenate([params[name], fresh]).at[target.mask_id].set(mean)
    return _overlay(init_params(target, key), params) if target.lora else params


def _overlay(fresh: Params, stored: Params) -> Params:
    return {
        name: _overlay(value, stored.get(name, {})) if isinstance(value, dict) else stored.get(name, value)
        for name, value in fresh.items()
    }
