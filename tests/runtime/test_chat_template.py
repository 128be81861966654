import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import kvpass
from kvpass.artifact.chat_template import render_chat

MESSAGES = [{"role": "system", "content": "Be <brief>."}, {"role": "user", "content": "{{ 日本 }} 'a'\n"}]


@pytest.mark.parametrize(
    "template",
    [
        "{% for each in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n"
        " {{ each.content }}\n{% endfor %}\n",
        "{{ messages | tojson }} {{ messages | tojson(true, 2) }} {{ messages | tojson(sort_keys=true) }}",
        "{% set seen = namespace(n=2) %}{% set seen.n = seen.n ** 3 * 2 %}{{ '-' * seen.n }}{{ dict(a=1) }}",
        "{% generation %}{{ bos_token }}{% endgeneration %}{{ add_generation_prompt }}{{ tools }}{{ no }}",
        "{{ strftime_now('%Y') }}{{ messages[1].content | trim }}",
    ],
)
def test_a_template_renders_as_in_transformers(template):
    expected = render_jinja_template(
        [MESSAGES], chat_template=template, add_generation_prompt=True, bos_token="<s>"
    )
    assert [render_chat(template, MESSAGES, {"bos_token": "<s>"})] == expected[0]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('two\nlines') }}", "two lines"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception.__globals__.sys }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ namespace(__html__=1) }}", "cannot hold"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "runs for more"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'a' * 10 ** 12 }}", "too large"),
        ("{% for a in range(9) %}{{ 'a' * 10 ** 6 }}{% endfor %}", "writes 9,000,000"),
    ],
)
def test_a_template_that_misbehaves(monkeypatch, template, message):
    monkeypatch.setattr("kvpass.artifact.chat_template.MAX_SECONDS", 0.2)
    with pytest.raises(kvpass.KVPassError, match=f"^the chat template failed .*{message}.*--raw skips it$"):
        render_chat(template, MESSAGES, {})
