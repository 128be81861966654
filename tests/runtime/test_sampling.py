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
    ("top_k", "top_p", "min_p"),
    [
        *[(1, 1.0, 0), (40, 1.0, 0), (40, 0.7, 0), (3000, 1.0, 0)],
        *[(None, 0.05, 0), (None, 0.5, 0), (None, 0.9, 0), (None, 1.0, 0.6), (500, 0.8, 0.1)],
    ],
)
def test_samples_follow_transformers_filters(spread, top_k, top_p, min_p):
    logits = random_logits(spread)
    scores = transformers.TemperatureLogitsWarper(0.8)(None, torch.from_numpy(logits)[None].double())
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, scores))
    weights, sampler = scores[0].softmax(-1).numpy(), Sampler(0.8, top_k, top_p, min_p, seed=0)
    drawn = np.array([sampler.choose(logits) for _ in range(400)])
    assert weights[drawn].all()
    for order in (
        np.arange(VOCABULARY),
        np.argsort(-weights),
    ):  # a Kolmogorov-Smirnov test, by id and by rank
        shares = np.bincount(drawn, minlength=VOCABULARY)[order].cumsum() / len(drawn)
        assert np.abs(shares - weights[order].cumsum()).max() < 0.11


def test_top_p_keeps_only_its_share_of_equal_tokens():
    sampler = Sampler(top_p=0.25, seed=0)
    assert {sampler.choose(np.zeros(20, np.float32)) for _ in range(200)} == set(range(5))


@pytest.mark.parametrize("spread", [0.1, 2, 30])
@pytest.mark.parametrize("settings", [{"temperature": 1}, {"top_k": 40}, {"top_p": 0.5}], ids=str)
def test_a_draft_peeks_at_the_choices(spread, settings):
    logits, sampler = random_logits(spread), Sampler(seed=0, **settings)
    peeked = [sampler.peek(logits, ahead) for ahead in range(100)]
    assert [sampler.choose(logits) for _ in peeked] == peeked


@pytest.mark.filterwarnings("error")
def test_temperatures_beyond_the_range_of_f32():
    logits = random_logits(2)
    assert Sampler(1e-300, seed=0).choose(logits) == VOCABULARY - 1
    sampler = Sampler(1e300, seed=0)
    tokens = [sampler.choose(logits) for _ in range(50)]
    assert len(set(tokens)) > 45 and np.isfinite(logits[tokens]).all()
