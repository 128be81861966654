"""A config with any value in any place gives a plan or a refusal, and soon."""

import copy
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvpass
from kvpass.planning import limits
from planning.configs import LLAMA, UNKNOWN, plan_of
from support.json_values import JSON_VALUES, places_in, with_value

EXTRAS = {
    "head_dim": 8,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_scaling": {"rope_type": "dynamic", "factor": 2.0, "original_max_position_embeddings": 64},
    "quantization_config": {"quant_method": "gptq", "bits": 4},
}
LATENT = {
    "num_key_value_heads": 9,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 4,
}
CONFIGS = [
    LLAMA | EXTRAS,
    LLAMA | EXTRAS | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2},
    LLAMA | LATENT | {"model_type": "deepseek_v3", "n_routed_experts": 8},
    UNKNOWN | EXTRAS | {"num_key_value_heads": [1, 2, 3, 4], "multi_query": False},
    {"model_type": "llava", "text_config": LLAMA},
]
PLACES = [(number, place) for number, config in enumerate(CONFIGS) for place in places_in(config)]
TEXT = json.dumps(CONFIGS[3]).encode()
fuzzing = settings(
    deadline=20_000,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def assert_planned_or_refused(path):
    try:
        plan = kvpass.plan(path).as_dict()
    except kvpass.KVPassError as refusal:
        assert str(refusal).count("\n") <= 1
    else:
        assert json.dumps(plan) and plan["devices"][0]["cache_bytes"] > 0


@pytest.mark.parametrize("examples", [30, pytest.param(2000, marks=pytest.mark.full)])
def test_any_value(tmp_path, examples):
    @settings(fuzzing, max_examples=examples)
    @given(st.sampled_from(PLACES), JSON_VALUES)
    def check(where, value):
        config = with_value(copy.deepcopy(CONFIGS[where[0]]), where[1], value)
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_planned_or_refused(tmp_path)

    check()


@pytest.mark.parametrize("examples", [50, pytest.param(3000, marks=pytest.mark.full)])
def test_any_bytes(tmp_path, examples):
    @settings(fuzzing, max_examples=examples)
    @given(
        st.integers(0, len(TEXT)),
        st.integers(0, 3),
        st.binary(max_size=3) | st.sampled_from([b"0", b"e99", b"-"]),
    )
    def check(at, removed, added):
        (tmp_path / "config.json").write_bytes(TEXT[:at] + added + TEXT[at + removed :])
        assert_planned_or_refused(tmp_path)

    check()


@pytest.mark.parametrize(
    ("config", "options", "limit"),
    [
        ({"num_hidden_layers": 10**9}, {}, limits.MAX_LAYERS),
        ({"model_type": "qwen2", "num_hidden_layers": 10**9}, {}, limits.MAX_LAYERS),
        ({"num_attention_heads": 9 * 10**8}, {}, limits.MAX_HEADS),
        ({}, {"devices": 10**9}, limits.MAX_DEVICES),
        ({}, {"context": 10**12}, limits.MAX_CONTEXT),
        ({}, {"max_sequences": 10**12}, limits.MAX_SEQUENCES),
    ],
)
def test_beyond_a_limit_the_refusal_states_it(tmp_path, config, options, limit):
    with pytest.raises(kvpass.KVPassError, match=str(limit)):
        plan_of(tmp_path, LLAMA | config, **options)
