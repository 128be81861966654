// `cvt`.
#include <cmath>

#include "lanewise.h"

namespace {

template <class Decode> Action with_any_integer(Type type, Decode decode) {
  return type == Type::U8 ? decode(u8{}) : type == Type::S8 ? decode(s8{}) : with_integer(type, decode);
}

Action from_integer(Statement& s, Type to, Type from) {
  if (is_integer(to)) {  // the result is extended, as its register may be wider than its type
    s.append_constant(64 - 8 * bytes_of(to));
    return with_any_integer(from, [&]<class From>(From) {
      return is_signed(to) ? lanewise(s, [](From a, u64 spare) { return s64(u64(a) << spare) >> spare; })
                           : lanewise(s, [](From a, u64 spare) { return u64(a) << spare >> spare; });
    });
  }
  return with_float_modifiers(s, to, with_any_integer(from, [&]<class From>(From) {
    return with_float(to, [&]<class To>(To) { return lanewise(s, [](From a) { return To(a); }); });
  }));
}

// It saturates, and a NaN gives 0.
Action float_to_integer(Statement& s, Type to, Type from) {
  u64 highest = ~0ul >> (64 - 8 * bytes_of(to) + is_signed(to));
  s.append_constant(is_signed(to) ? ~highest : 0), s.append_constant(highest);
  s.take("sat");
  return with_float(from, [&]<class From>(From) {
    return lanewise(s, [](From a, s64 low, u64 high) -> u64 {
      double whole = std::rint(double(a));
      return whole != whole ? 0 : whole <= low ? low : whole >= high ? high : whole < 0 ? u64(s64(whole)) : u64(whole);
    });
  });
}

Action float_to_float(Statement& s, Type to, Type from) {
  if (from == Type::F32) {
    if (to == Type::F16X2) return lanewise(s, [](float high, float low) { return Pair<Half>{low, high}; });
    if (to == Type::BF16X2) return lanewise(s, [](float high, float low) { return Pair<BFloat>{low, high}; });
    if (to == Type::BF16 && s.take("rz")) return lanewise(s, [](u32 a) { return a >> 16; });
    if (to == Type::TF32 && s.take("rna"))
      return lanewise(s, [](u32 a) { return std::isfinite(from_register<float>(a)) ? (a + 0x1000) & ~0x1FFFu : a; });
  }
  bool rounds_to_whole = false;
  for (std::string_view each : s.modifiers) rounds_to_whole |= each.starts_with('r') && each.ends_with('i');
  return with_float(from, [&]<class From>(From) -> Action {
    if (rounds_to_whole) return to == from ? lanewise(s, [](From a) { return From(std::rint(+a)); }) : nullptr;
    return with_float(to, [&]<class To>(To) { return lanewise(s, [](From a) { return To(+a); }); });
  });
}

}  // namespace

Action decode_conversion(Statement& s) {
  if (!s.is("cvt") || s.types.size() != 2) return nullptr;
  Type to = s.type(0), from = s.type(1);
  if (is_integer(from)) return from_integer(s, to, from);
  return with_float_modifiers(s, to, is_integer(to) ? float_to_integer(s, to, from) : float_to_float(s, to, from));
}
