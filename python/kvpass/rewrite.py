"""What a user's own pass is written with. docs/compiler.md describes each name."""

from kvpass.ir.attention import Attention, attention_ops, decoder_function
from kvpass.ir.builder import Builder
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import functions, literal, name_of, ops_in, produced_by, replace_op, users
from kvpass.ir.tensors import DYNAMIC, TensorType, type_of

__all__ = [
    "DYNAMIC",
    "Attention",
    "Builder",
    "RefusalError",
    "TensorType",
    "attention_ops",
    "decoder_function",
    "functions",
    "literal",
    "name_of",
    "ops_in",
    "produced_by",
    "replace_op",
    "type_of",
    "users",
]
