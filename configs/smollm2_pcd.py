"""Turns SmolLM2-135M into a PCD model, on a laptop. Set `data.train` to use your own text."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config()
    config.init_from = "HuggingFaceTB/SmolLM2-135M"
    config.data.update(train="builtin:python", seq_len=64)
    config.model.scan = True
    config.optimizer.update(learning_rate=3e-4, warmup_steps=10, schedule="wsd", weight_decay=0.0)
    config.train.update(steps=100, batch_size=4)
    config.eval.update(every=20, rows=48, sample_tokens=24)
    config.checkpoint.update(every=50, keep=2)
    return config
