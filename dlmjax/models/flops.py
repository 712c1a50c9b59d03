"""Counts useful FLOPs: matmuls only, the head only where it is needed, and nothing that is recomputed."""

from dlmjax.models.config import ModelConfig


def forward_flops(config: ModelConfig, tokens: float, scored_tokens: float, length: int) -> float:
    """Two for each weight that a token meets, and attention over all `length` keys whatever the pattern."""
    fixed, adapters = _weight_uses(config, tokens, scored_tokens)
    return 2 * (fixed + adapters) + 4 * _attention_uses(config, tokens, length)


def training_flops(config: ModelConfig, tokens: float, scored_tokens: float, length: int) -> float:
    """Returns 6 · (trunk weights · tokens + head weights · scored tokens) + 12 · layers · length · width · tokens.

    Only a token's chosen experts count. A frozen weight has no gradient of its own, and costs 4 and not 6.

    Args:
      tokens: the positions that the model runs on, so a [noisy; clean] input counts twice. So does `length`.
      scored_tokens: the positions that the head is applied to.
    """
    fixed, adapters = _weight_uses(config, tokens, scored_tokens)
    return (4 if config.lora else 6) * fixed + 6 * adapters + 12 * _attention_uses(config, tokens, length)


def _weight_uses(config: ModelConfig, tokens: float, scored_tokens: float) -> tuple[float, float]:
    """Counts the meetings of a token and a weight: in the model's own matrices, and in their adapters."""
    width, experts = config.width, config.experts
    query_size, key_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
    expert_layers = config.layers - config.dense_layers
    # Each entry is a name, a matrix's two sizes, and how often it is applied.
    matrices = [("head", config.head_width, config.vocab_size, scored_tokens)]
    matrices += [(name, width, query_size, config.layers * tokens) for name in ("query", "output")]
    matrices += [(name, width, key_size, config.layers * tokens) for name in ("key", "value")]
    mlp = ("gate", "up", "down") if config.gated else ("up", "down")
    matrices += [(name, width, config.mlp_width, config.dense_layers * tokens) for name in mlp]
    if config.head_transform:
        matrices += [("head_dense", width, width, scored_tokens)]
    if experts:
        shared = experts.shared * experts.width
        matrices += [(name, width, shared, expert_layers * tokens) for name in ("gate", "up", "down") if shared]
        matrices += [("router", width, experts.count, expert_layers * tokens)]
        matrices += [("experts", width, 3 * experts.top_k * experts.width, expert_layers * tokens)]
    fixed = sum(inputs * outputs * uses for _, inputs, outputs, uses in matrices)
    if config.lora is None:
        return fixed, 0.0
    # The first factor of the embedding's adapter is a table, and reading it takes no arithmetic.
    matrices += [("embedding", 0, width, tokens)]
    targets = {*config.lora.targets, *["head"] * (config.tie_embeddings and "embedding" in config.lora.targets)}
    adapted = sum((inputs + outputs) * uses for name, inputs, outputs, uses in matrices if name in targets)
    return fixed, config.lora.rank * adapted


def _attention_uses(config: ModelConfig, tokens: float, length: int) -> float:
    return config.layers * tokens * length * config.heads * config.head_dim
