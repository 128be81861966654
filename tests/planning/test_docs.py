"""Keeps the table of cache sizes in docs/planning.md true."""

from pathlib import Path

import pytest

from kvpass.sizes import format_size
from planning.configs import plan_of

MANUAL = Path(__file__).parents[2] / "docs" / "planning.md"


@pytest.mark.parametrize(
    ("name", "devices", "model_type", "layers", "width", "query_heads", "kv_keys"),
    [
        ("Qwen2.5-7B", 8, "qwen2", 28, 3584, 28, {"num_key_value_heads": 4}),
        ("Falcon-7B", 8, "falcon", 32, 4544, 71, {"multi_query": True}),
        ("Llama-3.1-8B", 3, "llama", 32, 4096, 32, {"num_key_value_heads": 8}),
        ("Phi-4", 4, "phi3", 40, 5120, 40, {"num_key_value_heads": 10}),
    ],
)
def test_the_table_row_is_the_plans(tmp_path, name, devices, model_type, layers, width, query_heads, kv_keys):
    values = {"model_type": model_type, "num_hidden_layers": layers, "hidden_size": width}
    values |= {"num_attention_heads": query_heads, **kv_keys}
    plans = [
        plan_of(tmp_path, values, context=4096, devices=count, split=split)
        for count, split in ((1, "heads"), (devices, "heads"), (devices, "tokens"))
    ]
    heads = f"{query_heads}/{plans[0].cached_layers[0].kv_heads}"
    cells = [name, heads, str(devices), *(format_size(max(plan.cache_bytes)) for plan in plans)]
    assert f"| {' | '.join(cells)} |" in MANUAL.read_text(encoding="utf-8")
