"""What "matches" means."""

import numpy as np

import kvpass
from support.tiny_models import load_reference, logits_in_phases, random_ids, reference_logits

TINY_BOUND = 1e-4
KL_BOUNDS = {"f16": 1e-4, "bf16": 5e-4, "int8": 2e-3}
PLACEMENT_KEYS = ("devices", "shares", "split", "kv_repeat", "context", "max_sequences", "kv_dtype")


def mean_kl(logits, reference):
    own, expected = (
        each - np.logaddexp.reduce(each.astype(np.float64), -1, keepdims=True) for each in (logits, reference)
    )
    return (np.exp(expected) * (expected - own)).sum(-1).mean()


def assert_matches(compiled, checkpoint, reference=None, **options):
    """Through prefill, a later chunk and decode, and with the caches that the plan promised."""
    ids = random_ids(42)
    with kvpass.load(compiled(checkpoint, **options)) as model:
        logits, cache_bytes = logits_in_phases(model, ids), model.cache_bytes
    expected = reference_logits(load_reference(reference or checkpoint), ids)
    placement = {"kv_dtype": "f32"} | {key: options[key] for key in PLACEMENT_KEYS if key in options}
    if placement["kv_dtype"] == "f32":
        np.testing.assert_allclose(logits, expected, rtol=0, atol=TINY_BOUND)
    else:
        assert mean_kl(logits, expected) <= KL_BOUNDS[placement["kv_dtype"]]
    assert cache_bytes == list(kvpass.plan(checkpoint, **placement).cache_bytes)
