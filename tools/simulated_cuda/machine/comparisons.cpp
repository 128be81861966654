// `setp`. Two values stand in one of four relations, and a comparison is the set of those for which it holds.
#include "lanewise.h"

namespace {

constexpr u64 LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8;

u64 take_relations(Statement& s) {
  // In the order of the sets' bits, from LESS alone.
  int at = s.take_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (at >= 0) return at + 1;
  if (s.take("lo")) return LESS;
  if (s.take("ls")) return LESS | EQUAL;
  if (s.take("hi")) return GREATER;
  return s.take("hs") ? GREATER | EQUAL : 0;
}

// setp.lt.and.s32 %p, %a, %b, %q. Here %q is the last operand, and `mode` is the operator's truth table.
void compare_and_combine(const Instruction& instruction, Warp& warp, Mask active) {
  Lanes other = warp.registers[instruction.operands[4]];
  instruction.wrapped(instruction, warp, active);
  u64* results = warp.operand(instruction, 0);
  FOR_EACH_LANE(lane, active) results[lane] = instruction.mode >> (results[lane] * 2 + (other.of[lane] & 1)) & 1;
}

}  // namespace

Action decode_comparison(Statement& s) {
  if (!s.is("setp") || s.widths.empty() || s.widths[0] != 1) return nullptr;
  u64 relations = take_relations(s);
  if (!relations) return nullptr;
  int combination = s.take_one_of({"and", "or", "xor"});
  Register other = combination < 0 ? NO_REGISTER : s.instruction.operands[--s.operand_count];
  s.take("ftz");
  s.append_constant(relations);
  auto decode = [&]<class T>(T) {
    return lanewise(s, [](T a, T b, u64 wanted) -> u64 {
      return ((a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED) & wanted) != 0;
    });
  };
  Action compare = is_float(s.type()) ? with_float(s.type(), decode) : with_integer(s.type(), decode);
  if (!compare || combination < 0) return compare;
  constexpr int TRUTH_TABLES[] = {0b1000, 0b1110, 0b0110};
  s.append(other);
  s.instruction.wrapped = compare, s.instruction.mode = TRUTH_TABLES[combination];
  return compare_and_combine;
}
