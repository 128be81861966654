"""Compiled modules against transformers on the weights as their packers' libraries unpack them."""

import numpy as np
import pytest
from iree.runtime import ParameterIndex

import kvpass
from kvpass.bench.comparison import ROUNDED_KL_BOUND
from support.matching import assert_matches, mean_kl
from support.quantised import CHECKPOINTS, PACKED
from support.tiny_models import load_reference, logits_in_phases, random_ids, reference_logits

EXACT = {"activations": "f32"}
UNGROUPED = ("gptq4-gpt2", "fp8-deepseek")  # they have no KV heads to repeat
REPEATS = {"awq-448-columns": 7, "awq-86-groups": 2}
CASES = [
    *((name, {"devices": devices}) for name in PACKED for devices in (2, 3)),
    *((name, {"kv_repeat": REPEATS.get(name, 3)}) for name in PACKED if name not in UNGROUPED),
    ("awq-86-groups", {"devices": 4}),
    ("awq-448-columns", {"shares": "2,5"}),
    ("gptq4-ordered", {"devices": 3, "split": "tokens", "kv_repeat": 3}),
    ("gptq4-symmetric", {"arch": "portable"}),
    *((name, {"no_kernels": True}) for name in ("awq", "gptq4-mixtral", "gptq8-ordered", "fp8-by-block")),
    *((name, {"no_kernels": True}) for name in ("ct-mixed", "ct-nvfp4", "mxfp4-gpt-oss")),
]
QUICK = [
    ("awq-448-columns", {"devices": 2}),
    ("gptq4-each-ordered", {"kv_repeat": 3}),
    ("fp8-by-block", {"devices": 3}),
    ("mxfp4-gpt-oss", {"devices": 3}),
]


@pytest.mark.parametrize(
    ("name", "options"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.full) for case in CASES],
    ids=str,
)
def test_matches_and_stays_packed(compiled, unpacked, name, options):
    assert_matches(compiled, CHECKPOINTS / name, unpacked(name), **EXACT, **options)
    index = ParameterIndex()
    index.load(str(compiled(CHECKPOINTS / name, **EXACT, **options) / "model.irpa"))
    stored = sum(entry.length for key, entry in index.items() if "down_proj" in key)
    if name == "fp8-deepseek":
        # Its 48 rows fill two panels, and its 80 columns are cut inside blocks of 16, each with an f32 scale.
        groups, orders = {2: (6 * (16 + 4), 0), 3: (4 * (16 + 4) + 4 * (8 + 4), 2)}[options["devices"]]
        assert stored == 64 * groups + orders * 32 * 4
        return
    weights = load_reference(unpacked(name)).state_dict()
    count = sum(each.numel() for key, each in weights.items() if "down_proj" in key)
    assert stored < 2 * count or not count  # less than 16 bits, with all the padding of so small a model


@pytest.mark.parametrize(
    "name", ["awq", *(pytest.param(each, marks=pytest.mark.full) for each in ("gptq8-ordered", "ct-mxfp4"))]
)
def test_rounding_activations_costs_next_to_nothing(compiled, unpacked, name):
    ids = random_ids(42)
    with kvpass.load(compiled(CHECKPOINTS / name, activations="int16")) as model:
        logits = logits_in_phases(model, ids)
    expected = reference_logits(load_reference(unpacked(name)), ids)
    assert mean_kl(logits, expected) <= ROUNDED_KL_BOUND / 100
    np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-3)


def test_weights_that_are_quantised_already_are_not_quantised_again(compiled, unpacked):
    """Their embedding is not, so it alone changes."""
    folder = compiled(CHECKPOINTS / "awq"), compiled(CHECKPOINTS / "awq", weights="int8")
    indices = [ParameterIndex() for _ in folder]
    for index, each in zip(indices, folder, strict=True):
        index.load(str(each / "model.irpa"))
    before, after = (
        {key: bytes(entry.file_view) for key, entry in index.items() if ".layers." in key}
        for index in indices
    )
    assert before and before == after
