// `cp.async`. A copy lands as late as it may: at the wait that covers it.
#include "lanewise.h"

namespace {

// cp.async [to], [from], bytes, bytes to read. The rest are zeros.
void begin_copy(const Instruction& instruction, Warp& warp, Mask active) {
  FOR_EACH_LANE(lane, active) {
    auto operand = [&](int at) { return warp.operand(instruction, at)[lane]; };
    u32 to = operand(0) + instruction.offsets[0], bytes = operand(2), read = operand(3);
    u64 from = operand(1) + instruction.offsets[1];
    if ((bytes != 16 && (instruction.mode || (bytes != 4 && bytes != 8))) || read > bytes)
      fail(LAUNCH_FAILED, "this cp.async cannot copy %u of %u bytes", read, bytes);
    locate(warp, lane, Space::SHARED, to, bytes, Use::BEGIN_COPY);
    Warp::AsyncCopy copy = {int(lane), warp.committed_groups[lane], to, bytes, {}};
    if (read) {
      if (from % bytes) fail(MISALIGNED_ADDRESS, "address %#lx is not aligned to %u bytes", from, bytes);
      locate(warp, lane, Space::GLOBAL, from + read - 1, 1, Use::READ);
      memcpy(copy.data, locate(warp, lane, Space::GLOBAL, from, 1, Use::READ), read);
    }
    warp.copies.push_back(copy);
  }
}

void commit_group(const Instruction&, Warp& warp, Mask active) {
  FOR_EACH_LANE(lane, active) ++warp.committed_groups[lane];
}

// The operand is the number of latest groups that may stay in flight.
void wait_group(const Instruction& instruction, Warp& warp, Mask active) {
  u32 in_flight = warp.operand(instruction, 0)[0];
  std::erase_if(warp.copies, [&](const Warp::AsyncCopy& copy) {
    if (!(active >> copy.lane & 1) || copy.group + in_flight >= warp.committed_groups[copy.lane]) return false;
    memcpy(locate(warp, copy.lane, Space::SHARED, copy.to, copy.bytes, Use::END_COPY), copy.data, copy.bytes);
    return true;
  });
}

void wait_all(const Instruction& instruction, Warp& warp, Mask active) {
  commit_group(instruction, warp, active);
  wait_group(instruction, warp, active);
}

}  // namespace

Action decode_async_copy(Statement& s) {
  if (!s.is("cp") || !s.take("async")) return nullptr;
  if (s.take("commit_group")) return commit_group;
  if (s.take("wait_group")) return wait_group;
  if (s.take("wait_all")) return s.append_constant(0), wait_all;
  s.instruction.mode = s.take_one_of({"ca", "cg"});
  s.take_one_of({"L2::64B", "L2::128B", "L2::256B"});
  if (s.operand_count == 3) s.append(s.instruction.operands[2]);
  bool is_known = s.instruction.mode >= 0 && s.take_one_of({"shared", "shared::cta"}) >= 0 && s.take("global");
  return is_known && s.operand_count == 4 ? begin_copy : nullptr;
}
