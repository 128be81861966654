"""AWQ and GPTQ: `qweight`, `qzeros` and `scales`, each [inputs, outputs].

AWQ packs along the outputs. GPTQ packs its codes along the inputs, and its zeros along the outputs.
"""

from functools import partial

import torch

from kvpass.errors import KVPassError
from kvpass.quantisation.config import Quantisation, QuantisationConfig
from kvpass.quantisation.formats.parts import Tensors, checked_groups, require, scaled_matrix, signed_fields
from kvpass.quantisation.projections import class_names
from kvpass.quantisation.saved_names import SavedNames
from kvpass.quantisation.tensor import QuantisedTensor

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word has each of its eight columns


def _awq_fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    return signed_fields(words, bits).unflatten(-1, (-1, 8))[..., _AWQ_FIELDS].flatten(-2)


def _matrix(name: str, tensors: Tensors, quantisation: Quantisation, packing: str) -> QuantisedTensor:
    is_awq = packing == "awq"
    words, zeros, scales = (tensors.pop(f"{name}.{part}", None) for part in ("qweight", "qzeros", "scales"))
    require(zeros is not None and scales is not None, name, "it lacks its qzeros or scales")
    assert words is not None and zeros is not None and scales is not None
    require(all(each.dim() == 2 and each.numel() for each in (words, zeros, scales)), name, "it is no matrix")
    require(words.dtype == zeros.dtype == torch.int32, name, "it is not packed in int32")
    # Single modules may have other bits and groups than the config gives, so the shapes say.
    (groups, rows), bits = scales.shape, 32 * zeros.shape[1] / scales.shape[1]
    if bits not in ((4,) if is_awq else (4, 8)):
        raise KVPassError(f"{name} has {bits:g} bits a weight; kvpass reads 4, and in GPTQ also 8")
    bits = int(bits)
    depth = len(words) if is_awq else len(words) * 32 // bits
    fits = len(zeros) == groups and words.shape[1] == (rows * bits // 32 if is_awq else rows)
    require(fits, name, "the shapes of qweight, qzeros and scales disagree")

    group = quantisation.group or depth
    if (column_groups := tensors.pop(f"{name}.g_idx", None)) is not None:
        checked_groups(name, column_groups, depth, groups)
    else:
        require(not quantisation.is_reordered or groups == 1, name, "it lacks its g_idx")
        if -(-depth // group) != groups:
            require(depth % groups == 0, name, f"it has {groups} groups")
            group = depth // groups

    if packing == "gptq":
        # The first format stores each zero less one. A zero of 0 borrows from the next, as in GPTQModel.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    fields = partial(_awq_fields if is_awq else signed_fields, bits=bits)
    return scaled_matrix(
        name,
        (rows, depth),
        f"int{bits}",
        lambda: fields(words).T if is_awq else fields(words.T),
        scales.T,
        (1, group),
        lambda: fields(zeros).T,
        column_groups,
    )


def read_awq_gptq(tensors: Tensors, config: QuantisationConfig, names: SavedNames) -> None:
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        module, matrix = (
            names.module(f"{name}.weight"),
            _matrix(name, tensors, config.schemes[0], config.packing),
        )
        tensors[f"{name}.weight"] = matrix.T if "Conv1D" in class_names(module) else matrix
        # AutoGPTQ gives every layer a bias.
        if getattr(module, "bias", None) is None and not tensors.get(f"{name}.bias", torch.ones(1)).any():
            del tensors[f"{name}.bias"]
