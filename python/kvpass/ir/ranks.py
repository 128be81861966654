"""The ops by which one rank's module exchanges data with the others'."""

from dataclasses import dataclass

from iree.compiler import ir

from kvpass.ir.builder import Builder
from kvpass.ir.graph import name_of
from kvpass.ir.tensors import TensorType, type_of

SEND_TO = "kvpass.send_to"
RECEIVE_FROM = "kvpass.receive_from"
# The sum over all ranks. One that sends nothing adds zeros.
SUM_RANKS = "kvpass.sum_ranks"
# Waits for the exchanges before it, and passes `sent` through. Without that, its result is undefined.
FINISH = "kvpass.finish"
EXCHANGES = (SEND_TO, RECEIVE_FROM, SUM_RANKS, FINISH)

RANK = "kvpass.rank"
# An exchange's first result holds no data. The next one takes it, so nothing can reorder or drop them.
DONE = TensorType((1,), "si32")


@dataclass(frozen=True)
class Exchange:
    name: str
    sized_like: ir.Value  # an argument that has the dynamic size of the data
    after: ir.Value
    sent: ir.Value | None = None
    received: TensorType | None = None
    peer: int | None = None

    def build(self, builder: Builder) -> ir.Operation:
        operands = [self.sized_like, self.after, *([] if self.sent is None else [self.sent])]
        results = [DONE, *([] if self.received is None else [self.received])]
        return builder.custom(self.name, results, operands, peer=self.peer)

    @staticmethod
    def read(op: ir.Operation) -> "Exchange":
        sized_like, after, *sent = op.operands
        received = type_of(op.results[1]) if len(op.results) > 1 else None
        peer = op.attributes["peer"].value if "peer" in op.attributes else None
        return Exchange(name_of(op), sized_like, after, sent[0] if sent else None, received, peer)
