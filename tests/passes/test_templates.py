"""The compiler's templates only lay out text: Python makes the decisions and does the arithmetic."""

from pathlib import Path

import pytest
from jinja2 import nodes

import kvpass
from kvpass.ir.symbols import _templates

PACKAGE = Path(kvpass.__file__).parent
# Values, loops over given lists, optional parts, and macros.
LAYING_OUT = (
    *(nodes.Output, nodes.TemplateData, nodes.Name, nodes.Getattr, nodes.Const, nodes.Tuple),
    *(nodes.For, nodes.If, nodes.Not, nodes.Macro, nodes.Call, nodes.FromImport),
)


def logic_in(text):
    found = _templates("kvpass.ir").parse(text).find_all(nodes.Node)
    return [
        f"{type(each).__name__} in line {each.lineno}"
        for each in found
        if not isinstance(each, LAYING_OUT) and not (isinstance(each, nodes.Filter) and each.name == "join")
    ]


def test_no_template_has_logic():
    found = {path: logic_in(path.read_text()) for path in PACKAGE.rglob("*.mlir.j2")}
    assert PACKAGE / "passes/templates/cached_attention.mlir.j2" in found
    assert {name: logic for name, logic in found.items() if logic} == {}


@pytest.mark.parametrize("text", ["{{ a + 1 }}", "{{% set a = b %}}", "{{ a if b }}", "{{ a | length }}"])
def test_logic_is_noticed(text):
    assert logic_in(text)
