"""0.25M parameters, which learn in a minute on one CPU core. Set `data.train`. docs/recipes.md has each key's worth."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("plain")
    config.model.update(conv=5, tie_embeddings=True, width=112, head_dim=16, mlp_width=152, rope_theta=100.0)
    config.objective.update(weight_cap=3.0, t_range=(0.15, 0.8), masked_tails=True)
    config.optimizer.update(learning_rate=0.015, embedding_learning_rate=0.03, decay_share=0.8, final_ratio=0.0)
    config.decoding.block_size = 4
    return config
