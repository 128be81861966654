// Makes an instruction's action out of a function of one lane's values, whose signature gives their types.
#pragma once
#include <bit>
#include <type_traits>
#include <utility>

#include "../statement.h"
#include "warp.h"

using u8 = uint8_t; using u16 = uint16_t; using u32 = uint32_t; using u64 = uint64_t;
using s8 = int8_t;  using s16 = int16_t;  using s32 = int32_t;  using s64 = int64_t;

struct Half {
  u16 bits;
  Half() = default;
  Half(float value) : bits(std::bit_cast<u16>(_Float16(value))) {}
  operator float() const { return std::bit_cast<_Float16>(bits); }
};

struct BFloat {
  u16 bits;
  BFloat() = default;
  BFloat(float value) {
    u32 wide = std::bit_cast<u32>(value);
    bits = value != value ? 0x7FFF : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;  // to the nearest, or the even one
  }
  operator float() const { return std::bit_cast<float>(u32{bits} << 16); }
};

template <class T> struct Pair { T low, high; };

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 2, u16, std::conditional_t<sizeof(T) == 4, u32, u64>>;

template <class T> T from_register(u64 bits) {
  if constexpr (std::is_same_v<T, bool>) return bits & 1;
  else if constexpr (std::is_integral_v<T>) return T(bits);
  else return std::bit_cast<T>(BitsOf<T>(bits));
}

template <class T> u64 to_register(T value) {
  if constexpr (std::is_integral_v<T>) return u64(value);
  else return std::bit_cast<BitsOf<T>>(value);
}

void write_lanes(u64* destination, const Lanes& values, Mask active);

template <class F, class... Inputs, size_t... AT>
void apply_to_lanes(const Instruction& instruction, Warp& warp, Mask active, std::index_sequence<AT...>) {
  const u64* inputs[] = {warp.operand(instruction, 1 + AT)...};
  Lanes results;  // of every lane, so that the loop is vectorised; so no function may trap on junk
  for (int lane = 0; lane < WARP_SIZE; ++lane)
    results.of[lane] = to_register(F{}(from_register<Inputs>(inputs[AT][lane])...));
  write_lanes(warp.operand(instruction, 0), results, active);
}

template <class F, class Result, class... Inputs>
Action lanewise(const Statement& statement, Result (F::*)(Inputs...) const) {
  if (statement.operand_count != 1 + sizeof...(Inputs)) return nullptr;
  return [](const Instruction& instruction, Warp& warp, Mask active) {
    apply_to_lanes<F, Inputs...>(instruction, warp, active, std::index_sequence_for<Inputs...>{});
  };
}

template <class F> Action lanewise(const Statement& statement, F) { return lanewise(statement, &F::operator()); }

// These call `decode` with a value of the C++ type that stands for `type`.
template <class Decode> Action with_integer(Type type, Decode decode) {
  switch (type) {
    case Type::U16: return decode(u16{});
    case Type::S16: return decode(s16{});
    case Type::U32: return decode(u32{});
    case Type::S32: return decode(s32{});
    case Type::U64: return decode(u64{});
    case Type::S64: return decode(s64{});
    default: return nullptr;
  }
}

template <class Decode> Action with_float(Type type, Decode decode) {
  switch (type) {
    case Type::F16: return decode(Half{});
    case Type::BF16: return decode(BFloat{});
    case Type::F32: return decode(float{});
    case Type::F64: return decode(double{});
    default: return nullptr;
  }
}

// Takes the rounding mode, `.ftz` and `.sat` of an instruction whose result has that type.
Action with_float_modifiers(Statement& statement, Type result, Action action);
