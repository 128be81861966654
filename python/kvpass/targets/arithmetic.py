"""What the kernels round their inputs to, by what those inputs meet."""

from dataclasses import dataclass, replace


def field_for(codes: str) -> str:
    return "int4" if codes == "fp4" else codes


@dataclass(frozen=True)
class Arithmetic:
    floats: str = "f32"  # f32, f16 and bf16 weights: f32, int16 or bf16
    attention: str = "f32"  # cached keys and values: f32 or int16
    int8: str = "f32"  # int8 weights: f32, int16 or int8
    int4: str = "f32"  # int4 weights, and FP4 ones, whose codes are whole halves: likewise

    def for_codes(self, codes: str) -> str:
        return "f32" if codes == "fp8" else str(getattr(self, field_for(codes)))

    def without_int8(self) -> "Arithmetic":
        """Of a target's fastest. An instruction set that has an int16 product uses it for float weights."""
        wider = "int16" if self.floats == "int16" else "f32"
        return replace(self, **{kind: wider for kind in ("int8", "int4") if getattr(self, kind) == "int8"})
