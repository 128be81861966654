"""In a process of its own, as it is about what has been imported."""

import subprocess
import sys

SCRIPT = """
import sys
import torch
from kvpass.frontend.importer import import_function
from kvpass.frontend.programs import export_program
from kvpass.frontend.stored_weights import StoredWeights
from kvpass.ir.pass_manager import mlir_context

class Scaled(torch.nn.Module):
    dtype = torch.float32

    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("scale", torch.tensor([1.5, 2.0], dtype=dtype), persistent=False)

    def forward(self, x):
        return x * self.scale

def imported(model):
    with mlir_context():
        program = export_program(model, (torch.ones(2),))
        return str(import_function(program, StoredWeights(model, "checkpoint"), "scaled"))

imported(Scaled(torch.float32))
assert "ml_dtypes" not in sys.modules
assert "C03F0040" in imported(Scaled(torch.bfloat16))

from torch_mlir.extras import fx_importer
assert torch.bfloat16 in fx_importer.TORCH_DTYPE_TO_NPY_TYPE
"""


def test_ml_dtypes_is_imported_only_for_a_literal_that_needs_it():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
