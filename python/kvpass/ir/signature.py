"""Function arguments, found by what they mean and not by where they stand."""

from iree.compiler import ir

from kvpass.ir.builder import from_attribute, to_attribute
from kvpass.ir.graph import block_of, terminator
from kvpass.ir.tensors import DYNAMIC, TensorType

# The two functions that the frontend makes: token ids to embeddings, and embeddings to logits.
EMBEDDER = "embedder"
DECODER = "decoder"

ROLE = "kvpass.role"
PER_TOKEN = TensorType((DYNAMIC,), "si64")


def roles(function: ir.Operation) -> list[str | None]:
    if "arg_attrs" not in function.attributes:
        return [None] * len(block_of(function).arguments)
    listed = function.attributes["arg_attrs"]
    return [from_attribute(attributes[ROLE]) if ROLE in attributes else None for attributes in listed]


def find_argument(function: ir.Operation, role: str) -> ir.Value | None:
    present = roles(function)
    return block_of(function).arguments[present.index(role)] if role in present else None


def ensure_argument(function: ir.Operation, role: str) -> ir.Value:
    """The argument with this role; a list of integers is appended if there is none."""
    found = find_argument(function, role)
    if found is None:
        present = roles(function)
        found = block_of(function).add_argument(PER_TOKEN.as_torch(), function.location)
        update_signature(function, [*present, role])
    return found


def update_signature(function: ir.Operation, argument_roles: list[str | None]) -> None:
    """Makes the function's type follow its block."""
    inputs = [argument.type for argument in block_of(function).arguments]
    results = [result.type for result in terminator(function).operands]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
    function.attributes["arg_attrs"] = to_attribute([{ROLE: role} if role else {} for role in argument_roles])
