"""`encoder` as block diffusion, for pairs and chats: it decodes with an exact cache. See docs/encoders.md."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("encoder")
    config.objective.name = "block"
    config.objective.block.size = 4
    config.train.steps = 600
    return config
