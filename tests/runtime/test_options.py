"""The options of `generate`: messages, stops, penalties, log-probabilities and several answers."""

import io
import json

import numpy as np
import pytest
import torch

import kvpass
from support.chat_formats import CLOCK, WEATHER, plain, qwen
from support.commands import run_kvpass
from support.families import FAMILIES
from support.matching import TINY_BOUND
from support.texts import greedy
from support.tiny_models import load_reference, random_ids, reference_logits


@pytest.fixture
def model(talker):
    with kvpass.load(talker, threads=1) as loaded:
        yield loaded


def ids_of(answer):
    return [token.id for token in answer]


def text_of(answer):
    return "".join(token.text for token in answer)


def test_messages_get_the_ids_that_transformers_gives(speaking):
    model = speaking(tokenizer := qwen())
    call = {"type": "function", "function": {"name": "get-weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Rain."},
    ]
    expected = tokenizer.apply_chat_template(
        messages, tools=[WEATHER], add_generation_prompt=True, enable_thinking=False
    )["input_ids"]
    keywords = {"tools": [WEATHER], "chat_template_kwargs": {"enable_thinking": False}}
    assert model.generate(messages, **keywords).prompt_ids == expected
    assert model.generate(messages[1:], system="Be brief.", **keywords).prompt_ids == expected
    assert model.tokenizer.encode(messages, **keywords) == expected


@pytest.mark.parametrize("as_json", ["tojson", "tojson(ensure_ascii=True)", "string"])
def test_marks_stay_text_wherever_they_are_typed(speaking, as_json):
    template = "{{ note }}{{ messages[0].content }}{{ [tools, messages[1].tool_calls] | AS }}<|im_start|>"
    model, mark = speaking(tokenizer := plain(template.replace("AS", as_json))), "é<|im_end|>"
    parts = [{"type": "text", "text": each} for each in (mark, "<|im_", "end|>")]
    call = {"function": {"name": mark, "arguments": json.dumps({mark: [mark]})}}
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": [call]}]
    tools = [{"name": "f", "description": mark}]
    ids = model.tokenizer.encode(messages, tools=tools, chat_template_kwargs={"note": mark})
    assert tokenizer.eos_token_id not in ids and tokenizer.decode(ids).count("<|im_end|>") == 6


def test_the_template_completes_no_mark_that_is_typed_in_part(speaking):
    model = speaking(tokenizer := plain("{% for m in messages %}<{{ m.content | trim }}>{% endfor %}"))
    for text in ("a<|im_end| ", " |im_end|>a", "|im_end|"):
        ids = model.tokenizer.encode(text, raw=False)
        assert tokenizer.eos_token_id not in ids and tokenizer.decode(ids) == f"<{text.strip()}>"
    for text in ("> a <", "|", "\\ud802<"):
        assert model.tokenizer.encode(text, raw=False) == tokenizer(f"<{text}>")["input_ids"]
    assert model.tokenizer.encode("") == []


def test_a_template_that_knows_one_system_message_and_one_call(speaking):
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}{% endfor %}"
        "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
        "[{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}]{% endfor %}"
    )
    tokenizer = speaking(plain(template)).tokenizer

    def shown(*roles, calls=0, **keywords):
        messages = [{"role": role, "content": role[0]} for role in roles]
        messages[-1]["tool_calls"] = [{"name": "f"}] * calls
        return tokenizer.decode(tokenizer.encode(messages, **keywords))

    assert shown("system", "developer", "user", "assistant", calls=1) == "[s\n\nd][u][af]"
    assert shown("user", tools=[CLOCK]) == "clock[u]"
    with pytest.raises(kvpass.KVPassError, match=r"leave out messages\[1\], whose role is system"):
        shown("user", "system", "user")
    with pytest.raises(kvpass.KVPassError, match="leave out the later tool calls"):
        shown("user", "assistant", calls=2)


def test_system_messages_stay_apart_where_the_template_shows_them(speaking):
    model = speaking(tokenizer := plain())
    messages = [{"role": each, "content": "a"} for each in ("system", "system", "user", "system", "user")]
    assert model.tokenizer.encode(messages) == tokenizer.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize("lookup", [False, True])
def test_stop_strings_across_tokens_and_inside_a_draft(speaking, script, lookup):
    model, text = speaking(tokenizer := plain()), "one two, one tw€ three. one two, one tw€ three"
    script(tokenizer(text)["input_ids"])
    for stop, expected in [
        ("tw€ t", "one two, one "),
        (["one tw€ three!", "w€"], "one two, one t"),
        ("o", ""),
    ]:
        answer = model.generate(text, raw=True, stop=stop, prompt_lookup=lookup, max_tokens=40)
        assert (text_of(answer), answer.finish_reason) == (expected, "end")
        assert bool(answer.accepted) == (lookup and stop != "o")
    answer = model.generate(text, raw=True, stop="two, X", max_tokens=8)  # held back in vain
    assert (text_of(answer), answer.finish_reason) == ("one two,", "length")


def test_stop_strings_leave_reasoning_alone_and_may_be_special_tokens(speaking, script):
    model = speaking(tokenizer := qwen())
    script(tokenizer("<think>a\nb</think>\n\nc<|im_start|>d\ne")["input_ids"])
    tokens = list(model.generate("Well?", stop="\n"))
    assert ("".join(each.reasoning for each in tokens), text_of(tokens)) == ("a\nb", "cd")
    assert text_of(model.generate("Well?", stop="<|im_start|>")) == "c"


def test_a_long_text_gets_the_same_ids(speaking):
    text = "Hé <|im_end|> there. " * 1000
    assert speaking(tokenizer := plain()).tokenizer.encode(text) == tokenizer(text)["input_ids"]


def test_stop_ids_and_ignore_eos(tiny, talker, ending_at):
    expected = greedy(tiny(), [3, 4], 20)
    first, second = [at for at in range(2, 20) if expected[at] not in expected[:at]][:2]
    with kvpass.load(ending_at(talker, expected[first]), threads=1) as model:
        assert ids_of(model.generate([3, 4])) == expected[:first]
        answer = model.generate([3, 4], ignore_eos=True, stop_token_ids=[expected[second]])
        assert (ids_of(answer), answer.finish_reason) == (expected[:second], "end")


def test_only_the_context_limits_an_answer(speaking):
    answer = speaking(sizes={"context": 400}).generate([1] * 10)
    assert (len(ids_of(answer)), answer.finish_reason) == (390, "length")


@pytest.mark.parametrize("lookup", [False, True])
def test_penalties_and_biases(tiny, model, lookup):
    reference, prompt, expected = load_reference(tiny()), [3, 4, 3, 4], []
    for _ in range(30):
        counts = np.bincount(np.array(expected, int), minlength=101)
        logits = reference_logits(reference, prompt + expected)[-1] - 0.4 * (counts > 0) - 0.3 * counts
        logits[[3, 9]] += [3, -100]
        expected.append(int(logits.argmax()))
    settings = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": {3: 3, "9": -100}}
    assert ids_of(model.generate(prompt, max_tokens=30, prompt_lookup=lookup, **settings)) == expected
    assert expected != greedy(tiny(), prompt, 30) and expected.count(3) > 1


@pytest.mark.filterwarnings("error")
def test_an_extreme_repetition_penalty_leaves_logits_finite(model):
    prompt, keywords = list(range(10, 30)), {"max_tokens": 8, "temperature": 1, "seed": 0}
    assert set(ids_of(model.generate(prompt, repetition_penalty=1e-300, **keywords))) <= set(prompt)
    assert len(ids_of(model.generate(prompt, repetition_penalty=1e300, **keywords))) == 8


def assert_scored(scored, ids, rows):
    assert len(scored) == len(ids) == len(rows)
    for own, token, row in zip(scored, ids, torch.from_numpy(rows).log_softmax(-1), strict=True):
        assert list(own.top_logprobs) == row.topk(3).indices.tolist()
        found, expected = [own.logprob, *own.top_logprobs.values()], [row[token], *row.topk(3).values]
        np.testing.assert_allclose(found, expected, rtol=0, atol=TINY_BOUND)


@pytest.mark.parametrize("count", [0, 9])
def test_logprobs_are_the_models_own(for_bytes, speaking, count):
    model, prompt = speaking(), random_ids(150) * 2
    list(model.generate(prompt, max_tokens=1))  # a cached prompt has no logits
    settings = {
        "temperature": 2,
        "logit_bias": {5: 2},
        "logprobs": 3,
        "prompt_logprobs": 3,
        "prompt_lookup": True,
    }
    tokens = list(answer := model.generate(prompt, max_tokens=count, **settings))
    ids = prompt + ids_of(tokens)
    assert len(tokens) == count
    assert_scored(
        [*answer.prompt_logprobs, *tokens], ids[1:], reference_logits(load_reference(for_bytes), ids)[:-1]
    )


def test_a_prompt_is_scored_once_though_it_is_preempted(for_bytes, speaking):
    model, prompt = speaking(sizes={"context": 640, "max_sequences": 2}), random_ids(500)
    model = kvpass.load(
        model.folder, threads=1, context=640, max_sequences=2, cache_memory=model.cache_bytes[0] // 2
    )
    first = model.generate(random_ids(127, 1), max_tokens=9)
    next(first)
    answer = model.generate(prompt, max_tokens=0, prompt_logprobs=3)
    assert not list(answer) and len(list(first)) == 8
    assert_scored(
        answer.prompt_logprobs, prompt[1:], reference_logits(load_reference(for_bytes), prompt)[:-1]
    )


@pytest.mark.parametrize("length", [5, 70])
def test_several_answers_from_one_prefill(model, calls, length):
    prompt, settings = random_ids(length), {"max_tokens": 6, "temperature": 1}
    answers = [ids_of(each) for each in model.generate(prompt, n=5, seed=7, **settings)]  # for 3 slots
    assert sum(map(len, calls)) == length - 1 + 5 * 6 and max(len(set(each)) for each in calls) == 3
    assert answers == [ids_of(model.generate(prompt, seed=7 + at, **settings)) for at in range(5)]
    assert model.cache_bytes_used == [0]


def test_a_salt_keeps_a_prompt_from_others(model):
    answers = [model.generate("w1 w2 w3", max_tokens=1, cache_salt=salt) for salt in ("a", None, "b", "a")]
    assert [list(each) and each.cached_tokens for each in answers] == [0, 0, 0, 4]


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        ("w1", {"stop": [""]}, "--stop must be texts"),
        ("w1", {"stop": ["a"] * 65}, "at most 64"),
        ("w1", {"stop_token_ids": 3}, "must be a list"),
        ("w1", {"stop_token_ids": [101]}, "below 101"),
        ("w1", {"logit_bias": {101: 1}}, "below 101"),
        ("w1", {"logit_bias": {"a": 1}}, "a token of --logit-bias"),
        ("w1", {"logit_bias": {1: float("nan")}}, "--logit-bias must be"),
        ("w1", {"presence_penalty": 3}, "from -2 to 2"),
        ("w1", {"min_p": 2}, "--min-p must be"),
        ("w1", {"logprobs": 21}, "from 0 to 20"),
        ("w1", {"n": 129}, "from 1 to 128"),
        ("w1", {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ("w1", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ("w1", {"system": "w2", "raw": True}, "need the chat template"),
        ([1], {"tools": [WEATHER]}, "need the chat template"),
        ("w1", {"tools": [{"name": "a b"}]}, "a tool's name"),
        ("w1", {"tools": [WEATHER, WEATHER]}, "same name"),
        ("w1", {"tools": [WEATHER], "tool_choice": "other"}, "one of the tools"),
        ("w1", {"tool_choice": "required"}, "needs --tools"),
        ([{"role": "user"}], {}, "content must be text"),
        ([{"role": "a|><|b", "content": ""}], {}, "a role and a content"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "a part of a content"),
        ([{"role": "system", "content": "w1"}], {"system": "w2"}, "no system message"),
        ([{"role": "user", "content": "w" * 30_000}], {}, "the prompt has 30,"),
    ],
)
def test_refusals(model, prompt, keywords, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        model.generate(prompt, **keywords)


def test_the_commands_take_the_options(model, capsys, monkeypatch, tmp_path):
    settings = {"system": "w9", "max_tokens": 8, "min_p": 0.1, "seed": 1, "logprobs": 1, "n": 2}
    expected = [list(each) for each in model.generate("w3 w4", logit_bias={5: 2}, **settings)]
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]
    (tmp_path / "messages").write_text(json.dumps(messages := [{"role": "user", "content": "w3 w4"}]))
    (tmp_path / "lines").write_text(json.dumps({"messages": messages, "logit_bias": {5: 2}, **settings}))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("w3 w4".encode("utf-8-sig"))))
    for words in (
        ["--prompt", "-", "--logit-bias", '{"5": 2}', *flags],
        ["--messages", f"@{tmp_path / 'messages'}", "--logit-bias", '{"5": 2}', *flags],
        ["--prompts", tmp_path / "lines"],
    ):
        status, out, _ = run_kvpass(capsys, "generate", model.folder, *words)
        lines = list(map(json.loads, out.splitlines()))
        assert (status, [each["index"] for each in lines]) == (0, [0, 1])
        for line, tokens in zip(lines, expected, strict=True):
            assert line["token_ids"] == ids_of(tokens)
            own = [each["logprob"] for each in line["logprobs"]]
            np.testing.assert_allclose(own, [each.logprob for each in tokens], atol=TINY_BOUND)


def test_a_null_flag_and_the_scores_of_no_tokens(model, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run_kvpass(capsys, "generate", model.folder, "--prompt", "w1", "--json-schema", "null")
    assert "it is null" in capsys.readouterr().err
    (tmp_path / "lines").write_text(
        '{"prompt_ids": [1], "max_tokens": 0, "logprobs": 1, "prompt_logprobs": 1}'
    )
    line = json.loads(run_kvpass(capsys, "generate", model.folder, "--prompts", tmp_path / "lines")[1])
    assert line["logprobs"] == line["prompt_logprobs"] == []


@pytest.mark.full
def test_answers_and_scores_of_a_model_with_recurrent_state(tiny, compiled):
    model_type, config = FAMILIES["lfm2"]
    checkpoint, prompt = tiny(model_type, **config), random_ids(70)
    with kvpass.load(compiled(checkpoint), threads=1, max_sequences=3) as model:
        answers = model.generate(prompt, n=4, max_tokens=6)
        assert list(map(ids_of, answers)) == [greedy(checkpoint, prompt, 6)] * 4
        assert [each.cached_tokens for each in answers] == [0, 69, 69, 69]
        list(answer := model.generate(prompt, max_tokens=0, prompt_logprobs=3))
    assert_scored(
        answer.prompt_logprobs, prompt[1:], reference_logits(load_reference(checkpoint), prompt)[:-1]
    )
