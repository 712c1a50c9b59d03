"""Says where each of our weights lies among a family's tensors. Import and export both follow this one map."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from dlmjax.models.config import ModelConfig
from dlmjax.models.params import Params
from dlmjax.models.rope import plain_frequencies
from dlmjax.storage.hub.family import Family

_TABLES = ("embedding", "head", "position_table", "type_table")


class Place(NamedTuple):
    """One matrix or vector."""

    weight: str
    """Our name, such as `layers.query`."""
    at: tuple[int, ...]
    """Its layer and expert within that weight."""
    tensor: str
    first_row: int
    shape: tuple[int, ...]
    """As the family stores it."""
    transposed: bool


def by_name(params: Params) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(params)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def tensor_places(family: Family, config: ModelConfig, params: Params) -> dict[str, list[Place]]:
    """Returns, for each of the family's tensors, the parts of `params` that it holds from top to bottom."""
    weights = by_name(params)
    tensors = dict[str, list[Place]]()
    for weight, template, first_layer in _templates(family, config):
        if weight not in weights:
            continue
        stacked = template.count("{")
        shape = weights[weight].shape[stacked:]
        transposed = len(shape) == 2 and weight not in _TABLES  # PyTorch keeps a linear layer as [out, in].
        for index in np.ndindex(weights[weight].shape[:stacked]):
            if weight.startswith("layers.attention_norm") and index == (0,) and not config.first_attention_norm:
                continue
            name = template.format(layer=first_layer + index[0], expert=index[-1]) if index else template
            places = tensors.setdefault(name, [])
            first_row = sum(place.shape[0] for place in places)
            places.append(Place(weight, index, name, first_row, shape[::-1] if transposed else shape, transposed))
    return tensors


def constant_tensors(family: Family, config: ModelConfig) -> dict[str, np.ndarray]:
    """Returns the tensors that the family's own code reads, and that are no weights of ours."""
    if not family.frequency_tensor:
        return {}
    names = (family.layer_prefix.format(layer=layer) + family.frequency_tensor for layer in range(config.layers))
    return {name: plain_frequencies(config).astype(np.float32) for name in names}


def tensor_shape(places: list[Place]) -> tuple[int, ...]:
    return sum(place.shape[0] for place in places), *places[0].shape[1:]


def _templates(family: Family, config: ModelConfig) -> Iterator[tuple[str, str, int]]:
    for ours, theirs in family.tensors.items():
        yield ours, theirs, 0
    for ours, theirs in family.layer_tensors.items():
        yield f"layers.{ours}", family.layer_prefix + theirs, 0
    for ours, theirs in {**family.layer_tensors, **family.expert_layer_tensors}.items():
        yield f"expert_layers.{ours}", family.layer_prefix + theirs, config.dense_layers
