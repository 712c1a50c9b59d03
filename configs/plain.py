"""0.2M parameters with no convolution, trained on the plain bound. Set `data.train`."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config()
    config.data.update(tokenizer="bpe:768", seq_len=64)
    config.model.update(layers=2, width=64, heads=4, qk_norm=True)
    config.objective.masked_tails = False
    config.optimizer.update(name="muon", learning_rate=6e-3, schedule="wsd", warmup_steps=30)
    config.train.update(steps=800, batch_size=16)
    config.log.update(every=1, tensorboard=False)
    config.eval.update(every=0, rows=128, samples=0)
    config.checkpoint.update(every=0, minutes=5, keep=2)
    config.decoding.block_size = None
    return config
