"""The kernels around a call, which do on the device what a CPU module does on the host."""

from kvpass.ir.loops.scalars import Scalar, for_loop, for_range, if_then, sum_over
from kvpass.ir.pools import CONTEXT, PAGE_COUNTS, SLOTS
from kvpass.targets.portable_gpu.attention import LOWEST
from kvpass.targets.portable_gpu.workgroup import THREADS, Workgroup


def validate_inputs(workgroup: Workgroup) -> None:
    """If any input is out of range, replaces the lists by harmless ones, and makes the result a NaN."""
    constants, (tokens, rows) = workgroup.constants, workgroup.sizes
    table = workgroup.sized_buffer("table", "i32", PAGE_COUNTS)
    limits = {
        "slots": table[SLOTS],
        "indices": table[CONTEXT],
        "positions": table[CONTEXT] + constants.largest_shift,
    }
    limits |= {"tokens": constants.tokens} if workgroup.has("tokens") else {}

    def faults(name: str, count: Scalar, limit: Scalar | int) -> Scalar:
        return sum_over(
            workgroup.thread,
            count,
            THREADS,
            lambda at: (workgroup.load_i64(name, at) < limit).select(0.0, 1.0),
        )

    own = sum((faults(name, tokens, limit) for name, limit in limits.items()), faults("rows", rows, tokens))
    is_valid = workgroup.reduce(own) < 0.5
    for name, count, harmless in (("slots", tokens, 2**32 - 1), ("positions", tokens, 0), ("rows", rows, 0)):
        with for_range(workgroup.thread, count, THREADS) as at:
            workgroup.store_i64(f"safe_{name}", at, is_valid.select(workgroup.load_i64(name, at), harmless))
    with if_then(workgroup.thread.equals(0)):
        workgroup.buffer("nan_if_invalid", "i32")[0] = is_valid.select(0, 0x7FC00000)


def greedy(workgroup: Workgroup) -> None:
    """The first of a row's largest logits; -1 if that is not finite, or any is a NaN."""
    count, logits = workgroup.constants.count, workgroup.buffer("logits")
    row = workgroup.y * count

    def keep_larger(at: Scalar, own_max: Scalar, place: Scalar, faults: Scalar) -> list[Scalar]:
        logit = logits[row + at]
        bits, is_larger = logit.bits_as("i32"), logit > own_max
        fault = ((bits & 0x7FFFFFFF) < 0x7F800000).select(0.0, bits.equals(0xFF800000).select(0.0, 1.0))
        return [is_larger.select(logit, own_max), is_larger.select(at.to_float(), place), faults + fault]

    own_max, place, faults = for_loop(workgroup.thread, count, THREADS, [LOWEST, 0.0, 0.0], keep_larger)
    highest = workgroup.reduce(own_max, Scalar.at_least)
    best = workgroup.reduce(own_max.equals(highest).select(place, float(count - 1)), Scalar.at_most)
    is_finite = (workgroup.reduce(faults) < 0.5) & (highest > LOWEST)
    with if_then(workgroup.thread.equals(0)):
        workgroup.store_i64("token", workgroup.y, is_finite.select(best.to_integer(), 2**32 - 1))
