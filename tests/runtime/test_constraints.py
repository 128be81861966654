"""Schemas, regexes, grammars and forced calls hold, though a random model knows nothing of them."""

import json
import re

import jsonschema
import pytest
import tokenizers
import transformers

import kvpass
from support.chat_formats import ARGUMENTS, CLOCK, FORMATS, WEATHER, plain, qwen
from support.texts import byte_tokenizer

SCHEMA = {
    "$defs": {"mood": {"enum": ["glad", "trist ☔"]}},
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "moods": {"type": "array", "items": {"$ref": "#/$defs/mood"}, "maxItems": 2},
    },
    "required": ["name", "age", "moods"],
    "additionalProperties": False,
}


def parts_of(answer):
    tokens = list(answer)
    return "".join(each.reasoning for each in tokens), "".join(each.text for each in tokens)


def with_byte_fallback():
    words = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {word: number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    return transformers.TokenizersBackend(tokenizer_object=backend)


@pytest.mark.parametrize("make", [plain, byte_tokenizer, with_byte_fallback], ids=lambda each: each.__name__)
@pytest.mark.parametrize(
    "settings",
    [{}, {"prompt_lookup": True, "top_p": 0.9}, {"min_new_tokens": 300, "no_repeat_ngram_size": 1}],
    ids=str,
)
def test_every_answer_meets_its_schema(speaking, make, settings):
    model = speaking(make(), sizes={"max_sequences": 4})
    for answer in model.generate("a", json_schema=SCHEMA, temperature=1, seed=0, n=8, **settings):
        jsonschema.validate(json.loads(parts_of(answer)[1]), SCHEMA)
        assert answer.finish_reason == "end"


@pytest.mark.parametrize(
    ("keywords", "pattern"),
    [
        ({"regex": r" (é|/\d){2,4}"}, r" (é|/[0-9]){2,4}"),
        ({"regex": r"^[a-z]{3}$"}, "[a-z]{3}"),
        ({"grammar": 'root ::= "(" [a-c]{2} ")" | "no"'}, r"\([a-c]{2}\)|no"),
        ({"grammar": 'start: "[" DIGIT ("," DIGIT)? "]"\nDIGIT: /[0-9]/'}, r"\[\d(,\d)?\]"),
    ],
)
def test_regexes_and_grammars(speaking, keywords, pattern):
    model = speaking(qwen())
    answers = model.generate(
        "a", temperature=1, seed=0, n=12, logit_bias={258: -100}, **keywords
    )  # no <think>
    texts = {parts_of(each)[1] for each in answers}
    assert len(texts) > 2 and all(re.fullmatch(pattern, each) for each in texts)


def test_the_longest_chains_of_rules_and_references(speaking):
    rules = "".join(f"r{at}: r{at + 1}\n" for at in range(4500))
    arrays = [{"items": {"$ref": f"#/a/{at + 1}"}, "type": "array"} for at in range(1200)]
    model = speaking(plain())
    assert parts_of(model.generate("a", grammar=f'start: r0\n{rules}r4500: "b"'))[1] == "b"
    assert (
        parts_of(model.generate("a", json_schema={"$ref": "#/a/0", "a": [*arrays, {}]}, max_tokens=1))[1]
        == "["
    )


def test_the_patterns_of_tools_are_bounded_too(speaking):
    model = speaking(plain("{{ tools[0].function.name if tools }}"))
    with pytest.raises(kvpass.KVPassError, match="3,000 groups"):
        model.generate("a", tools=[{"name": "f", "parameters": {"pattern": "a?" * 3000}}], tool_choice="f")


def test_what_is_no_operator_is_not_counted(speaking):
    model, text = speaking(plain()), "(?" * 2000
    lark = f'start: "{text}" // {text}\nSPACE: / +/\n%ignore SPACE'
    for keywords in ({"regex": re.escape(text)}, {"grammar": lark}, {"json_schema": {"const": text}}):
        assert len(list(model.generate("a", max_tokens=2, **keywords))) == 2


def test_text_that_the_tokenizer_would_change(speaking):
    (tokenizer := plain()).backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    assert parts_of(speaking(tokenizer).generate("a", regex="cafe\u0301"))[1] == "cafe\u0301"


def test_a_draft_model_changes_no_constrained_answer(speaking, cheap_drafts):
    model, draft = speaking(plain()), speaking(plain())
    keywords = {"json_schema": SCHEMA, "temperature": 1, "seed": 3}
    drafted = model.generate("a", draft=draft, **keywords)
    assert list(drafted) == list(model.generate("a", **keywords)) and drafted.accepted


@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_is_free_and_the_content_is_not(speaking, script, name):
    form = FORMATS[name]
    model = speaking(tokenizer := form.tokenizer())
    script(tokenizer(form.thought + form.content.format("Not JSON."))["input_ids"])
    reasoning, content = parts_of(model.generate("a", json_schema=SCHEMA))
    jsonschema.validate(json.loads(content), SCHEMA)
    assert reasoning == "Hm."
    answer = model.generate("a", tools=[WEATHER, CLOCK], tool_choice="get-weather")
    assert parts_of(answer) == ("Hm.", "")
    (call,) = answer.tool_calls
    jsonschema.validate(call.arguments, WEATHER["function"]["parameters"])


def test_reasoning_that_the_template_opens_between_plain_marks(speaking, script):
    fields = {"thinking": {"open": "((", "close": "))"}, "content": {}}
    own = {"start_anchor": "says", "fields": fields}
    model = speaking(
        tokenizer := byte_tokenizer(chat_template="{{ messages[0].content }} says((", response_template=own)
    )
    script(tokenizer("Hm.))Not so.")["input_ids"])
    assert parts_of(model.generate("a", regex="No, [1]")) == ("Hm.", "No, 1")


@pytest.mark.parametrize("name", ["qwen", "gemma 4", "gpt-oss"])
def test_a_strict_tool_may_be_left_alone_but_not_misused(speaking, script, name):
    form = FORMATS[name]
    model = speaking(tokenizer := form.tokenizer())
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    script(tokenizer(form.thought + form.content.format("No need."))["input_ids"])
    assert parts_of(model.generate("a", tools=tools)) == ("Hm.", "No need.")
    script(tokenizer(form.thought + form.call.replace("days", "weeks"))["input_ids"])
    answer = model.generate("a", tools=tools, parallel_tool_calls=False)
    assert parts_of(answer) == ("Hm.", "")
    jsonschema.validate(answer.tool_calls[0].arguments, WEATHER["function"]["parameters"])


def test_a_template_without_tools_is_told_of_them(speaking, script):
    model, call = speaking(tokenizer := plain()), json.dumps({"name": "get-weather", "arguments": ARGUMENTS})
    for text, calls in [(call, 1), (call.replace("get", "set"), 0), (call[:-1], 0), ("No {need}.", 0)]:
        script(tokenizer(f"{text}<|im_end|>")["input_ids"])
        answer = model.generate("a", tools=[WEATHER])
        assert parts_of(answer)[1] == ("" if calls else text)
        assert [each.arguments for each in answer.tool_calls] == [ARGUMENTS] * calls
    assert "Looks outside." in tokenizer.decode(answer.prompt_ids)


def test_a_number_beyond_floats_is_still_a_call(speaking, script):
    model, arguments = speaking(tokenizer := plain()), '{"x": -1e999, "y": "\\"Infinity NaN"}'
    script(tokenizer(f'{{"name": "f", "arguments": {arguments}}}')["input_ids"])
    list(
        answer := model.generate(
            "a", tools=[{"name": "f", "parameters": {"type": "object"}}], tool_choice="f"
        )
    )
    assert [each.arguments_json for each in answer.tool_calls] == [arguments]


def test_a_call_of_a_tool_whose_schema_is_malformed(speaking, script):
    model = speaking(tokenizer := qwen())
    script(tokenizer(FORMATS["qwen"].call)["input_ids"])
    tool = {"name": "get-weather", "parameters": {"properties": {"city": {"anyOf": 5}}}}
    list(answer := model.generate("a", tools=[tool]))
    assert answer.tool_calls == [("get-weather", ARGUMENTS)]


def test_a_format_that_is_not_known_takes_only_forced_calls(speaking):
    model = speaking(plain("{{ tools }}{{ messages[0].content }}"))
    with pytest.raises(kvpass.KVPassError, match="does not know how this model writes a tool call"):
        model.generate("a", tools=[WEATHER])
    list(answer := model.generate("a", tools=[CLOCK], tool_choice="required"))
    assert [(each.name, each.arguments) for each in answer.tool_calls] == [("clock", {})]


@pytest.mark.parametrize(
    ("marks", "text"),
    [
        (
            ["[TOOL_CALLS]"],
            '[TOOL_CALLS][{"name": "clock", "arguments": {}}, {"name": "clock", "arguments": {}}]',
        ),
        (["[TOOL_CALLS]", "[ARGS]"], "[TOOL_CALLS]clock[ARGS]{}" * 2),
    ],
)
def test_mistrals_calls(speaking, script, marks, text):
    template = "{{ tools }}{# MARKS #}{{ messages[0].content }}".replace("MARKS", "".join(marks))
    model = speaking(tokenizer := byte_tokenizer(*marks, "</s>", chat_template=template, eos_token="</s>"))
    script(tokenizer(f"{text}</s>")["input_ids"])
    assert parts_of(answer := model.generate("a", tools=[CLOCK])) == ("", "")
    assert [each.name for each in answer.tool_calls] == ["clock"] * 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be used"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be used"),
        ({"json_schema": {"const": "a" * 2**16}}, "at most 65,536"),
        ({"json_schema": "{}"}, "must be a JSON object"),
        ({"regex": "(a"}, "cannot be used"),
        ({"regex": "a?" * 32000}, "32,000 groups and quantifiers"),
        ({"regex": "xyz" + "(a|)" * 3000}, "3,000 groups"),  # only a later step would meet them
        ({"json_schema": {"items": {"pattern": "a*" * 3000}}}, "3,000 groups"),
        ({"json_schema": {"patternProperties": {"a{0,2}" * 3000: {}}}}, "3,000 groups"),
        ({"grammar": "start: T\nT: " + "A " * 60 + "\nA: " + '"a"? ' * 60}, "3,600 groups"),
        ({"grammar": "start: T\nT: " + "/a|/ " * 1500 + '~"a" ' * 1500}, "3,000 groups"),
        ({"grammar": 'start: %json {"pattern": "' + "a\\u003f" * 3000 + '"}'}, "3,001 groups"),
        ({"grammar": "root ::= b\nb ::= " + "a " * 3000 + '\na ::= "a" | '}, "3,001 groups"),
        ({"grammar": "start: A\nA: B\nB: A"}, "made of itself"),
        ({"grammar": "root = ???"}, "neither Lark nor GBNF"),
        ({"regex": "a", "grammar": "b"}, "choose one"),
        ({"regex": "a.*", "stop": "b"}, "could cut the answer"),
    ],
)
def test_what_cannot_be_met_is_refused(speaking, keywords, message):
    with pytest.raises(kvpass.KVPassError, match=message):
        speaking(plain()).generate("a", **keywords)
