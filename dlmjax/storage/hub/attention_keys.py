"""Reads what a config.json says of RoPE and of windows, in the spellings of transformers 4 and 5."""

import math
from collections.abc import Mapping
from typing import Any

from dlmjax.core.errors import UsageError

SCALING_KEYS = {
    "rope_scaling": {
        "factor": "factor",
        "low_turns": "low_freq_factor",
        "high_turns": "high_freq_factor",
        "original_context": "original_max_position_embeddings",
    },
    "yarn": {
        "factor": "factor",
        "low_turns": "beta_slow",
        "high_turns": "beta_fast",
        "original_context": "original_max_position_embeddings",
        "amplitude": "attention_factor",
        "truncate": "truncate",
    },
}
"""For each of `ModelConfig`'s scalings, from a field to its key."""


def rope_keys(config: Mapping[str, Any], layer_type: str = "full_attention") -> dict[str, Any]:
    """transformers 5 gathers under rope_parameters what earlier versions spread over three keys."""
    parameters = config.get("rope_parameters") or {}
    own = parameters[layer_type] if isinstance(parameters.get(layer_type), dict) else parameters
    keys = {key: value for key, value in {**own, **(config.get("rope_scaling") or {})}.items() if value is not None}
    kinds = (keys[key] for key in ("rope_type", "type") if keys.get(key, "default") != "default")
    return keys | {"rope_type": next(kinds, "default")}


def rope_scaling(rope: Mapping[str, Any], context: Any) -> dict[str, Any]:
    """Returns the fields of the scaling that `rope_keys` found."""
    kind = rope["rope_type"]
    if kind == "default":
        return {}
    if kind not in ("llama3", "yarn"):
        raise UsageError(f"dlmjax does not support the RoPE type {kind!r}, only llama3 and yarn.")
    name = "yarn" if kind == "yarn" else "rope_scaling"
    fields = {field: rope[key] for field, key in SCALING_KEYS[name].items() if key in rope}
    return {name: _yarn_defaults(rope, context) | fields if kind == "yarn" else fields}


def _yarn_defaults(rope: Mapping[str, Any], context: Any) -> dict[str, Any]:
    for key in ("factor", "original_max_position_embeddings", "beta_slow", "beta_fast", "mscale", "mscale_all_dim"):
        if key in rope and not (isinstance(rope[key], int | float) and rope[key] >= 0):
            raise UsageError(f"YaRN's {key} cannot be {rope[key]!r}. Give a positive number.")
    original = rope.get("original_max_position_embeddings")
    factor = rope.get("factor", context / original if original and isinstance(context, int) else None)
    if not factor:
        raise UsageError("the RoPE type 'yarn' needs a factor. Add it.")

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weights = rope.get("mscale"), rope.get("mscale_all_dim")
    ratio = amplitude(rope["mscale"]) / amplitude(rope["mscale_all_dim"]) if all(weights) else amplitude(1)
    return {"factor": factor, "original_context": context, "amplitude": ratio}


def window(config: Mapping[str, Any], radius: int, is_local: list[bool], **fields: Any) -> dict[str, Any]:
    """`layer_types` says which layers are local, if it is there, and otherwise `is_local` does."""
    if kinds := config.get("layer_types"):
        if len(kinds) != len(is_local):
            raise UsageError(f"layer_types has {len(kinds)} entries for {len(is_local)} layers. Give one for each.")
        is_local = [kind == "sliding_attention" for kind in kinds]
    layers = [layer for layer, local in enumerate(is_local) if local]
    return {"window": {"radius": radius, "layers": layers, **fields}} if layers else {}


def sliding_window(config: Mapping[str, Any]) -> dict[str, Any]:
    """Qwen's, whose size counts the query too, and which starts at the layer `max_window_layers`."""
    if not (config.get("use_sliding_window") and config.get("sliding_window")):
        return {}
    layers = range(config.get("num_hidden_layers") or 0)
    is_local = [layer >= (config.get("max_window_layers") or 0) for layer in layers]
    return window(config, config["sliding_window"] - 1, is_local)
