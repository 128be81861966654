"""The ops that mix tokens through a state of fixed size.

`kvpass.causal_conv` is a short convolution of each channel. In the two scans, each head has a matrix S:

    kvpass.delta_rule          S = decay S;  S += key (beta (value - key S));  result = query S
    kvpass.state_space_scan    S = decay S;  S += key (beta value);            result = query S

Without `indices` and `slots`, the tokens are one whole sequence. With them, the state is kept between calls.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from kvpass.cache_spec import StateSpec, numbers_in, runs_of
from kvpass.ir.builder import Builder, from_attribute
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import functions, literal, name_of, ops_in, replace_op
from kvpass.ir.tensors import DYNAMIC, TensorType, is_tensor, shape_of, type_of

CAUSAL_CONV = "kvpass.causal_conv"
DELTA_RULE = "kvpass.delta_rule"
STATE_SPACE_SCAN = "kvpass.state_space_scan"
SCANS = (DELTA_RULE, STATE_SPACE_SCAN)
RECURRENT = (CAUSAL_CONV, *SCANS)


@dataclass(frozen=True, kw_only=True)
class Recurrent(ABC):
    layer: int | None = None  # among the model's recurrent ops
    held: tuple[int, ...] = ()  # the model's own numbers of its channels or heads, if it has only some
    indices: ir.Value | None = None  # [tokens]: each token's place in its sequence
    slots: ir.Value | None = None  # [tokens]: which page table is each token's

    @property
    @abstractmethod
    def tensors(self) -> dict[str, ir.Value | None]:
        """Its own operands, under the kernels' names."""

    @property
    @abstractmethod
    def constants(self) -> dict[str, int]:
        """Its sizes, under the kernels' names."""

    @property
    @abstractmethod
    def result_type(self) -> TensorType: ...

    @property
    @abstractmethod
    def state(self) -> StateSpec: ...

    @abstractmethod
    def malformation(self) -> str | None:
        """Why the op is malformed, if it is."""

    @abstractmethod
    def build(self, builder: Builder) -> ir.Value: ...

    @property
    def numbers(self) -> tuple[int, ...]:
        """The indices that its channels or heads have in the unsharded model."""
        return self.held or tuple(range(self.result_type.shape[2]))

    def replace(self, op: ir.Operation) -> None:
        replace_op(op, self.build(Builder(op)))

    def _build(self, builder: Builder, name: str, operands: list[Any], **attributes: Any) -> ir.Value:
        lists = [] if self.slots is None else [self.indices, self.slots]
        attributes |= {"layer": self.layer, "held": runs_of(self.held) or None}
        return builder.custom(
            name, [self.result_type], [*map(builder.value, operands), *lists], **attributes
        ).result


@dataclass(frozen=True)
class Convolution(Recurrent):
    input: ir.Value  # [1, tokens, channels]
    weight: ir.Value  # [taps, channels]; the last tap is the token's own
    bias: ir.Value | None
    dilation: int

    @property
    def tensors(self) -> dict[str, ir.Value | None]:
        return {"input": self.input, "weight": self.weight, "bias": self.bias}

    @property
    def constants(self) -> dict[str, int]:
        return {
            "channels": shape_of(self.input)[2],
            "taps": shape_of(self.weight)[0],
            "dilation": self.dilation,
        }

    @property
    def result_type(self) -> TensorType:
        return type_of(self.input)

    @property
    def state(self) -> StateSpec:
        taps, channels = shape_of(self.weight)
        return StateSpec([(taps - 1) * self.dilation, channels], 1, runs_of(self.numbers))

    def malformation(self) -> str | None:
        taps, channels = shape_of(self.weight)
        if type_of(self.input) != TensorType((1, DYNAMIC, channels)):
            return "its input must be f32 of [1, ?, channels]"
        if taps < 2 or self.dilation < 1 or (self.bias is not None and shape_of(self.bias) != (channels,)):
            return "it needs two taps or more, a positive dilation, and one bias for each channel"
        return None

    def build(self, builder: Builder) -> ir.Value:
        return self._build(builder, CAUSAL_CONV, [self.input, self.weight, self.bias, self.dilation])


@dataclass(frozen=True)
class Scan(Recurrent):
    query: ir.Value  # [1, tokens, key heads, key width], as the key is
    key: ir.Value
    value: ir.Value  # [1, tokens, heads, value width]
    decay: ir.Value  # [1, tokens, heads, 1 or key width]: a factor, for the whole matrix or for each row
    beta: ir.Value  # [1, tokens, heads]
    is_delta: bool
    group: int  # in the whole model, this many consecutive heads share a key head

    @property
    def tensors(self) -> dict[str, ir.Value | None]:
        return {name: getattr(self, name) for name in ("query", "key", "value", "decay", "beta")}

    @property
    def constants(self) -> dict[str, int]:
        sizes = [*shape_of(self.key)[2:], *shape_of(self.value)[2:], shape_of(self.decay)[3]]
        named = dict(
            zip(("key_heads", "key_width", "heads", "value_width", "decay_width"), sizes, strict=True)
        )
        return named | {
            "group": self.group,
            "group_start": self.numbers[0] % self.group,
            "is_delta": self.is_delta,
        }

    @property
    def result_type(self) -> TensorType:
        return type_of(self.value)

    @property
    def state(self) -> StateSpec:
        _, _, heads, width = shape_of(self.value)
        return StateSpec([heads, shape_of(self.key)[3], width], 0, runs_of(self.numbers))

    def malformation(self) -> str | None:
        (_, _, heads, width), key_width = shape_of(self.value), shape_of(self.key)[3]
        keys = (self.numbers[-1] // self.group - self.numbers[0] // self.group + 1, key_width)
        decays = (heads, 1 if shape_of(self.decay)[-1] == 1 else key_width)
        expected = [
            TensorType((1, DYNAMIC, *each)) for each in (keys, keys, (heads, width), decays, (heads,))
        ]
        if list(map(type_of, self.tensors.values())) != expected or len(runs_of(self.numbers)) > 1:
            return "its operands must be f32 of [1, ?, heads, ...], whose heads agree"
        return None

    def build(self, builder: Builder) -> ir.Value:
        name = DELTA_RULE if self.is_delta else STATE_SPACE_SCAN
        return self._build(
            builder, name, list(self.tensors.values()), group=self.group if self.held else None
        )


def read_recurrent(op: ir.Operation) -> Recurrent:
    def get(name: str, default: Any = None) -> Any:
        return from_attribute(op.attributes[name]) if name in op.attributes else default

    name, operands = name_of(op), list(op.operands)
    try:
        found: Recurrent
        if name == CAUSAL_CONV:
            rows, weight, bias, dilation, *lists = operands
            found = Convolution(rows, weight, bias if is_tensor(bias) else None, literal(dilation))
        else:
            query, key, value, decay, beta, *lists = operands
            group = get("group", shape_of(value)[2] // shape_of(key)[2])
            found = Scan(query, key, value, decay, beta, name == DELTA_RULE, group)
        indices, slots = lists or (None, None)
        held = tuple(numbers_in(get("held", ())))
        found = replace(found, layer=get("layer"), held=held, indices=indices, slots=slots)
        is_counted = len(found.numbers) == found.result_type.shape[2]
        malformation = found.malformation() if is_counted else "`held` must number all its channels or heads"
    except (TypeError, ValueError, IndexError, AssertionError, ZeroDivisionError) as error:
        malformation = str(error)
    if malformation:
        raise RefusalError(op, f"malformed {name}: {malformation}")
    return found


def recurrent_ops(module: ir.Operation) -> list[ir.Operation]:
    return [op for function in functions(module) for op in ops_in(function, *RECURRENT)]


def number_layers(module: ir.Operation) -> None:
    """Records each op's layer, so that its shards can be told from other layers'."""
    for layer, op in enumerate(recurrent_ops(module)):
        if (found := read_recurrent(op)).layer is None:
            replace(found, layer=layer).replace(op)
