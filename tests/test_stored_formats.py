"""What earlier releases stored must always open. Never regenerate a fixture: add one for a new version."""

import json
import shutil

import numpy as np
import pytest

import dlmjax
from dlmjax.data.store import TokenStore
from dlmjax.paths import as_path
from tests.helpers import FIXTURES, losses

V1 = FIXTURES / "format_1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


def test_a_token_store_of_format_1():
    store = TokenStore(as_path(V1 / "store"))
    assert store.tokenizer.decode(store.read(0, store.tokens)) == EXPECTED["text"]


@pytest.mark.parametrize("weights", ["raw", "ema"])
def test_a_workdir_of_format_1_loads(weights):
    logits = dlmjax.load(V1 / "workdir", weights=weights).logits([list(b"The cat")], prefix_len=3)
    np.testing.assert_allclose(logits[0, :, 101], EXPECTED[weights], atol=1e-4)


def test_a_workdir_of_format_1_resumes_as_it_would_have(tmp_path):
    workdir = shutil.copytree(V1 / "workdir", tmp_path / "run")
    config = dlmjax.load_config(workdir / "config.json")
    config.data.train, config.train.steps = V1 / "store", 6
    dlmjax.train(config, workdir, quiet=True)
    np.testing.assert_allclose(losses(workdir), EXPECTED["losses"], atol=1e-4)
