"""A small PCD model that learns to write short stories from templates, in about two minutes on two CPU cores."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config()
    config.data.train = "builtin:stories"
    config.data.tokenizer = "bpe:1024"
    config.data.seq_len = 64

    config.model.layers = 2
    config.model.width = 96
    config.model.heads = 4
    config.model.qk_norm = True
    config.model.conv = 5

    config.objective.name = "pcd"
    config.objective.weight_cap = 3.0
    config.objective.masked_tails = False  # Its stories end well without them, and it learns faster.

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 0.01
    config.optimizer.embedding_learning_rate = 0.02
    config.optimizer.schedule = "wsd"
    config.optimizer.warmup_steps = 30
    config.optimizer.decay_share = 0.6
    config.optimizer.final_ratio = 0.0

    config.train.steps = 1200
    config.train.batch_size = 16
    config.eval.every = 500
    config.eval.rows = 256
    config.eval.samples = 3
    config.eval.sample_tokens = 64
    return config
