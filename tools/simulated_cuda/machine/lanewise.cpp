#include "lanewise.h"

#include <cfenv>
#include <cmath>

__attribute__((noinline)) void write_lanes(u64* __restrict destination, const Lanes& values, Mask active) {
  if (active == ALL_LANES) memcpy(destination, values.of, sizeof values);
  else FOR_EACH_LANE(lane, active) destination[lane] = values.of[lane];
}

namespace {

constexpr int ROUNDINGS[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
constexpr int ROUNDING_BITS = 3, FLUSHES = 4, SATURATES = 8;

void run_modified(const Instruction& instruction, Warp& warp, Mask active) {
  int rounding = instruction.mode & ROUNDING_BITS;
  if (rounding) fesetround(ROUNDINGS[rounding]);
  instruction.wrapped(instruction, warp, active);
  if (rounding) fesetround(FE_TONEAREST);
  if (!(instruction.mode & (FLUSHES | SATURATES))) return;
  u64* results = warp.operand(instruction, 0);
  FOR_EACH_LANE(lane, active) {
    float value = from_register<float>(results[lane]);
    if (instruction.mode & FLUSHES && std::fpclassify(value) == FP_SUBNORMAL) value = std::copysign(0.0f, value);
    if (instruction.mode & SATURATES) value = value > 1 ? 1 : value > 0 ? value : 0;
    results[lane] = to_register(value);
  }
}

}  // namespace

Action with_float_modifiers(Statement& statement, Type result, Action action) {
  if (!action) return nullptr;
  int& mode = statement.instruction.mode;
  bool is_16_bit = is_float(result) && result != Type::F32 && result != Type::F64;
  if (is_16_bit) statement.take("rn");
  else mode = std::max(0, statement.take_one_of({"rn", "rz", "rm", "rp"}));
  mode |= std::max(0, statement.take_one_of({"rni", "rzi", "rmi", "rpi"}));
  if (statement.take("ftz") && result == Type::F32) mode |= FLUSHES;  // only results are flushed, not inputs
  if (result == Type::F32 && statement.take("sat")) mode |= SATURATES;
  statement.instruction.wrapped = action;
  return mode ? run_modified : action;
}
