// An IREE executable plugin, through which a rank's module calls MPI. It needs none of IREE's headers.
#include "job.h"

#include <sched.h>
#include <stddef.h>
#include <string.h>

// As targets/cpu/lower_exchanges.py numbers and fills them.
enum kind { SEND_TO, RECEIVE_FROM, SUM_RANKS };
struct exchange {
  int64_t kind, peer, bytes;
  const char* sent;  // null if this rank has no part of a sum
  char* received;
};

enum { MAX_BYTES = 1 << 30, YIELD_NANOSECONDS = 5000000, SLEEP_NANOSECONDS = 50000, NOT_FOUND = 5 };

// MPI_Wait would keep a core that another rank may need, and could not be called off.
static int wait_for(handle* request) {
  mpi_status status;
  int64_t start = nanoseconds();
  for (int is_done = 0; !kvpass_failure();) {
    if (kvpass_mpi.test(request, &is_done, status)) return 1;
    if (is_done) return 0;
    if (nanoseconds() - start < YIELD_NANOSECONDS) sched_yield();
    else sleep_for(SLEEP_NANOSECONDS);
  }
  return 1;
}

static int begin(const struct exchange* e, int64_t at, int bytes, handle* request) {
  const struct mpi mpi = kvpass_mpi;
  if (e->kind == SEND_TO) return mpi.isend(e->sent + at, bytes, mpi.byte, e->peer, 0, mpi.exchanges, request);
  char* received = e->received + at;
  if (e->kind == RECEIVE_FROM) return mpi.irecv(received, bytes, mpi.byte, e->peer, 0, mpi.exchanges, request);
  if (!e->sent) memset(received, 0, bytes);
  const void* part = e->sent ? e->sent + at : mpi.in_place;
  return mpi.iallreduce(part, received, bytes / sizeof(float), mpi.float32, mpi.sum, mpi.exchanges, request);
}

static int exchange(void* arguments, void* context, void* reserved) {
  (void)context, (void)reserved;
  const struct exchange* e = *(const struct exchange**)arguments;
  for (int64_t at = 0; at < e->bytes; at += MAX_BYTES) {  // MPI counts in an int
    handle request = 0;
    int bytes = e->bytes - at < MAX_BYTES ? e->bytes - at : MAX_BYTES;
    if (kvpass_failure() || !kvpass_mpi.test || begin(e, at, bytes, &request) || wait_for(&request)) return 1;
  }
  return 0;
}

// The rest is version 1 of IREE's executable_plugin.h.
struct imports {
  size_t count;
  const char* const* names;
  int (**functions)(void*, void*, void*);
  void** contexts;
};

static void* load(const void* environment, size_t count, const void* parameters, void** self) {
  (void)environment, (void)count, (void)parameters;
  *self = NULL;
  return NULL;
}

static void unload(void* self) { (void)self; }

static void* resolve(void* self, const struct imports* imports, uint32_t* resolution) {
  (void)self;
  *resolution = 0;
  for (size_t i = 0; i < imports->count; ++i) {
    if (imports->functions[i]) continue;
    if (strcmp(imports->names[i], "kvpass_exchange")) return (void*)NOT_FOUND;
    imports->functions[i] = exchange;
  }
  return NULL;
}

static const struct header {
  uint32_t version;
  const char *name, *description;
  uint32_t features, sanitizer;
  uint64_t reserved[8];
} header = {.version = 1, .name = "kvpass", .description = "exchanges between ranks"};

static const struct {
  const struct header* header;
  void* (*load)(const void*, size_t, const void*, void**);
  void (*unload)(void*);
  void* (*resolve)(void*, const struct imports*, uint32_t*);
} plugin = {&header, load, unload, resolve};

const void* iree_hal_executable_plugin_query(uint32_t newest_version, void* reserved) {
  (void)reserved;
  return newest_version >= header.version ? &plugin : NULL;
}
