import pytest

from dlmjax import UsageError
from dlmjax.config.settings import ObjectiveSettings
from dlmjax.training.setup.objective_choice import build_objective, ignored_objective_keys


@pytest.mark.parametrize(
    ("keys", "ignored"),
    [
        ({"name": "masked", "pcd": {"window": 4}, "weighted": False}, ["pcd.window"]),
        ({"name": "block", "score_prompt": True, "block": {"size": 4}}, ["score_prompt"]),
        ({"name": "block", "score_prompt": True, "block": {"pcd": True}}, []),
        ({"name": "pcd", "power": 3, "papl": {"tau": 2}}, ["power", "papl.tau"]),
        ({"name": "pcd", "power": 3, "schedule": "polynomial", "papl": {"alpha": 1, "tau": 2}}, []),
        ({"name": "ar", "weighted": False, "ctc": {"slack_ratio": 0}}, ["weighted", "ctc.slack_ratio"]),
    ],
)
def test_the_keys_that_an_objective_does_not_read_are_listed(keys, ignored):
    settings = ObjectiveSettings(**keys)
    build_objective(settings)
    assert ignored_objective_keys(settings) == [f"objective.{key}" for key in ignored]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "block", "shift": True}, "Unset objective.shift"),
        ({"name": "ar", "ctc": {"slack_ratio": 0.5}}, "has none"),
        ({"name": "continuous", "papl": {"alpha": 1}}, "has none"),
        ({"name": "masked", "penalty": {"weight": 0}}, "needs objective.name=continuous"),
        ({"name": "continuous", "penalty": {"range": 2}}, "a penalty.weight"),
    ],
)
def test_a_method_that_would_go_unused_is_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        build_objective(ObjectiveSettings(**keys))
