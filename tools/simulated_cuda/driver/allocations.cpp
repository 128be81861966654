// The driver's functions that allocate, copy and fill.
#include <cstring>

#include "../memory.h"
#include "api.h"

namespace {

struct Pool { int card; };
struct PoolProperties { int allocation_type, handle_types, location_type, card; };

constexpr unsigned WRITE_COMBINED = 4, READ_ONLY = 8;

uint64_t allocate_noted(Residence residence, int card, uint64_t bytes) {
  note(format(" card=%d bytes=%lu", card, bytes));
  return allocate(residence, card, bytes).address;
}

std::string place_of(uint64_t address) {
  const Allocation* found = allocation_before(address);
  if (!found || !found->holds(address, 1)) return "host";
  if (found->residence == Residence::DEVICE) return format("card%d", found->card);
  return found->residence == Residence::MANAGED ? "managed" : "host";
}

void fill_noted(uint64_t to, uint32_t value, int element_bytes, uint64_t count) {
  note(format(" bytes=%lu", count * element_bytes));
  fill(to, value, element_bytes, count);
}

}  // namespace

void copy_bytes(uint64_t to, uint64_t from, uint64_t bytes) {
  note(format("\ncopy from=%s to=%s bytes=%lu", place_of(from).c_str(), place_of(to).c_str(), bytes));
  if (bytes) memmove(data_for_copy(to, bytes), data_for_copy(from, bytes), bytes);
}

API(cuMemAlloc_v2, (uint64_t* address, size_t bytes),
    *address = allocate_noted(Residence::DEVICE, current_context().card, bytes))
API(cuMemAllocManaged, (uint64_t* address, size_t bytes, unsigned),
    *address = allocate_noted(Residence::MANAGED, current_context().card, bytes))
API(cuMemHostAlloc, (uint64_t* address, size_t bytes, unsigned flags), {
  *address = allocate_noted(Residence::PINNED, current_context().card, bytes);
  note(format(" write_combined=%d", bool(flags & WRITE_COMBINED)));
})
API(cuMemFree_v2, (uint64_t address), current_card(), release(address))
API(cuMemFreeHost, (uint64_t address), current_card(), release(address))
API(cuMemHostRegister_v2, (void* data, size_t bytes, unsigned flags), {
  note(format(" card=%d bytes=%zu", current_context().card, bytes));
  register_host_memory(data, bytes, flags & READ_ONLY);
})
API(cuMemHostUnregister, (uint64_t address), {
  const Allocation* found = allocation_before(address);
  if (!found || found->address != address) fail(HOST_MEMORY_NOT_REGISTERED, "no range starts at %#lx", address);
  release(address);
})
API(cuMemHostGetDevicePointer_v2, (uint64_t* address, uint64_t host, unsigned),
    allocation_for_kernel(*address = host, 1, current_context().card))
API(cuMemPrefetchAsync, (uint64_t address, size_t bytes, int card, Stream* stream),
    context_of(stream), allocation_for_kernel(address, bytes, card))
API(cuMemGetInfo_v2, (size_t* free, size_t* total),
    *total = settings.memory, *free = settings.memory - bytes_in_use(current_context().card))

API(cuMemPoolCreate, (Pool** pool, const PoolProperties* properties),
    check_card(properties->card), *pool = new Pool{properties->card})
API(cuMemPoolDestroy, (Pool* pool), delete pool)
API(cuMemPoolSetAttribute, (Pool*, int, void*), {})
API(cuMemPoolGetAttribute, (Pool*, int, uint64_t* value), *value = 0)  // a pool keeps nothing that is freed
API(cuMemPoolTrimTo, (Pool*, size_t), {})
API(cuMemAllocFromPoolAsync, (uint64_t* address, size_t bytes, Pool* pool, Stream* stream),
    context_of(stream), *address = allocate_noted(Residence::DEVICE, pool->card, bytes))
API(cuMemFreeAsync, (uint64_t address, Stream*), release(address))

API(cuMemcpy, (uint64_t to, uint64_t from, size_t bytes), current_context(), copy_bytes(to, from, bytes))
API(cuMemcpyHtoD_v2, (uint64_t to, uint64_t from, size_t bytes), current_context(), copy_bytes(to, from, bytes))
API(cuMemcpyDtoH_v2, (uint64_t to, uint64_t from, size_t bytes), current_context(), copy_bytes(to, from, bytes))
API(cuMemcpyAsync, (uint64_t to, uint64_t from, size_t bytes, Stream* stream),
    context_of(stream), copy_bytes(to, from, bytes))
API(cuMemcpyHtoDAsync_v2, (uint64_t to, uint64_t from, size_t bytes, Stream* stream),
    context_of(stream), copy_bytes(to, from, bytes))

API(cuMemsetD8_v2, (uint64_t to, uint8_t value, size_t count), current_context(), fill_noted(to, value, 1, count))
API(cuMemsetD32_v2, (uint64_t to, uint32_t value, size_t count), current_context(), fill_noted(to, value, 4, count))
API(cuMemsetD8Async, (uint64_t to, uint8_t value, size_t count, Stream* stream),
    context_of(stream), fill_noted(to, value, 1, count))
API(cuMemsetD16Async, (uint64_t to, uint16_t value, size_t count, Stream* stream),
    context_of(stream), fill_noted(to, value, 2, count))
API(cuMemsetD32Async, (uint64_t to, uint32_t value, size_t count, Stream* stream),
    context_of(stream), fill_noted(to, value, 4, count))
