"""Adds a list of the tokens whose results are wanted, and computes nothing more for the others.

%a = <the last attention>            %a = <the last attention>
return head(mlp(%a))           =>    return head(mlp(index_select %a, %rows))

The last attention is the last that writes a cache: layers that only read one run on the rows alone.
"""

import logging
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from kvpass.ir.attention import ATTENTION, cache_owners, decoder_function
from kvpass.ir.builder import Builder
from kvpass.ir.devices import device_count
from kvpass.ir.diagnostics import RefusalError
from kvpass.ir.graph import ancestors, erase_dead_ops, literal, name_of, ops_in, produced_by, producer
from kvpass.ir.index_maps import MOVES
from kvpass.ir.recurrent import RECURRENT
from kvpass.ir.signature import ensure_argument, find_argument
from kvpass.ir.tensors import DYNAMIC, carries_tokens, shape_of, type_of
from kvpass.passes.analysis.token_locality import check_token_locality

log = logging.getLogger(__name__)


def _is_token_count(value: ir.Value) -> bool:
    size = produced_by(value, "aten.size.int")
    return size is not None and shape_of(size.operands[0])[literal(size.operands[1])] == DYNAMIC


@dataclass(frozen=True)
class InjectRows:
    name: ClassVar[str] = "inject-rows"

    def run(self, module: ir.Operation) -> None:
        function = decoder_function(module)
        if find_argument(function, "rows") is not None:
            return
        if device_count(module) > 1:
            raise RefusalError(function, "the module is already sharded; run inject-rows before `shard`")
        check_token_locality(function)
        rows = ensure_argument(function, "rows")
        stateful = [*cache_owners(module), *ops_in(function, *RECURRENT)]
        for_all_tokens = set(ancestors(op.results[0] for op in stateful))
        selected: dict[ir.Value, ir.Value] = {}
        for op in ops_in(function):
            if op in for_all_tokens:
                continue
            if name_of(op) in MOVES and producer(op.operands[0]) in for_all_tokens:
                for_all_tokens.add(op)  # selecting after it keeps the rows contiguous
                continue
            for position, operand in enumerate(op.operands):
                source = producer(operand)
                if source is not None and source not in for_all_tokens:
                    continue
                if name_of(op) == ATTENTION and position in (1, 2):  # keys and values keep every token
                    continue
                if carries_tokens(operand):
                    if operand not in selected:
                        axis = shape_of(operand).index(DYNAMIC)
                        selected[operand] = Builder(op).aten(
                            "index_select", type_of(operand), operand, axis, rows
                        )
                    op.operands[position] = selected[operand]
                elif _is_token_count(operand):
                    count = [rows, Builder(op).value(0)]
                    op.operands[position] = (
                        Builder(op).create("torch.aten.size.int", [operand.type], count).result
                    )
        erase_dead_ops(function)
        log.debug("%s: %d values are cut down to the wanted rows", self.name, len(selected))
