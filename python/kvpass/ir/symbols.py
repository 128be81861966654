"""Module-level declarations: globals, and functions written as templates."""

from functools import cache
from typing import Any

import jinja2
from iree.compiler import ir

from kvpass.ir.builder import Builder, to_attribute
from kvpass.ir.devices import affinity
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import block_of, ops_in


@cache
def _templates(package: str) -> jinja2.Environment:
    # Jinja's own `{%` and `{#` are MLIR too.
    delimiters = ("{{%", "%}}", "{{", "}}", "{{#", "#}}")
    return jinja2.Environment(
        *delimiters,
        loader=jinja2.PackageLoader(package),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )


def render(package: str, name: str, /, **values: Any) -> str:
    """Fills in a file of the package's `templates/`. It only lays text out: callers decide and compute."""
    return _templates(package).get_template(name).render(**values)


def symbol_name(op: ir.Operation) -> str | None:
    return str(op.attributes["sym_name"].value) if "sym_name" in op.attributes else None


def find_function(module: ir.Operation, name: str) -> ir.Operation:
    for op in ops_in(module):
        if symbol_name(op) == name:
            return op
    raise RefusalError(module, f"found no function @{name}")


def append_symbols(module: ir.Operation, text: str) -> None:
    """Parses `text`, and moves its symbols into the module, except those that the module already has."""
    parsed = ir.Module.parse(text)
    present = {symbol_name(op) for op in ops_in(module)} - {None}
    for op in ops_in(parsed.operation):
        if symbol_name(op) not in present:
            block_of(module).append(op.detach_from_parent())


def declare_global(
    module: ir.Operation,
    name: str,
    initial_value: ir.Attribute,
    tensor: ir.Type,
    device: int | None,
) -> ir.Operation:
    named = {
        "sym_name": name,
        "sym_visibility": "private",
        "type": ir.TypeAttr.get(tensor),
        "initial_value": initial_value,
        "stream.affinity": affinity(device),
    }
    converted = {key: to_attribute(value) for key, value in named.items() if value is not None}
    point = ir.InsertionPoint.at_block_begin(block_of(module))
    return ir.Operation.create("util.global", attributes=converted, loc=module.location, ip=point).operation


def load_global(builder: Builder, declaration: ir.Operation) -> ir.Value:
    attributes = {"global": ir.FlatSymbolRefAttr.get(symbol_name(declaration))}
    return builder.create("util.global.load", [declaration.attributes["type"].value], [], attributes).result
