"""The marks of Qwen, Gemma 4 and gpt-oss, short templates in their forms, and what each model writes."""

from typing import NamedTuple

from support.texts import byte_tokenizer

WEATHER = {
    "type": "function",
    "function": {
        "name": "get-weather",
        "description": "Looks outside.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "maxLength": 12},
                "days": {"enum": [1, 2], "type": "integer"},
            },
            "required": ["city", "days"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ARGUMENTS = {"city": "  Tromsø <3", "days": 2}
_JSON = '{"city": "  Tromsø <3", "days": 2}'

PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
_QWEN = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} HINT<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"
)
_GEMMA = (
    "{% for tool in tools or [] %}<|tool>declaration:{{ tool.function | tojson }}<tool|>{% endfor %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}"
    "<|tool_call>call:{{ call.function.name }}{{ call.function.arguments | tojson }}<tool_call|>{% endfor %}"
    "<turn|>{% endfor %}{{ '<|turn>model\n' }}"
)
_HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% for call in m.tool_calls %}"
    " to=functions.{{ call.function.name }}<|channel|>commentary json<|message|>"
    "{{ call.function.arguments | tojson }}<|call|>{% else %}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{% endfor %}<|start|>assistant"
)


def plain(template=PLAIN):
    return byte_tokenizer("<|im_start|>", "<|im_end|>", chat_template=template, eos_token="<|im_end|>")


def qwen(hint=""):
    marks = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    template = _QWEN.replace("HINT", hint)
    return byte_tokenizer(
        "<|im_start|>", "<|im_end|>", ordinary=marks, chat_template=template, eos_token="<|im_end|>"
    )


def gemma():
    marks = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
    return byte_tokenizer(
        *marks, "<|tool>", "<tool|>", "<|tool_response>", chat_template=_GEMMA, eos_token="<turn|>"
    )


def harmony():
    marks = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
    return byte_tokenizer(*marks, chat_template=_HARMONY, eos_token="<|return|>")


class Format(NamedTuple):
    tokenizer: object
    thought: str  # "Hm."
    content: str  # with {} for its text, and its end
    call: str  # of WEATHER with ARGUMENTS, and its end


_ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
_FINAL = "<|channel|>final<|message|>{}<|return|>"
FORMATS = {
    "qwen": Format(
        qwen,
        "<think>\nHm.</think>\n\n",
        "{}<|im_end|>",
        f'<tool_call>\n{{"name": "get-weather", "arguments": {_JSON}}}\n</tool_call><|im_end|>',
    ),
    "qwen 3.5": Format(
        lambda: qwen("<function=example>"),
        "<think>\nHm.</think>\n\n",
        "{}<|im_end|>",
        "<tool_call>\n<function=get-weather>\n<parameter=city>\n  Tromsø <3\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>",
    ),
    "gemma 4": Format(
        gemma,
        "<|channel>thought\nHm.<channel|>",
        "{}<turn|>",
        '<|tool_call>call:get-weather{city:<|"|>  Tromsø <3<|"|>,days:2}<tool_call|><|tool_response>',
    ),
    "gpt-oss": Format(
        harmony,
        _ANALYSIS,
        _FINAL,
        f"<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{_JSON}<|call|>",
    ),
    "gpt-oss, with the function first": Format(
        harmony,
        _ANALYSIS,
        _FINAL,
        f" to=functions.get-weather<|channel|>commentary json<|message|>{_JSON}<|call|>",
    ),
}
