"""The transformer: tokens and a layout in, hidden states out. The head is applied only where asked."""

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from dlmjax.kernels import loss_head
from dlmjax.models.config import ModelConfig
from dlmjax.models.incremental import IncrementalTransformer
from dlmjax.models.layers import Layer, matrix, norm_scale, rms_norm, rope_rotation
from dlmjax.parallel.sharding import constrain
from dlmjax.types import Layout


class Transformer(nnx.Module):
    """A Llama-shaped transformer that attends in any `Layout`. An objective's `loss` receives one.

    The layers' weights are stacked along a leading axis, whether or not they are scanned.
    """

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = matrix(rngs, vocab=config.vocab_size, width=config.width)
        keys = jax.random.split(rngs.params(), config.layers)
        self.layers = jax.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.final_norm = norm_scale(config.width)
        self.head = None if config.tie_embeddings else matrix(rngs, vocab=config.vocab_size, width=config.width)

    def __call__(
        self, tokens: Int[Array, "B L"], positions: Int[Array, "B L"], layout: Layout
    ) -> Float[Array, "B L D"]:
        """Returns the final hidden states."""
        return self.transform(self.embed(tokens), positions, layout)

    def embed(self, tokens: Int[Array, "B L"]) -> Float[Array, "B L D"]:
        return constrain(self.embedding[...][tokens].astype(self.config.dtype), "rows")

    def transform(
        self, embedded: Float[Array, "B L D"], positions: Int[Array, "B L"], layout: Layout
    ) -> Float[Array, "B L D"]:
        """Runs the layers and the final norm on embeddings, which need not be those of tokens."""
        chex.assert_shape([positions, *layout], embedded.shape[:2])
        rotation = rope_rotation(positions, self.config)

        def apply(x: Array, layer: Layer) -> tuple[Array, None]:
            return layer(x, rotation, layout), None

        if self.config.remat:
            apply = jax.checkpoint(apply, prevent_cse=not self.config.scan)
        x = embedded.astype(self.config.dtype)
        if self.config.scan:
            x, _ = jax.lax.scan(apply, x, self.layers)
        else:
            for layer in self.separate_layers():
                x, _ = apply(x, layer)
        return self.normalize(x)

    def incremental(self) -> IncrementalTransformer:
        """Returns the form of this model that decoding runs."""
        return IncrementalTransformer(self)

    def separate_layers(self) -> list[Layer]:
        stacks, structure = jax.tree.flatten(self.layers)
        return [jax.tree.unflatten(structure, own) for own in zip(*map(jnp.unstack, stacks), strict=True)]

    def normalize(self, x: Float[Array, "B L D"]) -> Float[Array, "B L D"]:
        return rms_norm(x, self.final_norm, self.config.norm_eps)

    @property
    def head_weights(self) -> Float[Array, "V D"]:
        return (self.embedding if self.head is None else self.head)[...]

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
