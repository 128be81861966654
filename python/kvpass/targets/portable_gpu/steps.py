"""The kernels around a call, which do on the device what a CPU module does on the host."""

from kvpass.ir.loops.scalars import Scalar, each_of, fold, only_if, total
from kvpass.ir.pools import CONTEXT, PAGE_COUNTS, SLOTS
from kvpass.targets.portable_gpu.attention import LOWEST
from kvpass.targets.portable_gpu.workgroup import THREADS, Workgroup


def validate_inputs(group: Workgroup) -> None:
    """If any input is out of range, replaces the lists by harmless ones, and makes the result a NaN."""
    given, (tokens, rows) = group.constants, group.sizes
    table = group.sized_buffer("table", "i32", PAGE_COUNTS)
    limits = {
        "slots": table[SLOTS],
        "indices": table[CONTEXT],
        "positions": table[CONTEXT] + given.largest_shift,
    }
    limits |= {"tokens": given.tokens} if group.has("tokens") else {}

    def faults(name: str, count: Scalar, limit: Scalar | int) -> Scalar:
        return total(
            group.thread, count, THREADS, lambda at: (group.listed(name, at) < limit).select(0.0, 1.0)
        )

    own = sum((faults(name, tokens, limit) for name, limit in limits.items()), faults("rows", rows, tokens))
    is_valid = group.reduce(own) < 0.5
    for name, count, harmless in (("slots", tokens, 2**32 - 1), ("positions", tokens, 0), ("rows", rows, 0)):
        with each_of(group.thread, count, THREADS) as at:
            group.put_listed(f"safe_{name}", at, is_valid.select(group.listed(name, at), harmless))
    with only_if(group.thread.equals(0)):
        group.buffer("nan_if_invalid", "i32")[0] = is_valid.select(0, 0x7FC00000)


def greedy(group: Workgroup) -> None:
    """The first of a row's largest logits; -1 if that is not finite, or any is a NaN."""
    count, logits = group.constants.count, group.buffer("logits")
    row = group.y * count

    def keep_larger(at: Scalar, peak: Scalar, place: Scalar, faults: Scalar) -> list[Scalar]:
        logit = logits[row + at]
        bits, is_larger = logit.bits_as("i32"), logit > peak
        fault = ((bits & 0x7FFFFFFF) < 0x7F800000).select(0.0, bits.equals(0xFF800000).select(0.0, 1.0))
        return [is_larger.select(logit, peak), is_larger.select(at.to_float(), place), faults + fault]

    peak, place, faults = fold(group.thread, count, THREADS, [LOWEST, 0.0, 0.0], keep_larger)
    highest = group.reduce(peak, Scalar.at_least)
    best = group.reduce(peak.equals(highest).select(place, float(count - 1)), Scalar.at_most)
    is_finite = (group.reduce(faults) < 0.5) & (highest > LOWEST)
    with only_if(group.thread.equals(0)):
        group.put_listed("token", group.y, is_finite.select(best.to_integer(), 2**32 - 1))
