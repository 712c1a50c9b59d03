"""A PCD model of 0.4M parameters that learns to answer short prompts, in minutes on one CPU core. Set `data.train`."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("plain")
    config.data.update(tokenizer="bpe:1024", seq_len=96)
    config.model.update(width=96, conv=5)
    # An answer starts from nothing but masks, so t must reach 1.
    config.objective.update(weight_cap=3.0, t_range=(0.2, 1.0), masked_tails=True)
    config.objective.block.size = 4
    config.optimizer.update(learning_rate=0.007, embedding_learning_rate=0.014, decay_share=0.6, final_ratio=0.0)
    config.train.steps = 6000
    config.log.every = 10
    config.decoding.update(block_size=8, eos_last=True)
    return config
