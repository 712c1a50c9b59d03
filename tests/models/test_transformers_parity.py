"""The benchmarks' baseline is transformers' own Llama, so it doubles as an outside reference."""

import numpy as np
import pytest

from dlmjax import Pattern
from tests.helpers import MASK, language_model

pytestmark = pytest.mark.heavy

PROMPTS = np.random.default_rng(0).integers(0, 256, (3, 10)).tolist()


def test_logits_and_greedy_tokens_equal_the_baselines():
    import torch

    from benchmarks import baseline

    ours = language_model(Pattern("bidirectional"))
    theirs = baseline.llama(ours.config, ours.params)
    expected = baseline.bidirectional_logits(theirs, torch.tensor(PROMPTS)).detach().numpy()
    np.testing.assert_allclose(ours.logits(PROMPTS), expected, atol=2e-4)
    tokens = ours.generate_ids(PROMPTS, max_new_tokens=24, block_size=8, steps=12, stop_at_eos=False)
    assert tokens == baseline.decode_greedily(theirs, PROMPTS, MASK, new_tokens=24, block_size=8, steps=12)
