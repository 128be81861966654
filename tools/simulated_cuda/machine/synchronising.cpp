// Barriers, and what a warp's lanes do together: shuffles, votes and reductions.
#include <algorithm>

#include "lanewise.h"

namespace {

enum Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// shfl.sync d|p, a, b, c, members
void shuffle(const Instruction& instruction, Warp& warp, Mask active) {
  Lanes values = warp.registers[instruction.operands[2]];
  FOR_EACH_LANE(lane, active) {
    int own = lane, b = warp.operand(instruction, 3)[lane] & 31, c = warp.operand(instruction, 4)[lane];
    int segment = c >> 8 & 31, limit = (own & segment) | (c & 31 & ~segment);
    int sources[] = {own - b, own + b, own ^ b, (own & segment) | (b & ~segment)}, source = sources[instruction.mode];
    bool is_inside = instruction.mode == UP ? source >= limit : source <= limit;
    if (!is_inside) source = own;
    warp.operand(instruction, 0)[lane] = active >> source & 1 ? values.of[source] : ~0ul;  // undefined: a NaN
    warp.operand(instruction, 1)[lane] = is_inside;
  }
}

Action decode_shuffle(Statement& s) {
  Register* operands = s.instruction.operands;
  if (s.operand_count == 5) {
    s.append(SINK);
    std::rotate(operands + 1, operands + 5, operands + 6);
  }
  s.instruction.mode = s.take_one_of({"up", "down", "bfly", "idx"});
  return s.operand_count == 6 && s.instruction.mode >= 0 ? shuffle : nullptr;
}

void vote(const Instruction& instruction, Warp& warp, Mask active) {
  Mask in_favour = lanes_where(warp.operand(instruction, 1));
  FOR_EACH_LANE(lane, active) {
    Mask voters = warp.operand(instruction, 2)[lane] & active, ballot = in_favour & voters;
    u64 outcomes[] = {ballot == voters, ballot != 0, ballot == voters || !ballot, ballot};
    warp.operand(instruction, 0)[lane] = outcomes[instruction.mode];
  }
}

template <class T> void reduce(const Instruction& instruction, Warp& warp, Mask active) {
  Lanes values = warp.registers[instruction.operands[1]];
  FOR_EACH_LANE(lane, active) {
    T result = values.of[lane];
    FOR_EACH_LANE(other, warp.operand(instruction, 2)[lane] & active & ~(1u << lane)) {
      T a = result, b = values.of[other];
      T outcomes[] = {T(u32(a) + u32(b)), std::min(a, b), std::max(a, b), a & b, a | b, a ^ b};
      result = outcomes[instruction.mode];
    }
    warp.operand(instruction, 0)[lane] = result;
  }
}

Action decode_barrier(Statement& s) {
  s.take("cta"), s.take("aligned");
  if (!s.take("sync") || s.operand_count != 1) return nullptr;
  if (s.take("warp")) {
    s.instruction.members = s.instruction.operands[0];
    return [](const Instruction&, Warp& warp, Mask) { warp.block->shared.synchronise_warp(warp.number); };
  }
  if (s.instruction.operands[0] != add_constant(s.kernel, 0)) return nullptr;  // named barriers
  s.instruction.flow = Flow::BARRIER, s.instruction.members = add_constant(s.kernel, ALL_LANES);
  return [](const Instruction&, Warp&, Mask) {};
}

}  // namespace

Action decode_synchronising(Statement& s) {
  if (s.is("bar") || s.is("barrier")) return decode_barrier(s);
  if (s.is("trap")) return [](const Instruction&, Warp&, Mask) { fail(LAUNCH_FAILED, "the kernel trapped"); };
  if (s.is("activemask"))
    return [](const Instruction& instruction, Warp& warp, Mask active) {
      FOR_EACH_LANE(lane, active) warp.operand(instruction, 0)[lane] = active;
    };
  if (!(s.is("shfl") || s.is("vote") || s.is("redux")) || !s.take("sync") || s.operand_count < 3) return nullptr;
  s.instruction.members = s.instruction.operands[s.operand_count - 1];
  if (s.is("shfl")) return decode_shuffle(s);
  int& mode = s.instruction.mode;
  if (s.is("vote")) return (mode = s.take_one_of({"all", "any", "uni", "ballot"})) < 0 ? nullptr : vote;
  if ((mode = s.take_one_of({"add", "min", "max", "and", "or", "xor"})) < 0) return nullptr;
  return s.type() == Type::S32 ? reduce<s32> : s.type() == Type::U32 ? reduce<u32> : nullptr;
}
