"""The sampler's shortcuts, at a real vocabulary's size."""

import numpy as np
import pytest
import torch
import transformers

from kvpass.runtime.decoding.sampling import Sampler

VOCABULARY = 30_011  # odd, and no multiple of a group


def random_logits(spread):
    logits = np.random.default_rng(0).normal(size=VOCABULARY).astype(np.float32) * spread
    logits[-1] = logits.max() + 0.1  # beyond the last whole group
    logits[::3] = -np.inf
    return logits


@pytest.mark.parametrize("spread", [0.1, 2, 30])
@pytest.mark.parametrize(
    ("top_k", "top_p"), [(1, 1.0), (40, 1.0), (40, 0.7), (3000, 1.0), (None, 0.05), (None, 0.5), (None, 0.9)]
)
def test_top_k_and_top_p_keep_transformers_tokens(spread, top_k, top_p):
    logits = random_logits(spread)
    scores = transformers.TemperatureLogitsWarper(0.8)(None, torch.from_numpy(logits)[None].double())
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    expected = transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1).numpy()
    tokens, weights, _ = Sampler(0.8, top_k, top_p)._candidates(logits, 0)
    assert sorted(tokens) == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose(weights / weights.sum(), expected[tokens], rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("spread", [0.1, 2, 30])
@pytest.mark.parametrize("settings", [{"temperature": 1}, {"top_k": 40}, {"top_p": 0.5}], ids=str)
def test_a_choice_is_the_best_of_all_the_scores(spread, settings):
    """`choose` scores only the tokens that might win, and `foresee` scores them all."""
    logits, sampler = random_logits(spread), Sampler(seed=0, **settings)
    foreseen = [sampler.foresee(logits, ahead)[0] for ahead in range(100)]
    assert [sampler.choose(logits) for _ in foreseen] == foreseen


@pytest.mark.filterwarnings("error")
def test_temperatures_beyond_the_range_of_f32():
    logits = random_logits(2)
    assert Sampler(1e-300, seed=0).choose(logits) == VOCABULARY - 1
    sampler = Sampler(1e300, seed=0)
    tokens = [sampler.choose(logits) for _ in range(50)]
    assert len(set(tokens)) > 45 and np.isfinite(logits[tokens]).all()
