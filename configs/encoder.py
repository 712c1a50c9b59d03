"""Fine-tunes the masked language model in `init_from` on `data.train`, with LoRA on a laptop. See docs/encoders.md."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config()
    config.init_from = "distilbert/distilbert-base-cased"
    config.data.seq_len = 96
    config.lora.rank = 32

    # The encoder goes on attending as it was pretrained to, so it learns fast, and can still fill gaps.
    config.objective.name = "masked"
    config.objective.t_range = (0.2, 1.0)
    config.objective.weight_cap = 3.0

    config.optimizer.learning_rate = 1.5e-3
    config.optimizer.schedule = "wsd"
    config.optimizer.warmup_steps = 10
    config.optimizer.decay_share = 0.6
    config.optimizer.final_ratio = 0.0
    config.optimizer.weight_decay = 0.0

    config.train.steps = 2000
    config.train.batch_size = 4
    config.log.every = 10
    config.eval.update(every=0, rows=16, samples=0)
    config.checkpoint.update(every=0, minutes=10, keep=2)
    return config
