"""The ops by which the module of one rank meets the others'."""

from dataclasses import dataclass

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import name_of
from kvpass.ir.tensors import TensorType, type_of

SEND_TO = "kvpass.send_to"
RECEIVE_FROM = "kvpass.receive_from"
# The sum over all ranks. One that sends nothing adds zeros.
SUM_RANKS = "kvpass.sum_ranks"
# What it is sent, once the exchanges before it are over. If that is nothing, its result means nothing.
FINISH = "kvpass.finish"
EXCHANGES = (SEND_TO, RECEIVE_FROM, SUM_RANKS, FINISH)

RANK = "kvpass.rank"
# An exchange's first result holds no data. The next one takes it, so nothing can reorder or drop them.
DONE = TensorType((1,), "si32")


@dataclass(frozen=True)
class Exchange:
    name: str
    counted: ir.Value  # an argument whose dynamic size is that of what crosses
    after: ir.Value
    sent: ir.Value | None = None
    received: TensorType | None = None
    peer: int | None = None

    def build(self, builder: Builder) -> ir.Operation:
        operands = [self.counted, self.after, *([] if self.sent is None else [self.sent])]
        results = [DONE, *([] if self.received is None else [self.received])]
        return builder.custom(self.name, results, operands, peer=self.peer)

    @staticmethod
    def read(op: ir.Operation) -> "Exchange":
        counted, after, *sent = op.operands
        received = type_of(op.results[1]) if len(op.results) > 1 else None
        peer = op.attributes["peer"].value if "peer" in op.attributes else None
        return Exchange(name_of(op), counted, after, sent[0] if sent else None, received, peer)
