"""0.2M parameters, which learn in a minute on one CPU core. Set `data.train`. docs/recipes.md has each key's worth."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("plain")
    config.model.conv = 5
    config.objective.update(weight_cap=3.0, t_range=(0.1, 0.8), scored_padding=1)
    config.optimizer.update(learning_rate=0.015, embedding_learning_rate=0.03, decay_share=0.6, final_ratio=0.0)
    config.decoding.block_size = 4
    return config
