"""Reasoning and tool calls, from tiny models scripted in the formats of Qwen, Gemma 4 and gpt-oss."""

import json

import pytest

from support.chat_formats import ARGUMENTS, CLOCK, FORMATS, WEATHER, qwen
from support.serving import HELLO, NAME


def both_ways(server, messages=HELLO, **keywords):
    """The reasoning, the content, the calls and the finish, which must be the same in a stream."""

    def parts(choice):
        message, calls = choice.message, choice.message.tool_calls or []
        assert len({each.id for each in calls}) == len(calls)
        made = [(each.function.name, json.loads(each.function.arguments)) for each in calls]
        return getattr(message, "reasoning_content", ""), message.content or "", made, choice.finish_reason

    with server.client.chat.completions.stream(model=NAME, messages=messages, **keywords) as stream:
        stream.until_done()
        streamed = parts(stream.current_completion_snapshot.choices[0])
    assert parts(server.chat(messages, **keywords).choices[0]) == streamed
    return streamed


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_and_its_result(speaking, serving, script, name):
    form, tools = FORMATS[name], [WEATHER, CLOCK]
    server = serving(speaking(tokenizer := form.tokenizer()))
    script(ids := tokenizer(form.thought + form.call)["input_ids"])
    assert both_ways(server, tools=tools) == ("Hm.", "", [("get-weather", ARGUMENTS)], "tool_calls")
    message = server.chat(tools=tools).choices[0].message

    _, content, calls, finish = both_ways(server, tools=tools, max_tokens=len(ids) - 8)
    assert "Troms" in content and (calls, finish) == ([], "length")  # half a call is none
    assert not server.chat(tools=tools, tool_choice="none", max_tokens=len(ids)).choices[0].message.tool_calls

    script(tokenizer(form.thought + form.content.format("Rain, to be sure."))["input_ids"])
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Wet."}
    messages = [*HELLO, message.to_dict(), result]
    assert both_ways(server, messages, tools=tools) == ("Hm.", "Rain, to be sure.", [], "stop")
    call = {"function": {"name": "get-weather", "arguments": ARGUMENTS}}
    as_written = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    expected = tokenizer.apply_chat_template(as_written, tools=tools, add_generation_prompt=True)["input_ids"]
    # The prefix cache shows that the ids are the same.
    assert server.complete(expected).usage.prompt_tokens_details.cached_tokens == len(expected) - 1


CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "keywords", "content", "count"),
    [
        (f"Let me see.\n\n{CALL}\n{CALL}\n", {}, "Let me see.", 2),
        (f"{CALL}\n{CALL}", {"parallel_tool_calls": False}, "", 1),
        ("<tool_call>{oops}</tool_call> Sorry.", {}, "<tool_call>{oops}</tool_call> Sorry.", 0),
        ("<tool_call>[1]</tool_call>", {}, "<tool_call>[1]</tool_call>", 0),
    ],
)
def test_several_calls_and_malformed_ones(speaking, serving, script, text, keywords, content, count):
    server = serving(speaking(tokenizer := qwen()))
    script(tokenizer(f"{text}<|im_end|>")["input_ids"])
    assert both_ways(server, tools=[CLOCK], **keywords)[1:3] == (content, [("clock", {})] * count)


@pytest.mark.parametrize("hint", ["", "{{ reasoning_effort }}"])
def test_thinking_is_turned_off_by_the_template(speaking, serving, hint):
    server = serving(speaking(qwen(hint)))
    requests = [{}, {"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
    usual, *others = [server.chat(max_tokens=1, extra_body=each).usage.prompt_tokens for each in requests]
    assert others == [usual + 6] * 2
