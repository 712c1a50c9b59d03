"""A 5M-parameter PCD model, for a corpus of some megabytes and an hour on a laptop. Set `data.train`."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config()
    config.data.tokenizer = "bpe:4096"
    config.data.seq_len = 256

    config.model.layers = 4
    config.model.width = 256
    config.model.heads = 4
    config.model.qk_norm = True
    config.model.conv = 5

    config.objective.weight_cap = 3.0

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 3e-3
    config.optimizer.embedding_learning_rate = 6e-3
    config.optimizer.schedule = "wsd"
    config.optimizer.decay_share = 0.6
    config.optimizer.final_ratio = 0.0

    config.train.steps = 2000
    config.train.batch_size = 16
    return config
