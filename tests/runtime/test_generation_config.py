"""An answer is chosen, and ends, as the checkpoint's generation config and tokenizer say."""

import json

import pytest
import torch

import kvpass
from kvpass.hf import KVPassModelForCausalLM
from support.commands import run_kvpass
from support.texts import byte_tokenizer, greedy
from support.tiny_models import load_reference, random_ids

PROMPT = random_ids(9)


@pytest.fixture
def configured(speaking):
    def load(settings, tokenizer=None):
        return speaking(
            tokenizer, lambda folder: (folder / "generation_config.json").write_text(json.dumps(settings))
        )

    return load


@pytest.fixture(scope="module")
def plain(for_bytes):
    return greedy(for_bytes, PROMPT, 40)


def ids_of(model, prompt=PROMPT, **keywords):
    return [token.id for token in model.generate(prompt, **{"max_tokens": 40} | keywords)]


@pytest.mark.parametrize(
    "make",
    [
        lambda plain: {"repetition_penalty": 1.4},
        lambda plain: {"repetition_penalty": 0.6},
        lambda plain: {"no_repeat_ngram_size": 1},
        lambda plain: {"no_repeat_ngram_size": 2},
        lambda plain: {"bad_words_ids": [plain[2:4], plain[9:10]]},
        lambda plain: {"sequence_bias": [[plain[2:4], -3.0], [[5], 1.5]], "repetition_penalty": 1.2},
        lambda plain: {"bad_words_ids": [PROMPT + plain[:1]]},
        lambda plain: {"sequence_bias": [[[*PROMPT, 5], 30.0]]},
        lambda plain: {"sequence_bias": [[plain[:1], 30.0], [plain[:1], -30.0]]},
        lambda plain: {"suppress_tokens": plain[3:6]},
        lambda plain: {"begin_suppress_tokens": plain[:1]},
        lambda plain: {"eos_token_id": plain[2], "min_new_tokens": 9},
        lambda plain: {"eos_token_id": plain[2], "min_length": 12},
        lambda plain: {"forced_eos_token_id": 3},
    ],
)
def test_each_setting_gives_transformers_greedy_tokens(configured, plain, cheap_drafts, make):
    model = configured(settings := make(plain))
    reference = load_reference(model.manifest.source.model)
    whole = reference.generate(torch.tensor([PROMPT]), max_new_tokens=40, do_sample=False)[0, 9:].tolist()
    expected = [token for token in whole if token != settings.get("eos_token_id")]
    assert ids_of(model) == ids_of(model, prompt_lookup=True) == expected != plain
    assert ids_of(model, draft=model.folder) == expected
    assert (
        KVPassModelForCausalLM(model).generate(torch.tensor([PROMPT]), max_new_tokens=40)[0, 9:].tolist()
        == whole
    )


def test_a_forced_first_token(configured):
    model = configured({"forced_bos_token_id": 3})
    assert ids_of(model, [5]) == greedy(model.manifest.source.model, [5], 40) and ids_of(model, [5])[0] == 3


def test_stop_strings(configured, plain):
    tokenizer = byte_tokenizer()
    at = next(at for at in range(2, 40) if tokenizer.decode(plain[at : at + 2]).isascii())
    model = configured({"stop_strings": [tokenizer.decode(plain[at : at + 2])]}, tokenizer)
    assert ids_of(model) == plain[: at + 2]
    assert ids_of(model, PROMPT + plain[: at + 1]) == [plain[at + 1]]  # it starts in the prompt
    assert len(ids_of(model, PROMPT + plain[: at + 2], max_tokens=2)) == 2  # it is all in the prompt


def test_settings_are_overridden(configured, plain, capsys, tmp_path):
    model = configured(
        {"repetition_penalty": 1.4, "suppress_tokens": plain[:1], "temperature": 0.7, "do_sample": True}
    )
    assert ids_of(model) == ids_of(model) != plain
    assert ids_of(model, generation_config="none") == plain
    assert ids_of(model, repetition_penalty=1, generation_config={"suppress_tokens": None}) == plain
    lines = [{"prompt_ids": PROMPT}, {"prompt_ids": PROMPT, "repetition_penalty": 1.4}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--prompts", tmp_path / "in", "--max-tokens", 40, "--generation-config", "none"]
    found = [
        json.loads(line)["token_ids"]
        for line in run_kvpass(capsys, "generate", model.folder, *flags)[1].splitlines()
    ]
    assert found == [plain, ids_of(model, generation_config={"suppress_tokens": None})]


@pytest.mark.parametrize(
    "settings", [{"num_beams": 3}, {"guidance_scale": 1.5}, {"token_healing": True}], ids=str
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(configured, plain, settings):
    model, (name,) = configured(settings), settings
    with pytest.raises(kvpass.KVPassError, match=f"sets {name}, .*--generation-config"):
        model.generate(PROMPT)
    assert ids_of(model, generation_config={name: None}) == plain


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"repetition_penalty": 0}, "repetition_penalty must be a number above 0"),
        ({"no_repeat_ngram_size": -1}, "no_repeat_ngram_size must be a whole number"),
        ({"generation_config": {"colour": 1}}, "cannot set 'colour'"),
        ({"generation_config": {"bad_words_ids": [[]]}}, "bad_words_ids must be a list"),
        ({"generation_config": {"stop_strings": [3]}}, "stop_strings must be texts"),
        ({"generation_config": [1]}, "must be a JSON object"),
    ],
)
def test_bad_settings(configured, keywords, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        configured({}).generate(PROMPT, **keywords)


def test_the_tokenizers_end_token_ends_an_answer_too(configured, plain):
    tokenizer = byte_tokenizer()
    stop = next(at for at in range(3, 40) if plain[at] not in plain[:at] and plain[at] < 256)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(plain[stop])
    assert ids_of(configured({"eos_token_id": 271}, tokenizer)) == plain[:stop]


@pytest.mark.parametrize("keywords", [{"top_k": 20}, {"top_p": 0.9}, {"top_p": 1.0}, {"top_k": 0}], ids=str)
def test_top_k_or_top_p_alone_samples(configured, plain, keywords):
    model = configured({})
    assert ids_of(model, seed=1, **keywords) == ids_of(model, seed=1, temperature=1, **keywords) != plain
    assert ids_of(model, temperature=0, **keywords) == plain
