// Moves, logic, shifts and bit fields.
#include <algorithm>

#include "lanewise.h"

namespace {

// mov.b32 %r, {%low, %high}
void pack(const Instruction& instruction, Warp& warp, Mask active) {
  int width = instruction.bytes * 8;
  Lanes packed = {};
  for (int part = 0; part < instruction.count; ++part) {
    const u64* parts = warp.operand(instruction, 1 + part);
    for (int lane = 0; lane < WARP_SIZE; ++lane) packed.of[lane] |= (parts[lane] & ((1ul << width) - 1)) << part * width;
  }
  write_lanes(warp.operand(instruction, 0), packed, active);
}

// mov.b32 {%low, %high}, %r
void unpack(const Instruction& instruction, Warp& warp, Mask active) {
  Lanes rest = warp.registers[instruction.operands[instruction.count]];
  for (int part = 0; part < instruction.count; ++part) {
    write_lanes(warp.operand(instruction, part), rest, active);
    for (u64& each : rest.of) each >>= instruction.bytes * 8;
  }
}

Action decode_move(Statement& s) {
  if (s.operand_count == 2) return lanewise(s, [](u64 a) { return a; });
  if (s.widths.size() != 2) return nullptr;
  s.instruction.count = s.operand_count - 1;
  s.instruction.bytes = bytes_of(s.type()) / s.instruction.count;
  return s.widths[0] == 1 ? pack : unpack;
}

u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int at = 0; at < 4; ++at, selectors >>= 4) {
    u32 byte = (u64{high} << 32 | low) >> (selectors & 7) * 8 & 0xFF;
    result |= (selectors & 8 ? (byte >> 7) * 0xFF : byte) << at * 8;
  }
  return result;
}

u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

u64 low_bits(u32 count) { return count >= 64 ? ~0ul : (1ul << count) - 1; }

template <class T> T shift_right(T a, u32 count) {
  constexpr u32 WIDTH = sizeof(T) * 8;
  return count < WIDTH || std::is_signed_v<T> ? a >> std::min(count, WIDTH - 1) : 0;
}

template <class T> T extract_field(T a, u8 start, u8 length) {
  u64 field = shift_right(a, start), mask = low_bits(length);
  bool is_negative = std::is_signed_v<T> && length && field >> std::min(length - 1, 63) & 1;
  return is_negative ? field | ~mask : field & mask;
}

Action decode_funnel_shift(Statement& s) {
  bool is_left = s.take_one_of({"l", "r"}) == 0;
  s.append_constant(s.take_one_of({"clamp", "wrap"}) == 0 ? ~0u : 31);
  if (is_left)
    return lanewise(s, [](u32 a, u64 b, u32 n, u32 mask) { return (b << 32 | a) << std::min(n & mask, 32u) >> 32; });
  return lanewise(s, [](u32 a, u64 b, u32 n, u32 mask) { return (b << 32 | a) >> std::min(n & mask, 32u); });
}

}  // namespace

Action decode_bits(Statement& s) {
  if (s.is("mov")) return decode_move(s);
  if (s.is("selp")) return lanewise(s, [](u64 a, u64 b, u64 choice) { return choice & 1 ? a : b; });
  if (s.is("and")) return lanewise(s, [](u64 a, u64 b) { return a & b; });
  if (s.is("or")) return lanewise(s, [](u64 a, u64 b) { return a | b; });
  if (s.is("xor")) return lanewise(s, [](u64 a, u64 b) { return a ^ b; });
  if (s.is("not")) return lanewise(s, [](u64 a) { return ~a; });
  if (s.is("shl")) return lanewise(s, [](u64 a, u32 count) { return count < 64 ? a << count : 0; });
  if (s.is("shf")) return decode_funnel_shift(s);
  if (s.is("prmt")) return lanewise(s, [](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); });
  if (s.is("lop3")) return lanewise(s, [](u32 a, u32 b, u32 c, u32 table) { return look_up_bits(a, b, c, table); });
  if (s.is("bfi"))
    return lanewise(s, [](u64 field, u64 into, u8 start, u8 length) {
      return start < 64 ? (into & ~(low_bits(length) << start)) | (field & low_bits(length)) << start : into;
    });
  if (s.is("brev") && s.type() == Type::U32)
    return lanewise(s, [](u32 a) {
      u32 reversed = 0;
      for (int bit = 0; bit < 32; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  return with_integer(s.type(), [&]<class T>(T) -> Action {
    if (s.is("shr")) return lanewise(s, [](T a, u32 count) { return shift_right(a, count); });
    if constexpr (sizeof(T) >= 4) {
      if (s.is("bfe")) return lanewise(s, [](T a, u8 start, u8 length) { return extract_field(a, start, length); });
      if constexpr (std::is_unsigned_v<T>) {
        if (s.is("popc")) return lanewise(s, [](T a) { return std::popcount(a); });
        if (s.is("clz")) return lanewise(s, [](T a) { return std::countl_zero(a); });
        if (s.is("bfind") && s.take("shiftamt")) return lanewise(s, [](T a) { return a ? std::countl_zero(a) : -1; });
        if (s.is("bfind")) return lanewise(s, [](T a) { return int(std::bit_width(a)) - 1; });
      }
    }
    return nullptr;
  });
}
