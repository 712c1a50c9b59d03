"""A small continuous model for short pairs, in minutes on two CPU cores. Set `data.train` to use your own."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("quickstart")
    config.data.update(train="builtin:grammar", tokenizer="bpe:1024", seq_len=64, pack=False)
    config.model.layers = 3
    config.objective.name = "continuous"
    config.objective.continuous.dim = 32
    config.optimizer.weight_decay = 0.01
    config.train.update(steps=2000, batch_size=32)
    config.eval.every = config.checkpoint.every = 500
    return config
