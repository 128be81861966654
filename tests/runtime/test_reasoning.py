"""Answers with reasoning or channels, from a model whose tokens are scripted."""

import io
import json
import shutil
import subprocess
import sys

import pytest

from kvpass.runtime.text.answer import Answer
from support.commands import run_kvpass
from support.texts import byte_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
HARMONY = (
    "{% for m in messages %}{% if '<|channel|>' in m.content and m.role == 'assistant' %}"
    "{{ raise_exception('marks in content') }}{% endif %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endfor %}<|start|>assistant"
)


def thinking(opening="", **settings):
    marks = {"ordinary": ["<think>", "</think>"], "eos_token": "<|im_end|>"}
    return byte_tokenizer("<|im_start|>", "<|im_end|>", chat_template=CHATML + opening, **marks, **settings)


def harmony():
    marks = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>")
    return byte_tokenizer(*marks, chat_template=HARMONY, eos_token="<|return|>")


OWN = {"start_anchor": "assistant\n", "fields": {"thinking": {"open": "((", "close": "))"}, "content": {}}}
CHANNELS = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes <3<|return|>"
)
FORMATS = {
    "think": (thinking, "<think>\nHm.</think>\n\nYes <3<|im_end|>"),
    "opened by the template": (lambda: thinking("<think>\n"), "Hm.</think>Yes <3<|im_end|>"),
    "the tokenizer's own template": (lambda: thinking(response_template=OWN), "((Hm.))Yes <3<|im_end|>"),
    "channels": (harmony, CHANNELS),
}


def parts_of(tokens):
    tokens = list(tokens)
    return "".join(each.reasoning for each in tokens), "".join(each.text for each in tokens)


@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_is_told_from_content(speaking, script, name):
    make, text = FORMATS[name]
    model = speaking(tokenizer := make())
    script(ids := tokenizer(text)["input_ids"])
    assert parts_of(model.generate("<think>Well?")) == ("Hm.", "Yes <3")
    assert [token.id for token in model.generate("Well?")] == ids[:-1]
    assert parts_of(model.generate("Well?", max_tokens=len(ids) - 2)) == ("Hm.", "Yes <")
    assert parts_of(model.generate("Well?", raw=True)) == (
        "",
        tokenizer.decode(ids, skip_special_tokens=True),
    )


def test_the_template_that_transformers_has_for_a_model_type(tiny, speaking, script):
    def as_qwen(folder):
        shutil.copytree(tiny("qwen3"), folder, dirs_exist_ok=True)

    model = speaking(tokenizer := thinking(), as_qwen)
    assert model.manifest.text.response_template["start_anchor"] == "<|im_start|>assistant\n"
    script(tokenizer("<think>Hm.</think>\n<tool_call>{</tool_call><|im_end|>")["input_ids"])
    assert parts_of(model.generate("Well?")) == ("Hm.", "<tool_call>{</tool_call>")


@pytest.mark.parametrize(
    ("model_type", "settings", "reasoning", "content"),
    [
        ("llama", {}, "", "Write <think> first, and </think> last."),
        ("llama", {}, "<think>Hm.</think>\n", "<<think> opens it."),
        ("qwen3", {}, "<think>Hm.</think>\n", "Use <think>, then go on."),
        ("llama", {"response_template": OWN}, "((Hm.))", "f((1)) is 2"),
    ],
)
def test_a_reasoning_mark_within_the_content_is_text(
    tiny, speaking, script, model_type, settings, reasoning, content
):
    tokenizer = thinking(**settings)
    model = speaking(tokenizer, lambda folder: shutil.copytree(tiny(model_type), folder, dirs_exist_ok=True))
    script(tokenizer(f"{reasoning}{content}<|im_end|>")["input_ids"])
    assert parts_of(model.generate("Well?")) == ("Hm." if reasoning else "", content)


def test_a_mark_that_the_model_spells_out_is_text(speaking, script):
    model = speaking(tokenizer := thinking())
    text = "Write <think> or <|im_start|>."
    script([*(token for letter in text for token in tokenizer(letter)["input_ids"]), tokenizer.eos_token_id])
    assert parts_of(model.generate("Well?")) == ("", text)


@pytest.mark.parametrize("name", ["think", "channels"])
def test_a_chat_gives_both_back_to_the_template(speaking, script, capsys, monkeypatch, name):
    make, text = FORMATS[name]
    model, prompts, start = speaking(tokenizer := make()), [], Answer.__init__
    script(tokenizer(text)["input_ids"])
    monkeypatch.setattr(
        Answer, "__init__", lambda own, ids, *a, **k: prompts.append(ids) or start(own, ids, *a, **k)
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    status, out, err = run_kvpass(capsys, "chat", model.folder)
    assert (status, out, err.count("Hm.\n")) == (0, "Yes <3\n" * 2, 2)
    turns = [
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "Yes <3", "reasoning_content": "Hm."},
        {"role": "user", "content": "two"},
    ]
    assert prompts[1] == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def test_many_prompts(speaking, script, capsys, tmp_path):
    model = speaking(tokenizer := harmony())
    script(tokenizer(CHANNELS)["input_ids"])
    (tmp_path / "in").write_text('"Well?"')
    answer = json.loads(run_kvpass(capsys, "generate", model.folder, "--prompts", tmp_path / "in")[1])
    assert (answer["reasoning"], answer["text"], answer["finish"]) == ("Hm.", "Yes <3", "end")


def test_it_takes_no_torch(speaking):
    program = """
import sys, kvpass
list(kvpass.load(sys.argv[1]).generate("a", max_tokens=2))
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, speaking(harmony()).folder], check=True)
