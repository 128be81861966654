"""One thread's arithmetic and control flow, written as Python and built as MLIR at the insertion point."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, math, scf

_OPERATIONS = {  # for integers, which are unsigned, and for floats
    "add": (arith.addi, arith.addf),
    "sub": (arith.subi, arith.subf),
    "mul": (arith.muli, arith.mulf),
    "div": (arith.divui, arith.divf),
    "mod": (arith.remui, None),
    "and": (arith.andi, None),
    "or": (arith.ori, None),
    "left": (arith.shli, None),
    "right": (arith.shrui, None),
    "min": (arith.minui, arith.minimumf),
    "max": (arith.maxui, arith.maximumf),
}
_COMPARISONS = {
    "<": (arith.CmpIPredicate.ult, arith.CmpFPredicate.OLT),
    "==": (arith.CmpIPredicate.eq, arith.CmpFPredicate.OEQ),
}


def mlir_type(name: str) -> ir.Type:
    return ir.Type.parse(name)


def scalar(value: Any) -> "Scalar":
    """A Python int becomes an i32, and a float an f32."""
    if isinstance(value, Scalar):
        return value
    if isinstance(value, float):
        return Scalar(arith.constant(mlir_type("f32"), value))
    return Scalar(arith.constant(mlir_type("i32"), int(value) - (2**32 if value >= 2**31 else 0)))


def _binary(name: str, left: Any, right: Any) -> "Scalar":
    left, right = scalar(left), scalar(right)
    if name in _COMPARISONS:
        compare = arith.cmpf if left.is_float else arith.cmpi
        return Scalar(compare(_COMPARISONS[name][left.is_float], left.value, right.value))
    return Scalar(_OPERATIONS[name][left.is_float](left.value, right.value))


def _operator(name: str, *, reflected: bool = False) -> Callable[["Scalar", Any], "Scalar"]:
    return lambda own, other: _binary(name, other, own) if reflected else _binary(name, own, other)


class Scalar:
    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.is_float = isinstance(value.type, ir.FloatType)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__ = __floordiv__ = _operator("div")
    __rtruediv__ = _operator("div", reflected=True)
    __mod__, __and__, __or__ = _operator("mod"), _operator("and"), _operator("or")
    __lshift__, __rshift__ = _operator("left"), _operator("right")
    __lt__, __gt__ = _operator("<"), _operator("<", reflected=True)
    equals, at_most, at_least = _operator("=="), _operator("min"), _operator("max")

    def __bool__(self) -> bool:
        raise TypeError("a thread's value is not known while its kernel is built; use `if_then` or `select`")

    def select(self, yes: Any, no: Any) -> "Scalar":
        return Scalar(arith.select(self.value, scalar(yes).value, scalar(no).value))

    def cast(self, operation: Callable[..., ir.Value], to: str) -> "Scalar":
        return Scalar(operation(mlir_type(to), self.value))

    def to_float(self) -> "Scalar":
        return self.cast(arith.uitofp, "f32")

    def to_integer(self) -> "Scalar":
        return self.cast(arith.fptoui, "i32")

    def bits_as(self, name: str) -> "Scalar":
        return self.cast(arith.bitcast, name)

    def as_index(self) -> ir.Value:
        is_index = isinstance(self.value.type, ir.IndexType)
        return self.value if is_index else self.cast(arith.index_castui, "index").value

    def apply(self, function: str) -> "Scalar":
        return Scalar(getattr(math, function)(self.value))


def for_loop(
    start: Any, stop: Any, step: int, state: Sequence[Any], body: Callable[..., Sequence[Scalar]]
) -> list[Scalar]:
    """for at in range(start, stop, step): state = body(at, *state)"""
    loop = scf.ForOp(
        *(scalar(each).value for each in (start, stop, step)), [scalar(each).value for each in state]
    )
    with ir.InsertionPoint(loop.body):
        scf.yield_([each.value for each in body(*map(Scalar, loop.body.arguments))])
    return [Scalar(each) for each in loop.results]


def sum_over(start: Any, stop: Any, step: int, term: Callable[[Scalar], Scalar]) -> Scalar:
    return for_loop(start, stop, step, [0.0], lambda at, so_far: [so_far + term(at)])[0]


@contextmanager
def for_range(start: Any, stop: Any, step: int) -> Iterator[Scalar]:
    loop = scf.ForOp(*(scalar(each).value for each in (start, stop, step)))
    with ir.InsertionPoint(loop.body):
        yield Scalar(loop.induction_variable)
        scf.yield_([])


@contextmanager
def if_then(condition: Scalar) -> Iterator[None]:
    with ir.InsertionPoint(scf.IfOp(condition.value).then_block):
        yield
        scf.yield_([])
