"""The transformer: tokens and a layout in, hidden states out. The head is applied only where asked."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from dlmjax.kernels import loss_head
from dlmjax.kernels.lookup import look_up
from dlmjax.models.config import ExpertConfig, ModelConfig
from dlmjax.models.experts import Routing
from dlmjax.models.incremental import IncrementalTransformer
from dlmjax.models.layers import Layer, rms_norm
from dlmjax.models.remat import rematerialized
from dlmjax.models.rope import rope_rotation
from dlmjax.models.weights import adapters_for, matrix, project, vector
from dlmjax.parallel.sharding import constrain
from dlmjax.types import Layout


class Transformer(nnx.Module):
    """A Llama-shaped transformer that attends in any `Layout`. An objective's `loss` receives one.

    Weights are stacked along a leading axis, whether or not they are scanned: the dense layers, and then any
    with experts.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = matrix(rngs, vocab=config.vocab_size, width=config.width)
        keys = jax.random.split(rngs.params(), config.layers)

        def stack(keys: Array, experts: ExpertConfig | None) -> Layer | None:
            return jax.vmap(lambda key: Layer(config, experts, nnx.Rngs(key)))(keys) if len(keys) else None

        self.layers = stack(keys[: config.dense_layers], None)
        self.expert_layers = stack(keys[config.dense_layers :], config.experts)
        self.final_norm = vector(config.width, 1.0)
        self.head = None if config.tie_embeddings else matrix(rngs, vocab=config.vocab_size, width=config.width)
        self.adapters = adapters_for(self, config.lora, rngs)
        self.on_routing: Callable[[Routing], None] | None = None
        """Told what the routers did in each forward pass, so that no objective has to pass that along."""

    def __call__(
        self, tokens: Int[Array, "B L"], positions: Int[Array, "B L"], layout: Layout
    ) -> Float[Array, "B L D"]:
        """Returns the final hidden states."""
        return self.transform(self.embed(tokens), positions, layout)

    def embed(self, tokens: Int[Array, "B L"]) -> Float[Array, "B L D"]:
        embedded = look_up(self.embedding[...], tokens)
        if adapter := getattr(self.adapters, "embedding", None):
            embedded += project(adapter.scale * adapter.a[...][tokens], adapter.b)
        return constrain(embedded.astype(self.config.dtype), "rows")

    def transform(
        self, embedded: Float[Array, "B L D"], positions: Int[Array, "B L"], layout: Layout
    ) -> Float[Array, "B L D"]:
        """Runs the layers and the final norm on embeddings, which need not be those of tokens."""
        chex.assert_shape([positions, *layout], embedded.shape[:2])
        rotation = rope_rotation(positions, self.config)

        def apply(x: Array, layer: Layer) -> tuple[Array, Routing | None]:
            return layer(x, rotation, layout)

        apply = rematerialized(apply, self.config)
        x, routing = embedded.astype(self.config.dtype), None
        for stack in self._stacks():
            if self.config.scan:
                x, routing = jax.lax.scan(apply, x, stack)
                continue
            routings = []
            for layer in _unstack(stack):
                x, routing = apply(x, layer)
                routings.append(routing)
            routing = jax.tree.map(lambda *layers: jnp.stack(layers), *routings)
        if routing is not None and self.on_routing is not None:
            self.on_routing(routing)
        return self.normalize(x)

    def incremental(self) -> IncrementalTransformer:
        """Returns the form of this model that decoding runs."""
        return IncrementalTransformer(self)

    def separate_layers(self) -> list[Layer]:
        return [layer for stack in self._stacks() for layer in _unstack(stack)]

    def normalize(self, x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
        return rms_norm(x, self.final_norm, self.config.norm_eps)

    @property
    def head_weights(self) -> Float[Array, "V D"]:
        name = "embedding" if self.head is None else "head"
        weights, adapter = getattr(self, name)[...], getattr(self.adapters, name, None)
        return weights if adapter is None else weights + adapter.scale * adapter.a[...] @ adapter.b[...]

    def cross_entropy(
        self, hidden: Float[Array, "B L D"], targets: Int[Array, "B L"], weights: Float[Array, "B L"]
    ) -> tuple[Float[Array, ""], Float[Array, "B L"]]:
        """Returns Σ weights · CE, and each position's CE without a gradient. Weight 0 costs nothing."""
        return loss_head.cross_entropy(hidden, self.head_weights, targets, weights, mask_id=self.config.mask_id)

    def log_probs(
        self, hidden: Float[Array, "B L D"], targets: Int[Array, "B L"], where: Bool[Array, "B L"]
    ) -> Float[Array, "B L"]:
        """Returns the targets' log-probabilities, differentiably, and 0 outside `where`."""
        return loss_head.log_probs(hidden, self.head_weights, targets, where, mask_id=self.config.mask_id)

    def logits(self, hidden: Float[Array, "B L D"]) -> Float[Array, "B L V"]:
        """Returns every raw logit. This is for inspection: a loss that calls it pays for all of them."""
        head = self.head_weights.astype(hidden.dtype)
        return jnp.einsum("bld,vd->blv", hidden, head, preferred_element_type=jnp.float32)

    def _stacks(self) -> list[Layer]:
        return [stack for stack in (self.layers, self.expert_layers) if stack is not None]


def _unstack(stack: Layer) -> list[Layer]:
    weights, structure = jax.tree.flatten(stack)
    return [jax.tree.unflatten(structure, own) for own in zip(*map(jnp.unstack, weights), strict=True)]
