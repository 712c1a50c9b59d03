"""A small continuous model for short pairs, in minutes on two CPU cores. Set `data.train` to use your own."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config()
    config.data.update(train="builtin:grammar", tokenizer="bpe:1024", seq_len=64, pack=False)
    config.model.update(layers=2, width=96, heads=4, qk_norm=True, conv=5)
    config.objective.name = "continuous"
    config.objective.continuous.update(dim=16, predicts="tokens")
    config.optimizer.update(name="muon", learning_rate=0.01, embedding_learning_rate=0.02, weight_decay=0.01)
    config.optimizer.update(schedule="wsd", warmup_steps=30, decay_share=0.6, final_ratio=0.0)
    config.train.update(steps=2000, batch_size=16)
    config.eval.update(rows=256, samples=3)
    return config
