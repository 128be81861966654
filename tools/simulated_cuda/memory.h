// Global memory: every allocation, and which cards may reach it.
#pragma once
#include <cstdint>

enum class Residence { DEVICE, MANAGED, PINNED, REGISTERED };

struct Allocation {
  uint64_t address = 0, bytes = 0;
  char* data = nullptr;
  Residence residence = Residence::DEVICE;
  int card = 0;
  bool is_read_only = false;

  bool holds(uint64_t at, uint64_t count) const { return at - address < bytes && count <= bytes - (at - address); }
  char* data_at(uint64_t at) const { return data + (at - address); }
};

const Allocation& allocate(Residence residence, int card, uint64_t bytes);
void register_host_memory(void* data, uint64_t bytes, bool is_read_only);
void release(uint64_t address);
uint64_t bytes_in_use(int card);

// The allocation that starts last at or before the address, if any. It may end before it.
const Allocation* allocation_before(uint64_t address);
// The one that holds the whole range; otherwise it fails.
const Allocation& allocation_for_kernel(uint64_t address, uint64_t bytes, int card);

// For either side of a copy, which may also be the host's own memory.
char* data_for_copy(uint64_t address, uint64_t bytes);
void fill(uint64_t address, uint32_t value, int element_bytes, uint64_t count);
