"""DPO on a model of the `task` preset. Set `init_from` and `data.train`."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("reward")
    config.objective.update(name="preference", reward=dlmjax.load_config().objective.reward)
    config.objective.estimator.draws = 2
    config.objective.preference.update(beta=1.0, chosen_weight=1.0)
    config.train.update(steps=400, batch_size=32)
    config.eval.update(measures=(), every=200)
    config.data.holdout = 0.02
    return config
