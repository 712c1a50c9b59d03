"""A model wherever it is kept: its description, and a way to read its weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from upath import UPath

from dlmjax.core.errors import UsageError
from dlmjax.data.selection import StoredSelection
from dlmjax.data.tokenizer import Tokenizer
from dlmjax.models.config import AttentionKernel, LoraConfig, ModelConfig
from dlmjax.models.oracle import Oracle
from dlmjax.models.own import as_builder
from dlmjax.models.params import Params, abstract_params, network_name
from dlmjax.models.weights import is_cast
from dlmjax.processes import Process
from dlmjax.processes.description import Description
from dlmjax.storage.stored_process import restore_process, store_process
from dlmjax.storage.workdir.record import OwnPart


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredModel(Description):
    folder: UPath | None = None
    config: ModelConfig
    """With any adapters merged."""
    lora: LoraConfig | None = None
    """That of its adapters, which `unmerged` keeps apart."""
    tokenizer: Tokenizer
    read: Callable[[Params], Params]
    """Reads the weights into the types and shardings of a tree like `abstract_params`."""
    step: int | None = None
    averaged: tuple[int, ...] = ()
    """The steps of the checkpoints whose mean it is."""
    weights: str = "raw"
    """Or `ema`, for a workdir's moving average."""
    run_config: Mapping[str, Any] | None = None
    """The config that it was trained with."""
    validation: tuple[StoredSelection, ...] = ()
    """A workdir's held-out tokens."""
    hub_config: Mapping[str, Any] | None = None
    """The config.json of the published model that this is, or that it was trained from."""
    tensor_dtypes: Mapping[str, str] | None = None
    """A Hugging Face folder's."""
    oracle: Oracle | None = None
    own_network: OwnPart | None = None
    """The Flax module that the weights belong to, if it is not one of dlmjax's."""
    attention_kernel: AttentionKernel = "auto"
    """The one to run it with here. That of its config may not exist on this machine."""

    def supplied(self, process: Process | None = None, network: Any = None) -> "StoredModel":
        """Adds the user's code, which is never stored."""
        if process is not None:
            process = restore_process(store_process(self.process), process)
        process = process or self.process
        if network is not None and self.own_network is None:
            raise UsageError(f"The weights in {self.folder} belong to dlmjax's own network. Give no other.")
        builder = self.config.network or type(process).network
        if network is not None:
            builder = as_builder(network)
        config = dataclasses.replace(self.config, network=builder)
        if self.own_network and builder and network_name(config) != self.own_network.name:
            if network is not None:
                raise UsageError(
                    f"The weights in {self.folder} belong to a {self.own_network.name}, not a {network_name(config)}."
                )
            config = self.config  # The user's model replaced the process's.
        return dataclasses.replace(self, config=config, process=process)

    def unmerged(self) -> "StoredModel":
        """Returns it with its adapters apart. Merged and rounded to bfloat16, a small update would be lost."""
        return dataclasses.replace(self, config=dataclasses.replace(self.config, lora=self.lora))

    def read_params(self, mesh: Mesh, dtype: str = "float32") -> Params:
        if self.own_network and self.config.network is None:
            name = self.own_network.name
            raise UsageError(
                f"The weights in {self.folder} belong to the Flax model {name}, whose code is not loaded. Give it as "
                f"dlmjax.load(..., network={name}) or Trainer(..., model={name}), or give the command "
                f"--code FILE.py, with network = {name} in that file."
            )

        def held_as(path: jax.tree_util.KeyPath, weight: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            # Only the transformer is known to cast its weights at every use.
            return weight.update(dtype=jnp.dtype(dtype)) if is_cast(path) and not self.config.network else weight

        with jax.set_mesh(mesh):
            return self.read(jax.tree.map_with_path(held_as, abstract_params(self.config, mesh)))
