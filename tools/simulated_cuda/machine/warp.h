// The state of a running block and of its warps.
#pragma once
#include "../memory.h"
#include "shared_memory.h"

// A register of each lane. The bits above a value's width are junk, so each instruction reads by its own type.
struct alignas(64) Lanes {
  uint64_t of[WARP_SIZE];
};

struct Block {
  const Kernel& kernel;
  const Launch& launch;
  int card;
  SharedMemory shared = {};
  Allocation recent = {};  // the one that was touched last
  int thread = 0;          // the one that touched memory last, for messages
  uint64_t instructions = 0;
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path { int at; Mask lanes; bool is_waiting; };
  struct AsyncCopy { int lane; uint32_t group, to, bytes; char data[16]; };

  Block* block;
  int number;
  Lanes* registers;
  Mask alive;
  std::vector<Path> paths;
  std::vector<char> local;
  std::vector<AsyncCopy> copies;
  uint32_t committed_groups[WARP_SIZE];

  uint64_t* operand(const Instruction& instruction, int at) { return registers[instruction.operands[at]].of; }
};

#define FOR_EACH_LANE(lane, mask) \
  for (Mask rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

inline Mask lanes_where(const uint64_t* predicate) {
  Mask lanes = 0;
  for (int lane = 0; lane < WARP_SIZE; ++lane) lanes |= Mask(predicate[lane] & 1) << lane;
  return lanes;
}

// A generic address has its space in its top bits. Those of global memory have none.
constexpr int WINDOW_SHIFT = 60;
inline uint64_t window_of(Space space) { return space == Space::GLOBAL ? 0 : uint64_t(space) << WINDOW_SHIFT; }

// Every access to memory goes through here, and is checked.
inline char* locate(Warp& warp, int lane, Space space, uint64_t address, uint32_t bytes, Use use,
                    const void* written = nullptr) {
  Block& block = *warp.block;
  block.thread = warp.number * WARP_SIZE + lane;
  if (address & (bytes - 1)) fail(MISALIGNED_ADDRESS, "address %#lx is not aligned to %u bytes", address, bytes);
  if (space == Space::GENERIC) {
    space = Space(address >> WINDOW_SHIFT);
    if (space < Space::SHARED || space > Space::PARAM || (address - window_of(space)) >> 32) space = Space::GLOBAL;
  }
  if (space == Space::GLOBAL) {
    if (!block.recent.holds(address, bytes)) block.recent = allocation_for_kernel(address, bytes, block.card);
    if (use != Use::READ && block.recent.is_read_only) fail(ILLEGAL_ADDRESS, "address %#lx is read-only", address);
    return block.recent.data_at(address);
  }
  uint64_t offset = uint32_t(address);
  if (space == Space::SHARED) return block.shared.touch(offset, bytes, block.thread, use, written);
  if (space == Space::LOCAL && offset + bytes <= block.kernel.local_bytes)
    return &warp.local[lane * block.kernel.local_bytes + offset];
  if (space == Space::PARAM && offset + bytes <= block.kernel.parameter_bytes && use == Use::READ)
    return const_cast<char*>(&block.launch.parameters[offset]);
  fail(ILLEGAL_ADDRESS, "%u bytes at %lu are outside the thread's local memory or parameters", bytes, offset);
}
