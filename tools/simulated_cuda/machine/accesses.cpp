// Loads, stores, atomics and the conversion of addresses.
#include "lanewise.h"

namespace {

Space take_space(Statement& s) {
  if (s.take_one_of({"global", "const"}) >= 0) return Space::GLOBAL;
  if (s.take_one_of({"shared", "shared::cta"}) >= 0) return Space::SHARED;
  if (s.take_one_of({"param", "param::entry"}) >= 0) return Space::PARAM;
  return s.take("local") ? Space::LOCAL : Space::GENERIC;
}

// There is no cache here, and one thread runs at a time.
void take_hints(Statement& s) {
  s.take_one_of({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
  s.take_one_of({"cta", "gpu", "sys"});
  s.take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  s.take_one_of({"L1::no_allocate", "L1::evict_first", "L1::evict_last", "L1::evict_normal"});
  s.take_one_of({"L2::64B", "L2::128B", "L2::256B"});
  s.take("nc");
}

template <class T> void load(const Instruction& instruction, Warp& warp, Mask active) {
  const u64* addresses = warp.operand(instruction, instruction.count);
  FOR_EACH_LANE(lane, active) {
    const char* data = locate(warp, lane, instruction.space, addresses[lane] + instruction.offsets[0],
                              sizeof(T) * instruction.count, Use::READ);
    for (int at = 0; at < instruction.count; ++at) warp.operand(instruction, at)[lane] = ((const T*)data)[at];
  }
}

template <class T> void store(const Instruction& instruction, Warp& warp, Mask active) {
  const u64* addresses = warp.operand(instruction, 0);
  FOR_EACH_LANE(lane, active) {
    T values[4];
    for (int at = 0; at < instruction.count; ++at) values[at] = warp.operand(instruction, 1 + at)[lane];
    char* data = locate(warp, lane, instruction.space, addresses[lane] + instruction.offsets[0],
                        sizeof(T) * instruction.count, Use::WRITE, values);
    for (int at = 0; at < instruction.count; ++at) ((T*)data)[at] = values[at];
  }
}

Action decode_load_or_store(Statement& s) {
  Instruction& instruction = s.instruction;
  int bytes = bytes_of(s.type());
  instruction.space = take_space(s), instruction.count = s.take("v4") ? 4 : s.take("v2") ? 2 : 1;
  take_hints(s);
  if (!bytes || bytes * instruction.count > 16 || s.operand_count != instruction.count + 1) return nullptr;
  if (s.is("st")) {
    int& narrowest = s.kernel.narrowest_shared_store;
    if (instruction.space == Space::SHARED || instruction.space == Space::GENERIC)
      narrowest = std::min(narrowest, bytes * instruction.count);
    return bytes == 1 ? store<u8> : bytes == 2 ? store<u16> : bytes == 4 ? store<u32> : store<u64>;
  }
  if (is_signed(s.type()) && bytes < 8) return bytes == 1 ? load<s8> : bytes == 2 ? load<s16> : load<s32>;
  return bytes == 1 ? load<u8> : bytes == 2 ? load<u16> : bytes == 4 ? load<u32> : load<u64>;
}

enum Atomic { ADD, MIN, MAX, EXCH, CAS, INC, DEC, AND, OR, XOR };

template <class T> T updated(Atomic operation, T old, T b, T c) {
  if constexpr (std::is_integral_v<T>) {
    switch (operation) {
      case ADD: return u64(old) + u64(b);
      case MIN: return std::min(old, b);
      case MAX: return std::max(old, b);
      case EXCH: return b;
      case CAS: return old == b ? c : old;
      case INC: return old >= b ? 0 : old + 1;
      case DEC: return old == 0 || old > b ? b : old - 1;
      case AND: return old & b;
      case OR: return old | b;
      case XOR: return old ^ b;
    }
  }
  return old + b;
}

template <class T> void update(const Instruction& instruction, Warp& warp, Mask active) {
  FOR_EACH_LANE(lane, active) {
    auto operand = [&](int at) -> u64& { return warp.operand(instruction, at)[lane]; };
    T& place = *(T*)locate(warp, lane, instruction.space, operand(1) + instruction.offsets[0], sizeof(T), Use::ATOMIC);
    T next = updated(Atomic(instruction.mode), place, from_register<T>(operand(2)), from_register<T>(operand(3)));
    operand(0) = to_register(std::exchange(place, next));
  }
}

Action decode_atomic(Statement& s) {
  Instruction& instruction = s.instruction;
  instruction.space = take_space(s);
  instruction.mode = s.take_one_of({"add", "min", "max", "exch", "cas", "inc", "dec", "and", "or", "xor"});
  take_hints(s);
  if (s.is("red")) {  // an `atom` with no result
    s.append(instruction.operands[1]);
    instruction.operands[1] = std::exchange(instruction.operands[0], SINK);
  }
  if (instruction.mode < 0 || s.operand_count != 3 + (instruction.mode == CAS)) return nullptr;
  if (s.type() == Type::F32 && instruction.mode == ADD) return update<float>;
  if (s.type() == Type::U32) return update<u32>;
  if (s.type() == Type::S32) return update<s32>;
  return s.type() == Type::U64 ? update<u64> : nullptr;
}

Action decode_address_conversion(Statement& s) {
  bool is_to_generic = !s.take("to");
  Space space = take_space(s);
  s.append_constant(space == Space::GLOBAL ? ~0ul : ~0u);
  s.append_constant(is_to_generic ? window_of(space) : 0);
  return lanewise(s, [](u64 address, u64 kept, u64 window) { return (address & kept) | window; });
}

}  // namespace

Action decode_access(Statement& s) {
  if (s.is("ld") || s.is("ldu") || s.is("st")) return decode_load_or_store(s);
  if (s.is("atom") || s.is("red")) return decode_atomic(s);
  if (s.is("cvta")) return decode_address_conversion(s);
  if (!s.is("membar") && !s.is("fence") && !s.is("prefetch")) return nullptr;
  take_space(s), take_hints(s), s.take_one_of({"gl", "sc", "L1", "L2"});
  return [](const Instruction&, Warp&, Mask) {};
}
