"""What changes with a sequence's length: pages that leave a window, and RoPE that would change its table."""

from itertools import accumulate, pairwise

import numpy as np
import pytest

import kvpass
from support.families import FAMILIES
from support.matching import TINY_BOUND
from support.tiny_models import load_reference, random_ids, reference_logits

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.3, 2.0],
    "long_factor": [4.0] * 4,
}
SWITCHING = {
    "longrope": ("phi3", {"original_max_position_embeddings": 48, "rope_parameters": LONG_ROPE}),
    "dynamic": (
        "llama",
        {
            "max_position_embeddings": 48,
            "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
        },
    ),
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"devices": 3, "split": "tokens"}, marks=pytest.mark.full),
        pytest.param({"no_kernels": True}, marks=pytest.mark.full),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "chunks", [[400], [3, 1, 40, 6, 7, 8, 1, 17, 13, 200, 104], [1] * 400], ids=["whole", "uneven", "singly"]
)
def test_a_window_is_right_for_chunks_shorter_and_longer_than_it(tiny, compiled, options, chunks):
    folder, ids = tiny("mistral", sliding_window=7, max_position_embeddings=400), random_ids(400)
    # Three pages, which are reused. Two layers of 64 tokens, or 32 a device; 2 heads of 8 + 8 floats.
    memory = 3 * 2 * (32 if "devices" in options else 64) * 2 * 16 * 4
    with (
        kvpass.load(compiled(folder, **options), cache_memory=memory) as model,
        model.new_sequence() as sequence,
    ):
        logits = [
            sequence.extend(ids[start:end], all_logits=True)
            for start, end in pairwise([0, *accumulate(chunks)])
        ]
        assert model.cache_bytes == [memory] * options.get("devices", 1)
    expected = reference_logits(load_reference(folder), ids)
    np.testing.assert_allclose(np.concatenate(logits), expected, rtol=0, atol=TINY_BOUND)


@pytest.mark.parametrize("kind", SWITCHING)
@pytest.mark.parametrize("context", [pytest.param(None, marks=pytest.mark.full), 96])
def test_a_rope_switch_is_not_crossed_and_the_context_changes_no_logit(tiny, compiled, kind, context):
    folder, ids = tiny(SWITCHING[kind][0], **SWITCHING[kind][1]), random_ids(48)
    with kvpass.load(compiled(folder, context=context)) as model, model.new_sequence() as sequence:
        logits = sequence.extend(ids, all_logits=True)
        with pytest.raises(kvpass.KVPassError, match=r"48 tokens is full.*changes its RoPE table"):
            sequence.extend([1])
    np.testing.assert_allclose(logits, reference_logits(load_reference(folder), ids), rtol=0, atol=TINY_BOUND)
    plan = kvpass.plan(folder, context=context).as_dict(weights=False)
    assert (plan["context"], "RoPE" in str(plan["warnings"])) == (context or 48, context is not None)


def test_a_context_beyond_a_sparse_indexers_keys_is_refused_with_its_cause(tiny):
    indexer = {"index_topk": 48, "index_n_heads": 2, "index_head_dim": 8, "num_hidden_layers": 1}
    folder = tiny("deepseek_v32", **FAMILIES["deepseek_v3"][1] | indexer)
    assert "sparse indexer" in str(kvpass.plan(folder).as_dict(weights=False)["warnings"])
    with pytest.raises(kvpass.KVPassError, match=r"use --context 47 or less.*no cache for a sparse indexer"):
        kvpass.export_model(folder)
