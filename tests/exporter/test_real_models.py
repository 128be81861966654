"""Downloaded checkpoints against transformers."""

import numpy as np
import pytest
import torch
import transformers

import kvpass
from support.commands import run_kvpass, run_tool
from support.tiny_models import load_reference, logits_in_phases, reference_logits

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = "Why is the sky blue?"
BOUND = 2e-3


def chat_ids(model, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)[
        "input_ids"
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (SMALL, {}),
        (SMALL, {"kv_repeat": 3}),
        (SMALL, {"devices": 2}),
        (SMALL, {"devices": 3}),
        (SMALL, {"devices": 4}),
        (SMALL, {"devices": 2, "split": "tokens"}),
        (SMALL, {"no_kernels": True}),
        (MEDIUM, {"devices": 2}),
    ],
    ids=str,
)
def test_matches(compiled, name, options):
    ids = chat_ids(
        name, "Explain in simple words why the sky is blue by day, and why it turns red in the evening."
    )
    with kvpass.load(compiled(name, **options)) as model:
        logits, cache_bytes = logits_in_phases(model, ids), model.cache_bytes
    expected = reference_logits(load_reference(name), ids)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=BOUND)
    assert (expected.max(-1) - expected[np.arange(len(ids)), logits.argmax(-1)]).max() <= BOUND
    placement = {key: value for key, value in options.items() if key != "no_kernels"}
    assert cache_bytes == list(kvpass.plan(name, kv_dtype="f32", **placement).cache_bytes)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("distilbert/distilgpt2", 1),
        ("EleutherAI/pythia-70m", 3),
        ("distilbert/distilgpt2", 2),
        ("EleutherAI/pythia-70m", 1),
    ],
)
def test_other_families_match(compiled, name, devices):
    text = "The old lighthouse keeper climbed the stairs each evening, lit the lamp, and noted the weather. "
    ids = transformers.AutoTokenizer.from_pretrained(name)(text * 2)["input_ids"]
    with kvpass.load(compiled(name, devices=devices)) as model:
        logits = logits_in_phases(model, ids)
    reference = load_reference(name)
    expected = reference_logits(reference, ids)
    bound = max(BOUND, 4 * np.abs(reference_logits(reference.double(), ids) - expected).max())
    np.testing.assert_allclose(logits, expected, rtol=0, atol=bound)
    assert (expected.max(-1) - expected[np.arange(len(ids)), logits.argmax(-1)]).max() <= bound


@pytest.mark.full
@pytest.mark.parametrize("raw", [False, True])
def test_generation_gives_transformers_tokens_and_text(compiled, raw):
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(SMALL), "Say hello in Chinese: 你好。你"
    ids = tokenizer(prompt)["input_ids"] if raw else chat_ids(SMALL, prompt)
    expected = load_reference(SMALL).generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[
        0, len(ids) :
    ]
    expected = [token for token in expected.tolist() if token != tokenizer.eos_token_id]
    with kvpass.load(compiled(SMALL)) as model:
        tokens = list(model.generate(prompt, max_tokens=24, raw=raw))
    assert [token.id for token in tokens] == expected
    assert "".join(token.text for token in tokens) == tokenizer.decode(
        expected, skip_special_tokens=True
    ).rstrip("\ufffd")


def test_the_first_command_of_the_readme(tmp_path, capsys):
    done = run_tool("kvpass", "generate", SMALL, "--prompt", QUESTION)
    assert done.returncode == 0, done.stderr
    assert "scatter" in done.stdout and "<|" not in done.stdout
    assert (
        "30 attention layers with 9 query heads and 3 KV heads" in done.stderr
        and "no kernel takes" not in done.stderr
    )
    again = run_tool("kvpass", "generate", SMALL, "--prompt", QUESTION)
    assert again.stdout == done.stdout and "reusing" in again.stderr

    (artifact,) = (tmp_path / "export-cache").iterdir()
    assert run_kvpass(capsys, "verify", artifact)[0] == 0
    assert (artifact / "model.irpa").stat().st_size < 1.01 * 2 * 134_515_008  # the tied head is stored once
