"""LLaDA-8B, continued with its own objective. Set `data.train`."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("qwen3_1p7b")
    config.init_from = "GSAI-ML/LLaDA-8B-Base"
    config.model.update(layers=32, width=4096, heads=32, kv_heads=32, head_dim=128, mlp_width=12_288)
    config.model.update(vocab_size=126_464, tie_embeddings=False, qk_norm=False, rope_theta=5e5, norm_eps=1e-5)
    config.objective.update(name="masked", masked_tails=False)
    # dllm's defaults for training it further.
    config.optimizer.update(learning_rate=2e-5, final_ratio=0.0, warmup_steps=1000, b2=0.999, weight_decay=0.0)
    return config
