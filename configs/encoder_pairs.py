"""`encoder` as block diffusion, for pairs and chats: it decodes with an exact cache. See docs/encoders.md."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("encoder")
    config.objective.name = "block"
    config.objective.block.update(size=4, skip_padding=True)
    config.objective.t_range = (0.35, 1.0)
    config.optimizer.learning_rate = 2e-3
    # Packed, neither padding nor the noisy copy of a prompt costs anything.
    config.data.update(seq_len=128, chat_history=1)
    config.train.update(steps=600, batch_size=8, packed_rows=1)
    return config
