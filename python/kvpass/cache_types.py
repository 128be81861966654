"""Keys and values as each type of cache stores them, and the loss that each may cause."""

import numpy as np

# numpy has no bf16, so that is held as its bits. An int8 row ends with the bytes of its scales.
STORAGE: dict[str, np.dtype] = {
    "f16": np.dtype("f2"),
    "bf16": np.dtype("u2"),
    "f32": np.dtype("f4"),
    "int8": np.dtype("i1"),
}
KL_BOUNDS = {"f16": 1e-4, "bf16": 5e-4, "int8": 2e-3}
# The least magnitude that a float type cannot hold. It is stored as NaN, which reaches the logits.
OVERFLOWS = {"f16": 65520.0, "bf16": float.fromhex("0x1.ffp127"), "f32": float("inf")}
SCALED_COLUMNS = 32

AUTO = "auto"
# Under these values of `--kv-dtype`, a layer gets the first type that is accurate enough for it.
WIDER_TYPES = {AUTO: ("f16", "f32"), "int8": ("int8", "f16", "f32")}


def narrowest_type(kv_dtype: str) -> str:
    """What `--kv-dtype` gives the layers that need no wider type."""
    return "f16" if kv_dtype == AUTO else kv_dtype


def _from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _to_int8(rows: np.ndarray) -> np.ndarray:
    width = rows.shape[-1]
    absmax = np.maximum.reduceat(np.abs(rows), range(0, width, SCALED_COLUMNS), -1)
    exact = (absmax / np.float32(127)).view(np.uint32)
    scales = ((exact + 0xFFFF) >> 16).astype("<u2", order="C")  # to bf16, rounded up
    steps = _from_bf16(scales).repeat(SCALED_COLUMNS, -1)[..., :width]
    codes = np.rint(rows / np.maximum(steps, np.float32(1e-37))).astype(np.int8)
    return np.concatenate([codes, scales.view(np.int8)], -1)


def _from_int8(stored: np.ndarray) -> np.ndarray:
    width = stored.shape[-1] - 2 * -(-stored.shape[-1] // (SCALED_COLUMNS + 2))
    scales = _from_bf16(np.ascontiguousarray(stored[..., width:]).view("<u2"))
    return np.asarray(stored[..., :width] * scales.repeat(SCALED_COLUMNS, -1)[..., :width])


@np.errstate(all="ignore")
def encode(rows: np.ndarray, dtype: str) -> np.ndarray:
    """From f32 `[..., width]`."""
    if dtype == "int8":
        return _to_int8(rows)
    if dtype == "bf16":
        bits = rows.view(np.uint32)
        return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)
    return rows.astype(STORAGE[dtype])


@np.errstate(all="ignore")
def decode(stored: np.ndarray) -> np.ndarray:
    """To f32, from any of the types."""
    if stored.dtype == STORAGE["int8"]:
        return _from_int8(stored)
    return _from_bf16(stored) if stored.dtype == STORAGE["bf16"] else stored.astype(np.float32)
