"""The entry points that run a GPU module's decoder. The host reads none of their arguments."""

from typing import Any

from iree.compiler import ir

from kvpass.artifact.manifest_parts import Interface
from kvpass.ir.dispatch import Binding
from kvpass.ir.symbols import render
from kvpass.targets.kernels.dispatch import Entry
from kvpass.targets.portable_gpu.executable import define_kernel


def _define_step_kernels(module: ir.Operation, interface: Interface, converts_f16: bool) -> str:
    """Returns their text, which the entry points' text needs in order to parse."""
    per_token, per_row = Binding(8, per=0), Binding(8, per=1)
    lists = {
        "slots": per_token,
        "indices": per_token,
        "positions": per_token,
        "rows": per_row,
        "table": Binding(4),
    }
    lists |= {
        "safe_slots": per_token,
        "safe_positions": per_token,
        "safe_rows": per_row,
        "nan_if_invalid": Binding(4),
    }
    limits = {"tokens": interface.vocab_size, "largest_shift": interface.largest_shift}
    row = {"logits": Binding(4 * interface.logit_count, per=0), "token": per_token}
    entries = [
        Entry("validate_inputs", "validate_inputs", lists, limits, sizes=2),
        Entry(
            "validate_inputs_and_tokens", "validate_inputs", {"tokens": per_token} | lists, limits, sizes=2
        ),
        Entry("greedy", "greedy", row, {"count": interface.logit_count}),
    ]
    return "\n".join(
        define_kernel(module, each, converts_f16).get_asm(use_local_scope=True) for each in entries
    )


def decoder_calls(
    module: ir.Operation, interface: Interface, values: dict[str, Any], converts_f16: bool
) -> str:
    return render(__package__, "forward.mlir.j2", **values) + _define_step_kernels(
        module, interface, converts_f16
    )
