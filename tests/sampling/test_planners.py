import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dlmjax.sampling import Candidates, Step, planners


def step_of(probs, masked, **fields):
    masked = jnp.array(masked, bool)
    candidates = Candidates(None, jnp.log(jnp.array(probs)), None, None)
    return Step(
        **dict.fromkeys(Step._fields)
        | {"free": jnp.ones_like(masked), "masked": masked, "candidates": candidates}
        | fields
    )


def chosen(planner, step):
    return np.asarray(planner.choose(jax.random.key(0), step)).astype(int)


@pytest.mark.parametrize(("level", "expected"), [(0.5, [1, 0, 1]), (0.95, [0, 0, 1])])
def test_threshold_takes_all_above_it_and_at_least_the_best(level, expected):
    assert chosen(planners.threshold(level), step_of([0.99, 0.6, 0.2, 0.9], [0, 1, 1, 1]))[1:].tolist() == expected


@pytest.mark.parametrize(
    ("stochasticity", "kappa", "expected"),
    [(1.0, None, [0, 1, 0, 1]), (0.2, None, [1, 0, 0, 1]), (0.0, None, [1, 0, 0, 1]), (1.0, jnp.square, [0, 0, 0, 1])],
)
def test_p2_masks_the_lowest_scores_again(stochasticity, kappa, expected):
    step = step_of([0.1, 0.5, 0.3, 0.9], [0, 1, 1, 1], number=2, steps=4)
    assert chosen(planners.p2(stochasticity, kappa), step).tolist() == expected


@pytest.mark.parametrize(
    ("planner", "sigma"), [(planners.ancestral, 0), (planners.remdm(0.1), 0.1), (planners.remdm(1.0), 0.5)]
)
def test_stochastic_planners_keep_the_schedules_marginal(planner, sigma):
    masked = np.arange(100_000) < 40_000
    filled = chosen(planner, step_of([1.0], masked, rate=0.4, next_rate=0.3)) | (~masked & (not planner.remasks))
    assert 1 - filled.mean() == pytest.approx(0.3, abs=0.005)
    assert 1 - filled[~masked].mean() == pytest.approx(sigma, abs=0.005)


@pytest.mark.parametrize(
    ("quota", "masks", "steps", "expected"),
    [("even", 8, 3, [3, 3, 2]), ("even", 2, 4, [1, 1, 0, 0]), ("dream", 16, 6, [2, 2, 2, 3, 3, 3])],
)
def test_quotas(quota, masks, steps, expected):
    found = []
    for number in range(1, steps + 1):
        found.append(int(planners.QUOTAS[quota](jnp.int32(masks - sum(found)), number, steps)))
    assert found == expected
