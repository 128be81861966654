// A block's shared memory. It remembers who last touched each part, and so finds a race in any order of threads.
#pragma once
#include <cstring>

#include "../error.h"
#include "../program.h"

// A BEGIN_COPY's bytes belong to no thread until its END_COPY.
enum class Use { READ, WRITE, ATOMIC, BEGIN_COPY, END_COPY };

class SharedMemory {
 public:
  void reset(uint32_t bytes, int grain) {
    data_.assign(bytes, char(0xFF));  // NaNs, in any float type
    grain_shift_ = __builtin_ctz(grain);
    history_.assign((bytes + grain - 1) / grain, {});
    now_ = 0;
    memset(warp_synchronised_, 0, sizeof warp_synchronised_);
    synchronise_block();
  }

  void synchronise_block() { block_synchronised_ = ++now_; }
  void synchronise_warp(int warp) { warp_synchronised_[warp] = ++now_; }

  // `written` is what a WRITE will put there: threads may race to write the same value.
  char* touch(uint32_t address, uint32_t bytes, int thread, Use use, const void* written) {
    if (uint64_t{address} + bytes > data_.size())
      fail(ILLEGAL_ADDRESS, "%u bytes at %u are outside the %zu of shared memory", bytes, address, data_.size());
    char* data = &data_[address];
    for (uint32_t at = address >> grain_shift_; at <= (address + bytes - 1) >> grain_shift_; ++at) {
      History& past = history_[at];
      if (past.use == Use::BEGIN_COPY && use != Use::END_COPY)
        fail(LAUNCH_FAILED, "race: shared address %u awaits a cp.async of thread %d", address, past.write.thread);
      bool may_overlap = use == past.use && use == Use::ATOMIC;
      if (is_concurrent(past.write, thread) && !may_overlap && !(written && !memcmp(data, written, bytes)))
        report(address, past.write, "wrote");
      if (use == Use::READ) {
        note_read(past.read, thread);
        continue;
      }
      if (is_concurrent(past.read, thread)) report(address, past.read, "read");
      past.write = {now_, uint16_t(thread), Company::NONE}, past.use = use;
    }
    return data;
  }

 private:
  enum class Company : uint8_t { NONE, OWN_WARP, OTHER_WARPS };  // who else did the same, with no barrier between
  struct Access { uint32_t time = 0; uint16_t thread = 0; Company company = Company::NONE; };
  struct History { Access write, read; Use use = Use::WRITE; };

  bool is_concurrent(const Access& earlier, int thread) const {
    if (earlier.time < block_synchronised_) return false;
    if (earlier.company == Company::OTHER_WARPS || earlier.thread / WARP_SIZE != thread / WARP_SIZE) return true;
    if (earlier.time < warp_synchronised_[thread / WARP_SIZE]) return false;
    return earlier.company == Company::OWN_WARP || earlier.thread != thread;
  }

  void note_read(Access& read, int thread) const {
    if (!is_concurrent(read, thread)) read = {now_, uint16_t(thread), Company::NONE};
    else if (read.thread / WARP_SIZE != thread / WARP_SIZE) read.company = Company::OTHER_WARPS;
    else if (read.company == Company::NONE) read.company = Company::OWN_WARP;
  }

  [[noreturn]] static void report(uint32_t address, const Access& earlier, const char* did) {
    fail(LAUNCH_FAILED, "race: thread %d%s %s shared address %u, and there has been no barrier since", earlier.thread,
         earlier.company == Company::NONE ? "" : " and others", did, address);
  }

  std::vector<char> data_;
  std::vector<History> history_;
  int grain_shift_ = 0;
  uint32_t now_ = 0, block_synchronised_ = 0, warp_synchronised_[32] = {};  // the clock ticks at each barrier
};
