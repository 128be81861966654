// Floating-point arithmetic. The `.approx` functions are as exact as the C library's.
#include <cmath>

#include "lanewise.h"

namespace {

// 16-bit arithmetic is done in f32, and then rounded. `Same` only repeats T for each input.
template <class T, class> using Same = T;

template <class T, class F, class... Inputs> Action on_scalars(Statement& s) {
  using Wide = std::conditional_t<sizeof(T) == 8, double, float>;
  return lanewise(s, [](Same<T, Inputs>... x) { return T(F{}(Wide(x)...)); });
}

template <class T, class F, class... Inputs> Action on_pairs(Statement& s) {
  return lanewise(s, [](Same<Pair<T>, Inputs>... x) { return Pair<T>{F{}(float(x.low)...), F{}(float(x.high)...)}; });
}

template <class F, class... Inputs> Action on_any_float(Statement& s) {
  if (s.type() == Type::F16X2) return on_pairs<Half, F, Inputs...>(s);
  if (s.type() == Type::BF16X2) return on_pairs<BFloat, F, Inputs...>(s);
  return with_float(s.type(), [&]<class T>(T) { return on_scalars<T, F, Inputs...>(s); });
}

template <class F> Action unary(Statement& s, F) { return on_any_float<F, void>(s); }
template <class F> Action binary(Statement& s, F) { return on_any_float<F, void, void>(s); }
template <class F> Action ternary(Statement& s, F) { return on_any_float<F, void, void, void>(s); }

Action decode_function(Statement& s) {
  if (s.is("div")) return lanewise(s, [](float a, float b) { return a / b; });
  if (s.is("rcp")) return lanewise(s, [](float a) { return 1 / a; });
  if (s.is("sqrt")) return lanewise(s, [](float a) { return std::sqrt(a); });
  if (s.is("rsqrt")) return lanewise(s, [](float a) { return 1 / std::sqrt(a); });
  if (s.is("ex2")) return lanewise(s, [](float a) { return std::exp2(a); });
  if (s.is("lg2")) return lanewise(s, [](float a) { return std::log2(a); });
  if (s.is("sin")) return lanewise(s, [](float a) { return std::sin(a); });
  if (s.is("cos")) return lanewise(s, [](float a) { return std::cos(a); });
  if (s.is("tanh")) return lanewise(s, [](float a) { return std::tanh(a); });
  if (s.is("copysign")) return lanewise(s, [](float sign, float a) { return std::copysign(a, sign); });
  if (s.is("min") && s.take("NaN")) return lanewise(s, [](float a, float b) { return a < b || a != a ? a : b; });
  if (s.is("max") && s.take("NaN")) return lanewise(s, [](float a, float b) { return a > b || a != a ? a : b; });
  return nullptr;
}

Action decode_arithmetic(Statement& s) {
  if (Action function = s.type() == Type::F32 ? decode_function(s) : nullptr)
    return s.take_one_of({"approx", "full"}), function;
  if (s.is("add")) return binary(s, [](auto a, auto b) { return a + b; });
  if (s.is("sub")) return binary(s, [](auto a, auto b) { return a - b; });
  if (s.is("mul")) return binary(s, [](auto a, auto b) { return a * b; });
  if (s.is("fma") || s.is("mad")) return ternary(s, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  if (s.is("min")) return binary(s, [](auto a, auto b) { return a < b || b != b ? a : b; });
  if (s.is("max")) return binary(s, [](auto a, auto b) { return a > b || b != b ? a : b; });
  if (s.is("neg")) return unary(s, [](auto a) { return -a; });
  if (s.is("abs")) return unary(s, [](auto a) { return std::abs(a); });
  if (s.is("div") && s.type() == Type::F64) return lanewise(s, [](double a, double b) { return a / b; });
  return nullptr;
}

}  // namespace

Action decode_float(Statement& s) {
  return is_float(s.type()) ? with_float_modifiers(s, s.type(), decode_arithmetic(s)) : nullptr;
}
