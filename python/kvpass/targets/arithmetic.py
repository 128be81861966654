"""The types that the kernels round activations to, for each kind of weight and for the cache."""

from dataclasses import dataclass, replace


def field_for(codes: str) -> str:
    return "int4" if codes == "fp4" else codes


@dataclass(frozen=True)
class Arithmetic:
    floats: str = "f32"  # f32, f16 and bf16 weights: f32, int16 or bf16
    attention: str = "f32"  # cached keys and values: f32 or int16
    int8: str = "f32"  # int8 weights: f32, int16 or int8
    int4: str = "f32"  # int4 weights, and FP4 ones, whose values are multiples of 0.5: likewise

    def for_codes(self, codes: str) -> str:
        return "f32" if codes == "fp8" else str(getattr(self, field_for(codes)))

    def without_int8(self) -> "Arithmetic":
        """The next wider choice. A target has an int16 product only if its fastest for floats is that."""
        wider = "int16" if self.floats == "int16" else "f32"
        return replace(self, **{kind: wider for kind in ("int8", "int4") if getattr(self, kind) == "int8"})
