"""Hands the kernels the scans, and the convolutions with their activations."""

from functools import partial

from iree.compiler import ir

from kvpass.ir.builder import Builder, device_of
from kvpass.ir.graph import name_of, replace_op, users
from kvpass.ir.index_maps import MOVES
from kvpass.ir.pools import Pools
from kvpass.ir.recurrent import Convolution, read_recurrent
from kvpass.targets.kernels import abi
from kvpass.targets.kernels.abi import MAX_STATE_ROWS, Activation
from kvpass.targets.kernels.dispatch import KernelCalls
from kvpass.targets.kernels.matchers import match_activation


def _activations(op: ir.Operation) -> tuple[Activation, list[ir.Operation]]:
    """The activation that every user applies, to the result or to a slice of it, and those ops."""
    found = []
    for user in users(op.result):
        found += users(user.result) if name_of(user) in MOVES and device_of(user) == device_of(op) else [user]
    kinds = {match_activation(each.results[0])[0] if each.results else Activation.IDENTITY for each in found}
    kind = kinds.pop() if len(kinds) == 1 else Activation.IDENTITY
    return kind, [] if kind == Activation.IDENTITY else found


def offload_recurrent(op: ir.Operation, calls: KernelCalls, pools: Pools) -> bool:
    found, builder = read_recurrent(op), Builder(op)
    if found.slots is None or found.state.shape[-2] > MAX_STATE_ROWS:
        return False
    if isinstance(found, Convolution):
        activation, fused = _activations(op)
        call = partial(calls.call, builder, abi.CONVOLVE)
        result = pools.dispatch_on_state(builder, found, call, activation=activation)
        for each in fused:
            replace_op(each, each.operands[0])
    else:
        result = pools.dispatch_on_state(builder, found, partial(calls.call, builder, abi.SCAN))
    replace_op(op, result)
    return True
