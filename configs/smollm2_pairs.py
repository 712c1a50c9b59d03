"""Turns SmolLM2-135M into a PCD model that answers prompts, with LoRA on a laptop. Set `data.train` to pairs."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config()
    config.init_from = "HuggingFaceTB/SmolLM2-135M"
    config.data.seq_len = 96
    config.model.scan = True
    config.lora.rank = 32

    # A causal prompt and shifted outputs leave the model as near to what it was as they can.
    config.objective.name = "pcd"
    config.objective.shift = True
    config.objective.t_range = (0.2, 1.0)
    config.objective.weight_cap = 3.0

    config.optimizer.learning_rate = 2e-3
    config.optimizer.schedule = "wsd"
    config.optimizer.warmup_steps = 10
    config.optimizer.decay_share = 0.6
    config.optimizer.final_ratio = 0.0
    config.optimizer.weight_decay = 0.0

    config.train.steps = 300
    config.train.batch_size = 4
    config.eval.update(every=0, rows=16, samples=0)
    config.checkpoint.update(every=0, minutes=10, keep=2)
    return config
