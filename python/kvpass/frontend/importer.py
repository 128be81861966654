"""Imports a trace with torch-mlir, into the current IREE context."""

import io
from typing import Any

import numpy as np
import torch
import torch_mlir.ir
from iree.compiler import ir
from torch_mlir.dialects import torch as torch_dialect

from kvpass.frontend.fx_importer import allow_literals_of, fx_importer
from kvpass.frontend.hf_model import refusing
from kvpass.frontend.programs import KEY_PREFIX
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.frontend.token_inputs import widen_embeddings
from kvpass.frontend.trace import ARGUMENT_ROLES
from kvpass.ir.builder import Builder, to_attribute
from kvpass.ir.diagnostics import unsupported
from kvpass.ir.graph import block_of, erase_dead_ops, functions, name_of, terminator, users
from kvpass.ir.parameters import PARAMETER
from kvpass.ir.signature import DECODER, EMBEDDER, update_signature


class _Hooks(fx_importer.FxImporterHooks):  # type: ignore[name-defined]
    """Saved tensors become named parameters; those that the model computes become readable literals."""

    def __init__(self, weights: StoredWeights) -> None:
        self._weights = weights

    def resolve_input(self, gni: Any, value: Any, info: Any) -> Any:
        key = self._weights.canonical_key(info.input_spec.target.removeprefix(KEY_PREFIX))
        if key is None:
            return self.resolve_literal(gni, value, info)
        names = {"name": PARAMETER, "key": key, **self._weights.description(key)}
        attributes = {name: torch_mlir.ir.StringAttr.get(text) for name, text in names.items()}
        return torch_mlir.ir.Operation.create("torch.operator", [info.ir_type], attributes=attributes).result

    def resolve_literal(self, gni: Any, literal: Any, info: Any) -> Any:
        if not isinstance(literal, torch.Tensor):
            return None
        if literal.dtype == torch.bfloat16 or literal.is_complex():
            allow_literals_of(literal.dtype)
            return None
        data = torch_mlir.ir.DenseElementsAttr.get(
            np.array(literal.detach().numpy(), order="C"), signless=False
        )
        result = gni._cc.tensor_to_vtensor_type(literal)
        return torch_mlir.ir.Operation.create(
            "torch.vtensor.literal", [result], attributes={"value": data}
        ).result


def _import(program: Any, weights: StoredWeights) -> bytes:
    context = torch_mlir.ir.Context()
    torch_dialect.register_dialect(context)
    # Its check of the context calls `logging.debug`, which gives the root logger a handler.
    importer = fx_importer.FxImporter(context=context, hooks=_Hooks(weights), config_check=False)
    with refusing("torch-mlir cannot import the model"):
        importer.import_program(program)
        importer.module.operation.verify()
    bytecode = io.BytesIO()
    importer.module.operation.write_bytecode(bytecode)
    return bytecode.getvalue()


def _keep_only(function: ir.Operation, name: str, result: int, kept_roles: tuple[str, ...]) -> None:
    """Cuts the traced function down to one of its results and some of its arguments."""
    end, block = terminator(function), block_of(function)
    Builder(end).create("func.return", [], [end.operands[result]])
    end.erase()
    erase_dead_ops(function)
    kept = block.arguments[ARGUMENT_ROLES.index(kept_roles[0])]
    for position, role in reversed(list(enumerate(ARGUMENT_ROLES))):
        if role in kept_roles:
            continue
        for user in users(block.arguments[position]):
            if name_of(user) != "aten.size.int":
                raise unsupported(user, f"{name_of(user)} of the {role} in the {name}")
            user.operands[0] = kept  # all arguments are [1, tokens, ...]
        block.erase_argument(position)
    function.attributes["sym_name"] = to_attribute(name)
    update_signature(function, list(kept_roles))


def import_function(program: Any, weights: StoredWeights, name: str) -> ir.Module:
    module = ir.Module.parse(_import(program, weights))
    functions(module.operation)[0].attributes["sym_name"] = to_attribute(name)
    return module


def import_text_model(program: Any, weights: StoredWeights) -> ir.Module:
    """As the two functions `embedder` and `decoder`."""
    module = ir.Module.parse(_import(program, weights))
    (decoder,) = functions(module.operation)
    arguments = dict(zip(ARGUMENT_ROLES, block_of(decoder).arguments, strict=True))
    widen_embeddings(decoder, arguments["embeddings"], arguments["tokens"])
    embedder = decoder.clone(ir.InsertionPoint(decoder)).operation
    _keep_only(embedder, EMBEDDER, 1, ("tokens",))
    _keep_only(decoder, DECODER, 0, ("embeddings", "positions"))
    return module
