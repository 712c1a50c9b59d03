"""A PCD model of 0.4M parameters that learns to answer short prompts, in minutes on one CPU core. Set `data.train`."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("tiny")
    config.data.update(tokenizer="bpe:1024", seq_len=96)
    config.model.width = 96
    # An answer starts from nothing but masks, so t must reach 1.
    config.objective.t_range = (0.2, 1.0)
    config.optimizer.update(learning_rate=0.01, embedding_learning_rate=0.02)
    config.train.steps = 3000
    config.log.every = 10
    return config
