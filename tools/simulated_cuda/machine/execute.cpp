// Runs a grid: a block at a time, and each of its warps in turn up to the next barrier.
#include <algorithm>
#include <climits>

#include "warp.h"

namespace {

void add_path(Warp& warp, int at, Mask lanes, bool is_waiting = false) {
  if (!lanes) return;
  for (Warp::Path& path : warp.paths)
    if (path.at == at) return void(path = {at, path.lanes | lanes, false});
  warp.paths.push_back({at, lanes, is_waiting});
}

// The lanes that are furthest behind go first, so that those which a branch has parted meet again.
Warp::Path take_path(Warp& warp) {
  auto first = std::ranges::min_element(warp.paths, {}, [](auto& path) { return std::pair(path.is_waiting, path.at); });
  if (first->is_waiting)
    fail(LAUNCH_FAILED, "deadlock: lanes %#x of warp %d wait at line %d for lanes that wait elsewhere", first->lanes,
         warp.number, warp.block->kernel.code[first->at].line);
  Warp::Path path = *first;
  warp.paths.erase(first);
  return path;
}

Mask awaited_lanes(const Instruction& instruction, Warp& warp, Mask active) {
  Mask awaited = 0;
  FOR_EACH_LANE(lane, active) awaited |= warp.registers[instruction.members].of[lane];
  return awaited & warp.alive;
}

// Until the path branches, ends, waits or meets another. Gives whether the warp is then at a block's barrier.
bool follow(Warp& warp, Warp::Path path, const Instruction*& current) {
  int meeting = INT_MAX;
  for (auto& other : warp.paths)
    if (other.at > path.at) meeting = std::min(meeting, other.at);
  for (int at = path.at; at != meeting; ++at) {
    const Instruction& instruction = *(current = &warp.block->kernel.code[at]);
    ++warp.block->instructions;
    Mask active = path.lanes;
    if (instruction.guard != NO_REGISTER)
      active &= lanes_where(warp.registers[instruction.guard].of) ^ (instruction.guard_is_negated ? ALL_LANES : 0);
    if (!active) continue;
    if (instruction.members != NO_REGISTER && awaited_lanes(instruction, warp, active) & ~active) {
      add_path(warp, at, active, true);
      add_path(warp, at + 1, path.lanes & ~active);
      return false;
    }
    if (instruction.flow == Flow::NEXT) {
      instruction.action(instruction, warp, active);
      continue;
    }
    if (instruction.flow == Flow::BARRIER) return add_path(warp, at + 1, path.lanes), true;
    add_path(warp, at + 1, path.lanes & ~active);
    if (instruction.flow == Flow::BRANCH) return add_path(warp, instruction.target, active), false;
    warp.alive &= ~active;  // and no lane waits for those that have exited
    for (auto& other : warp.paths) other.is_waiting = false;
    return false;
  }
  add_path(warp, meeting, path.lanes);
  return false;
}

void broadcast(Warp& warp, Register where, uint64_t value) { std::ranges::fill(warp.registers[where].of, value); }

// Sets the registers that are the same in every block.
void prepare(Warp& warp) {
  const Launch& launch = warp.block->launch;
  for (auto [where, value] : warp.block->kernel.constants) broadcast(warp, where, value);
  for (int axis = 0; axis < 3; ++axis)
    broadcast(warp, NTID_X + axis, launch.block[axis]), broadcast(warp, NCTAID_X + axis, launch.grid[axis]);
  broadcast(warp, WARP_ID, warp.number);
  broadcast(warp, DYNAMIC_SHARED_SIZE, launch.dynamic_shared_bytes);
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    warp.registers[LANE_ID].of[lane] = lane;
    for (uint32_t axis = 0, thread = warp.number * WARP_SIZE + lane; axis < 3; thread /= launch.block[axis++])
      warp.registers[TID_X + axis].of[lane] = thread % launch.block[axis];
  }
}

void start(Warp& warp, const uint32_t* index, int threads) {
  for (int axis = 0; axis < 3; ++axis) broadcast(warp, CTAID_X + axis, index[axis]);
  warp.alive = ALL_LANES >> std::max(0, (warp.number + 1) * WARP_SIZE - threads);
  warp.paths = {{0, warp.alive, false}};
  warp.local.assign(WARP_SIZE * warp.block->kernel.local_bytes, char(0xFF));
  warp.copies.clear();
  std::ranges::fill(warp.committed_groups, 0);
}

void run_block(Block& block, std::vector<Warp>& warps, const Instruction*& current) {
  for (bool is_running = true; is_running; block.shared.synchronise_block()) {
    is_running = false;
    for (Warp& warp : warps) {
      block.thread = warp.number * WARP_SIZE;
      while (warp.alive && !follow(warp, take_path(warp), current)) continue;
      is_running |= warp.alive != 0;
    }
  }
}

}  // namespace

uint64_t execute(const Kernel& kernel, const Launch& launch, int card, bool backwards) {
  static std::vector<Lanes> registers;  // kept between launches, which the driver's lock puts in order
  int threads = launch.block[0] * launch.block[1] * launch.block[2];
  std::vector<Warp> warps((threads + WARP_SIZE - 1) / WARP_SIZE);
  registers.resize(std::max(registers.size(), warps.size() * kernel.registers));
  Block block{kernel, launch, card};
  for (size_t number = 0; number < warps.size(); ++number) {
    Warp& warp = warps[number];
    warp.block = &block, warp.number = number, warp.registers = &registers[number * kernel.registers];
    prepare(warp);
  }
  uint64_t across = launch.grid[0], down = launch.grid[1], blocks = across * down * launch.grid[2];
  for (uint64_t turn = 0; turn < blocks; ++turn) {
    uint64_t at = backwards ? blocks - 1 - turn : turn;
    uint32_t index[3] = {uint32_t(at % across), uint32_t(at / across % down), uint32_t(at / across / down)};
    block.shared.reset(kernel.static_shared_bytes + launch.dynamic_shared_bytes, kernel.narrowest_shared_store);
    for (Warp& warp : warps) start(warp, index, threads);
    const Instruction* current = &kernel.code[0];
    try {
      run_block(block, warps, current);
    } catch (Error& error) {
      fail(error.code, "%s (%s, line %d of the PTX, block %u,%u,%u, thread %d)", error.message.c_str(),
           kernel.name.c_str(), current->line, index[0], index[1], index[2], block.thread);
    }
  }
  return block.instructions;
}
