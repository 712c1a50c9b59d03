"""SDTT on a model of the `task` preset, from a teacher that decodes by confidence. Set `init_from` and `data.train`."""

from ml_collections import ConfigDict

import dlmjax


def get_config() -> ConfigDict:
    config = dlmjax.load_config("task")
    # A student with few steps errs at its first ones, where nearly all is masked.
    config.objective.update(name="distill", weight_cap=None, t_range=(0.7, 1.0))
    config.objective.distill.sdtt.update(planner="confidence", divergence="forward", teacher_steps=5, sampling_steps=6)
    config.optimizer.warmup_steps = 10
    config.train.steps = 4000
    return config
