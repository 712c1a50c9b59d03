import dataclasses

import pytest

from dlmjax.bench.sizes import STANDARD
from dlmjax.models.config import ExpertConfig, LoraConfig
from dlmjax.models.flops import training_flops
from dlmjax.models.params import param_shapes
from tests.helpers import model_config


def test_the_standard_workload_takes_61_million_a_token():
    assert training_flops(STANDARD.model_config(), 2048, 1024, 256) / 2048 == pytest.approx(61e6, rel=1e-3)


def test_idle_experts_cost_only_their_columns_of_the_router():
    few, many = (model_config(experts=ExpertConfig(count=count, width=6, top_k=2)) for count in (2, 64))
    assert training_flops(many, 1, 1, 8) - training_flops(few, 1, 1, 8) == 6 * 2 * 16 * 62
    # Two experts that are both chosen are one MLP of twice their width.
    assert training_flops(few, 1, 1, 8) - training_flops(model_config(mlp_width=12), 1, 1, 8) == 6 * 2 * 16 * 2


def test_frozen_weights_cost_four_and_adapters_six():
    plain = model_config()
    adapted = dataclasses.replace(plain, lora=LoraConfig(rank=3, scale=1.0, targets=("key", "down")))
    adapters = sum(leaf.size for pair in param_shapes(adapted)["layers"]["adapters"].values() for leaf in pair.values())
    assert training_flops(adapted, 1, 1, 0) == training_flops(plain, 1, 1, 0) * 4 / 6 + 6 * adapters
