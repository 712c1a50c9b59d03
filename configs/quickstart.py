"""A small PCD model on the text that ships with Python. It trains in about two minutes on two CPU cores."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config()
    config.data.train = "builtin:python"
    config.data.tokenizer = "bpe:1024"
    config.data.seq_len = 128

    config.model.layers = 2
    config.model.width = 96
    config.model.heads = 4
    config.model.qk_norm = True

    config.objective.name = "pcd"
    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 6e-3
    config.optimizer.schedule = "wsd"
    config.optimizer.warmup_steps = 30

    config.train.steps = 500
    config.train.batch_size = 16
    config.eval.every = 250
    config.eval.rows = 256
    config.eval.samples = 3
    config.checkpoint.every = 250
    return config
