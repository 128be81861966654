#include "../memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "../error.h"
#include "settings.h"

namespace {

// With this bit an address is no pointer, so a host that reads a card's memory crashes, as it would.
constexpr uint64_t DEVICE_BIT = 1ul << 56;
// Smaller allocations start as NaNs. Larger ones take no memory until they are written.
constexpr uint64_t LAZY_BYTES = 32 << 20;
// Unused addresses after each allocation, so that an overrun does not land in the next.
constexpr uint64_t GAP_BYTES = 1 << 20;

auto& allocations = *new std::map<uint64_t, Allocation>;  // never destroyed: IREE's threads may outlive exit()
uint64_t used[MAX_CARDS];

bool overlaps(uint64_t address, uint64_t bytes) {
  const Allocation* last = allocation_before(address + bytes - 1);
  return last && last->address + last->bytes > address;
}

const Allocation& allocation_holding(uint64_t address, uint64_t bytes, Code otherwise) {
  const Allocation* found = allocation_before(address);
  if (found && found->holds(address, bytes)) return *found;
  if (found && address - found->address < found->bytes + GAP_BYTES)
    fail(otherwise, "%lu bytes at offset %lu overrun an allocation of %lu", bytes, address - found->address, found->bytes);
  fail(otherwise, "address %#lx is in no allocation", address);
}

}  // namespace

const Allocation& allocate(Residence residence, int card, uint64_t bytes) {
  if (!bytes) fail(INVALID_VALUE, "an allocation of no bytes");
  bool is_on_card = residence == Residence::DEVICE;
  if (is_on_card && used[card] + bytes > settings.memory)
    fail(OUT_OF_MEMORY, "card %d has %lu bytes in use, and no room for %lu more", card, used[card], bytes);
  void* data = mmap(nullptr, bytes + GAP_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) fail(OUT_OF_MEMORY, "the host cannot map %lu bytes", bytes);
  if (bytes < LAZY_BYTES) memset(data, 0xFF, bytes);
  if (is_on_card) used[card] += bytes;
  uint64_t address = uint64_t(data) | (is_on_card ? DEVICE_BIT : 0);
  return allocations[address] = {address, bytes, (char*)data, residence, card};
}

void register_host_memory(void* data, uint64_t bytes, bool is_read_only) {
  uint64_t address = uint64_t(data);
  if (!bytes) fail(INVALID_VALUE, "a range of no bytes");
  if (overlaps(address, bytes)) fail(HOST_MEMORY_ALREADY_REGISTERED, "the range overlaps another");
  allocations[address] = {address, bytes, (char*)data, Residence::REGISTERED, 0, is_read_only};
}

void release(uint64_t address) {
  auto found = allocations.find(address);
  if (found == allocations.end()) fail(INVALID_VALUE, "no allocation starts at %#lx", address);
  const Allocation& allocation = found->second;
  if (allocation.residence == Residence::DEVICE) used[allocation.card] -= allocation.bytes;
  if (allocation.residence != Residence::REGISTERED) munmap(allocation.data, allocation.bytes + GAP_BYTES);
  allocations.erase(found);
}

uint64_t bytes_in_use(int card) { return used[card]; }

const Allocation* allocation_before(uint64_t address) {
  auto after = allocations.upper_bound(address);
  return after == allocations.begin() ? nullptr : &std::prev(after)->second;
}

const Allocation& allocation_for_kernel(uint64_t address, uint64_t bytes, int card) {
  const Allocation& found = allocation_holding(address, bytes, ILLEGAL_ADDRESS);
  if (found.residence == Residence::DEVICE && found.card != card)
    fail(ILLEGAL_ADDRESS, "a kernel on card %d touches the memory of card %d", card, found.card);
  return found;
}

char* data_for_copy(uint64_t address, uint64_t bytes) {
  if (!(address & DEVICE_BIT) && !overlaps(address, 1)) return (char*)address;
  return allocation_holding(address, bytes, INVALID_VALUE).data_at(address);
}

void fill(uint64_t address, uint32_t value, int element_bytes, uint64_t count) {
  if (!count) return;
  if (address % element_bytes) fail(INVALID_VALUE, "address %#lx is not aligned to %d bytes", address, element_bytes);
  uint64_t bytes = count * element_bytes, page = getpagesize();
  const Allocation& allocation = allocation_holding(address, bytes, INVALID_VALUE);
  char* data = allocation.data_at(address);
  if (!value && bytes >= LAZY_BYTES && allocation.residence == Residence::DEVICE) {
    uint64_t head = -address % page, tail = (bytes - head) % page;
    madvise(data + head, bytes - head - tail, MADV_DONTNEED);
    memset(data, 0, head), memset(data + bytes - tail, 0, tail);
    return;
  }
  memcpy(data, &value, element_bytes);
  for (uint64_t done = element_bytes; done < bytes; done *= 2) memcpy(data + done, data, std::min(done, bytes - done));
}
