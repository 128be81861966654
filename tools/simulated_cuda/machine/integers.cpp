// Integer arithmetic.
#include "lanewise.h"

namespace {

template <class T> T high_product(T a, T b) {
  using Wide = std::conditional_t<sizeof(T) == 8, unsigned __int128, u64>;
  return Wide(a) * Wide(b) >> sizeof(T) * 8;
}

// A card does not trap on a zero divisor, or on overflow.
template <class T> T quotient(T a, T b) { return !b ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-u64(a)) : a / b; }

Action decode_dot_product(Statement& s) {
  s.append_constant(is_signed(s.type(0))), s.append_constant(is_signed(s.type(1)));
  return lanewise(s, [](u32 a, u32 b, u32 sum, bool a_is_signed, bool b_is_signed) {
    for (int at = 0; at < 4; ++at, a >>= 8, b >>= 8) sum += (a_is_signed ? s8(a) : u8(a)) * (b_is_signed ? s8(b) : u8(b));
    return sum;
  });
}

}  // namespace

Action decode_integer(Statement& s) {
  if (!is_integer(s.type())) return nullptr;
  // The low bits of these depend on neither the width nor the sign.
  if (s.is("add")) return lanewise(s, [](u64 a, u64 b) { return a + b; });
  if (s.is("sub")) return lanewise(s, [](u64 a, u64 b) { return a - b; });
  if (s.is("neg")) return lanewise(s, [](u64 a) { return -a; });
  if (s.is("dp4a")) return decode_dot_product(s);
  if (s.is("mul")) s.append_constant(0);
  bool multiplies = s.is("mul") || s.is("mad");
  if (multiplies && s.take("lo")) return lanewise(s, [](u64 a, u64 b, u64 c) { return a * b + c; });
  return with_integer(s.type(), [&]<class T>(T) -> Action {
    if (multiplies && s.take("wide")) return lanewise(s, [](T a, T b, u64 c) { return u64(a) * u64(b) + c; });
    if (multiplies && s.take("hi")) return lanewise(s, [](T a, T b, u64 c) { return high_product(a, b) + c; });
    if (s.is("div")) return lanewise(s, [](T a, T b) { return quotient(a, b); });
    if (s.is("rem")) return lanewise(s, [](T a, T b) { return u64(a) - u64(quotient(a, b)) * u64(b); });
    if (s.is("min")) return lanewise(s, [](T a, T b) { return a < b ? a : b; });
    if (s.is("max")) return lanewise(s, [](T a, T b) { return a > b ? a : b; });
    if constexpr (std::is_signed_v<T>)
      if (s.is("abs")) return lanewise(s, [](T a) { return a < 0 ? -u64(a) : u64(a); });
    return nullptr;
  });
}
