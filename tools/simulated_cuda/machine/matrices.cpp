// The tensor cores' `mma.sync`, and `ldmatrix`. Four lanes in a row hold a row of each 8-row fragment.
#include <cmath>

#include "lanewise.h"

namespace {

struct TensorFloat {
  u32 bits;
  operator float() const { return std::bit_cast<float>(bits & ~0x1FFFu); }
};

void require_whole_warp(Mask active) {
  if (active != ALL_LANES) fail(LAUNCH_FAILED, "a matrix instruction needs all 32 lanes, not %#x", active);
}

// Tensor cores truncate their sums, which biases a long one. They may lose a little more than this.
float truncated(double sum) {
  return float(std::bit_cast<double>(std::bit_cast<u64>(sum) & ~((1ul << 29) - 1)));
}

// D[16, 8] = A[16, k] B[k, 8] + C. B has `count` registers, and A twice as many.
template <class A, class B, class Sum> void multiply(const Instruction& instruction, Warp& warp, Mask active) {
  require_whole_warp(active);
  constexpr int PACKED = 4 / sizeof(A);
  int steps = instruction.count, first_a = 4, first_b = first_a + 2 * steps, first_c = first_b + steps;
  double a[16][8 * PACKED], b[8 * PACKED][8], d[16][8];
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    auto operand = [&](int at) { return &warp.operand(instruction, at)[lane]; };
    int row = lane / 4, quarter = lane % 4;
    for (int step = 0; step < steps; ++step)
      for (int at = 0; at < PACKED; ++at) {
        int k = (step * 4 + quarter) * PACKED + at;
        a[row][k] = ((A*)operand(first_a + 2 * step))[at];
        a[row + 8][k] = ((A*)operand(first_a + 2 * step + 1))[at];
        b[k][row] = ((B*)operand(first_b + step))[at];
      }
    for (int at = 0; at < 4; ++at) d[row + at / 2 * 8][quarter * 2 + at % 2] = from_register<Sum>(*operand(first_c + at));
  }
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < steps * 4 * PACKED; ++k)
      for (int column = 0; column < 8; ++column) d[row][column] += a[row][k] * b[k][column];
  for (int at = 0; at < 4; ++at)
    for (int lane = 0; lane < WARP_SIZE; ++lane) {
      double sum = d[lane / 4 + at / 2 * 8][lane % 4 * 2 + at % 2];
      warp.operand(instruction, at)[lane] = std::is_integral_v<Sum> ? u64(s64(sum)) : to_register(truncated(sum));
    }
}

Action decode_multiply(Statement& s) {
  using enum Type;
  Type sum = s.type(0), a = s.type(1), b = s.type(2);
  int shape = s.take_one_of({"m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"});
  if (shape < 0 || !s.take("row") || !s.take("col") || s.type(3) != sum) return nullptr;
  int steps = s.instruction.count = (4 << shape) * bytes_of(a) / 16;
  if (steps < 1 || steps > 2 || s.widths != std::vector{4, 2 * steps, steps, 4}) return nullptr;
  if (sum == F32 && a == b && a == F16) return multiply<Half, Half, float>;
  if (sum == F32 && a == b && a == BF16) return multiply<BFloat, BFloat, float>;
  if (sum == F32 && a == b && a == TF32) return multiply<TensorFloat, TensorFloat, float>;
  if (sum == S32 && a == S8) return b == S8 ? multiply<s8, s8, s32> : b == U8 ? multiply<s8, u8, s32> : nullptr;
  return sum == S32 && a == U8 && b == S8 ? multiply<u8, s8, s32> : nullptr;
}

// Each eight lanes give the addresses of the rows of one 8 x 8 matrix of 16-bit elements.
void load_matrices(const Instruction& instruction, Warp& warp, Mask active) {
  require_whole_warp(active);
  u16 rows[WARP_SIZE][8];
  for (int lane = 0; lane < 8 * instruction.count; ++lane) {
    u64 address = warp.operand(instruction, instruction.count)[lane] + instruction.offsets[0];
    memcpy(rows[lane], locate(warp, lane, instruction.space, address, 16, Use::READ), 16);
  }
  for (int matrix = 0; matrix < instruction.count; ++matrix)
    for (int lane = 0; lane < WARP_SIZE; ++lane) {
      auto element = [&](int row, int column) -> u32 {
        return instruction.mode ? rows[matrix * 8 + column][row] : rows[matrix * 8 + row][column];
      };
      warp.operand(instruction, matrix)[lane] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}

Action decode_load_matrices(Statement& s) {
  Instruction& instruction = s.instruction;
  instruction.count = s.take("x4") ? 4 : s.take("x2") ? 2 : s.take("x1");
  instruction.mode = s.take("trans");
  instruction.space = s.take_one_of({"shared", "shared::cta"}) >= 0 ? Space::SHARED : Space::GENERIC;
  return s.take("m8n8") && s.type() == Type::U16 && s.operand_count == instruction.count + 1 ? load_matrices : nullptr;
}

}  // namespace

Action decode_matrix(Statement& s) {
  if (!(s.is("mma") || s.is("ldmatrix")) || !s.take("sync") || !s.take("aligned")) return nullptr;
  s.instruction.members = add_constant(s.kernel, ALL_LANES);
  return s.is("mma") ? decode_multiply(s) : decode_load_matrices(s);
}
