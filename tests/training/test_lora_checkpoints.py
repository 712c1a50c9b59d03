"""A LoRA checkpoint holds adapters, and finds and checks the weights that they belong to."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dlmjax import UsageError
from tests.helpers import assert_trees_equal, losses, snapshot
from tests.training.test_driver import train
from tests.training.test_fine_tuning import TOKENS, autoregressive_folder, load


def keys(base, steps):
    """The base has no mask token, so the run grows its table."""
    return {"init_from": base, "lora.rank": 2, "objective.name": "masked", "train.steps": steps}


@pytest.fixture(scope="module")
def original(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("lora")
    (folder / "base").mkdir()
    autoregressive_folder(folder / "base", 257, tied=True)
    return folder, train(corpus, folder / "run", keys(folder / "base", 4) | {"checkpoint.every": 2})


@pytest.fixture
def moved(original, tmp_path):
    """A copy of the run and its base, whose first place is gone."""
    folder = shutil.copytree(original[0], tmp_path / "moved")
    record = json.loads((folder / "run/run.json").read_text())
    record["base"]["folder"] = str(tmp_path / "gone")
    (folder / "run/run.json").write_text(json.dumps(record))
    return folder


def test_it_holds_no_frozen_matrix_and_resumes_exactly_beside_its_base(original, moved, corpus):
    parts = json.loads((moved / "run/checkpoints/4/seal.json").read_text())
    stored = [name for part in ("adapters", "base") for name in parts[part]["sums"] if "adapters" not in name]
    assert ("params" in parts, sorted(stored)) == (False, ["rows.embedding", "sums"])
    np.testing.assert_allclose(load(moved / "run").logits(TOKENS), original[1].logits(TOKENS), atol=1e-4)
    shutil.rmtree(moved / "run/checkpoints/4")
    assert_trees_equal(train(corpus, moved / "run", keys(original[0] / "base", 4)).params, original[1].params)
    assert losses(moved / "run") == losses(original[0] / "run")


def test_a_base_that_has_changed_or_is_gone_is_named_and_costs_no_checkpoint(original, moved, corpus):
    file = moved / "base/model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.0.mlp.up_proj.weight"][3, 4] += 1e-3
    save_file(tensors, file)
    before = snapshot(moved / "run/checkpoints")
    with pytest.raises(UsageError, match=r"the checksum of layers\.up differs"):
        train(corpus, moved / "run", keys(original[0] / "base", 6))
    assert snapshot(moved / "run/checkpoints") == before
    shutil.rmtree(moved / "base")
    with pytest.raises(UsageError, match=r"which are gone.*base\.folder in .*run\.json"):
        load(moved / "run")


@pytest.mark.slow
def test_a_fork_keeps_the_reference_and_adapters_on_merged_ones_stand_alone(original, moved, corpus, tmp_path):
    fork = train(corpus, tmp_path / "fork", keys(original[0] / "base", 5) | {"fork_from": moved / "run"})
    np.testing.assert_allclose(load(tmp_path / "fork").logits(TOKENS), fork.logits(TOKENS), atol=1e-4)
    second = train(corpus, tmp_path / "second", keys(moved / "run", 1))
    shutil.rmtree(moved)
    np.testing.assert_allclose(load(tmp_path / "second").logits(TOKENS), second.logits(TOKENS), atol=1e-4)


@pytest.mark.slow
def test_a_workdir_as_the_base_is_read_at_the_step_that_it_had(corpus, tmp_path):
    train(corpus, tmp_path / "base", {"train.steps": 2})
    adapted = train(corpus, tmp_path / "run", keys(tmp_path / "base", 1))
    train(corpus, tmp_path / "base", {"train.steps": 3})
    np.testing.assert_allclose(load(tmp_path / "run").logits(TOKENS), adapted.logits(TOKENS), atol=1e-4)
    shutil.rmtree(tmp_path / "base/checkpoints/2")
    with pytest.raises(UsageError, match="at step 2, which cannot be read"):
        load(tmp_path / "run")
