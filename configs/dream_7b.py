"""Dream-7B, continued with its own shifted objective. Set `data.train`."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("qwen3_1p7b")
    config.init_from = "Dream-org/Dream-v0-Base-7B"
    config.model.update(layers=28, width=3584, heads=28, kv_heads=4, head_dim=128, mlp_width=18_944)
    config.model.update(vocab_size=152_064, tie_embeddings=False, qk_norm=False, qkv_bias=True, rope_theta=1e6)
    config.objective.update(name="masked", shift=True, masked_tails=False)
    # dllm's defaults for training it further.
    config.optimizer.update(learning_rate=2e-5, final_ratio=0.0, warmup_steps=1000, b2=0.999, weight_decay=0.0)
    return config
