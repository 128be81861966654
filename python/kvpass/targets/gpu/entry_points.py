"""The entry points that run a GPU module's decoder. The host reads none of their arguments."""

from iree.compiler import ir

from kvpass.artifact.manifest import Interface
from kvpass.targets.gpu.architectures import Gpu
from kvpass.targets.gpu.executable import define_kernels
from kvpass.targets.kernels.dispatch import Binding, Entry


def define_step_kernels(module: ir.Operation, interface: Interface, gpu: Gpu) -> None:
    per_token, per_row = Binding(8, per=0), Binding(8, per=1)
    lists = {"slots": per_token, "indices": per_token, "positions": per_token, "rows": per_row}
    lists |= {"safe_slots": per_token, "safe_positions": per_token, "safe_rows": per_row, "flaw": Binding(4)}
    limits = {
        "tokens": interface.vocab_size,
        "slots": interface.max_sequences,
        "indices": interface.context,
        "positions": interface.context + interface.largest_shift,
    }
    row = {"logits": Binding(4 * interface.logit_count, per=0), "token": per_token}
    entries = [
        Entry("screen", "screen", lists, limits, sizes=2),
        Entry("screen_with_tokens", "screen", {"tokens": per_token} | lists, limits, sizes=2),
        Entry("greedy", "greedy", row, {"count": interface.logit_count}),
    ]
    define_kernels(module, "steps", entries, gpu)
