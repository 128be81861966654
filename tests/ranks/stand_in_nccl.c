// A stand-in for NCCL, for ranks on one host under tools/simulated-cuda, whose driver runs everything at once.
// Each pair of ranks has a named pipe, in the folder that the id names. A message starts with its kind and size,
// so ranks that disagree about the order of their collectives get an error.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes);
int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes);

enum { MAX_RANKS = 8, INVALID_USAGE = 5, FLOAT32 = 7, SUM = 0 };
enum kind { SEND, ALL_REDUCE };
typedef struct { char folder[128]; } id;
typedef struct { int rank, count, to[MAX_RANKS], from[MAX_RANKS]; } communicator;

static size_t bytes_of(size_t count, int type) { return count * (size_t[]){1, 1, 4, 4, 8, 8, 2, 4, 8}[type]; }

static int open_pipe(const id* name, int from, int to) {
  char path[160];
  snprintf(path, sizeof path, "%s/%d-%d", name->folder, from, to);
  mkfifo(path, 0600);
  return open(path, O_RDWR);
}

static int read_all(int pipe, char* into, size_t bytes) {
  for (ssize_t got; bytes; into += got, bytes -= got)
    if ((got = read(pipe, into, bytes)) <= 0) return 1;
  return 0;
}

static int put(int pipe, enum kind kind, const void* data, size_t bytes) {
  size_t head[] = {kind, bytes};
  return write(pipe, head, sizeof head) != sizeof head || write(pipe, data, bytes) != (ssize_t)bytes;
}

static int get(int pipe, enum kind kind, void* data, size_t bytes) {
  size_t head[2];
  return read_all(pipe, (char*)head, sizeof head) || head[0] != kind || head[1] != bytes || read_all(pipe, data, bytes);
}

int ncclGetVersion(int* version) { return *version = 22000, 0; }
const char* ncclGetErrorString(int error) { return (void)error, "the ranks disagree"; }

int ncclGetUniqueId(id* name) {
  snprintf(name->folder, sizeof name->folder, "%s/XXXXXX", getenv("STAND_IN_NCCL_FOLDER"));
  return mkdtemp(name->folder) ? 0 : INVALID_USAGE;
}

int ncclCommInitRankConfig(communicator** made, int count, id name, int rank, void* config) {
  communicator* c = *made = malloc(sizeof *c);
  *c = (communicator){.rank = rank, .count = count};
  for (int peer = 0; peer < count; ++peer)
    if ((c->to[peer] = open_pipe(&name, rank, peer)) < 0 || (c->from[peer] = open_pipe(&name, peer, rank)) < 0)
      return INVALID_USAGE;
  return (void)config, 0;
}

int ncclCommDestroy(communicator* c) {
  for (int peer = 0; peer < c->count; ++peer) close(c->to[peer]), close(c->from[peer]);
  return free(c), 0;
}

int ncclSend(const void* from, size_t count, int type, int peer, communicator* c) {
  size_t bytes = bytes_of(count, type);
  void* data = malloc(bytes);
  int failed = !data || !bytes || cuMemcpyDtoH_v2(data, from, bytes) || put(c->to[peer], SEND, data, bytes);
  return free(data), failed * INVALID_USAGE;
}

int ncclRecv(void* to, size_t count, int type, int peer, communicator* c) {
  size_t bytes = bytes_of(count, type);
  void* data = malloc(bytes);
  int failed = !data || get(c->from[peer], SEND, data, bytes) || cuMemcpyHtoD_v2(to, data, bytes);
  return free(data), failed * INVALID_USAGE;
}

// Rank 0 adds, and sends the sum back.
int ncclAllReduce(const void* from, void* to, size_t count, int type, int operation, communicator* c) {
  size_t bytes = bytes_of(count, type);
  float *sum = malloc(bytes), *part = malloc(bytes);
  int failed = !sum || !part || type != FLOAT32 || operation != SUM || cuMemcpyDtoH_v2(sum, from, bytes);
  if (c->rank) failed = failed || put(c->to[0], ALL_REDUCE, sum, bytes) || get(c->from[0], ALL_REDUCE, sum, bytes);
  for (int peer = 1; !c->rank && !failed && peer < c->count; ++peer) {
    failed = get(c->from[peer], ALL_REDUCE, part, bytes);
    for (size_t i = 0; i < count; ++i) sum[i] += part[i];
  }
  for (int peer = 1; !c->rank && !failed && peer < c->count; ++peer) failed = put(c->to[peer], ALL_REDUCE, sum, bytes);
  failed = failed || cuMemcpyHtoD_v2(to, sum, bytes);
  return free(sum), free(part), failed * INVALID_USAGE;
}

#define GIVES(result, name) int nccl##name(void) { return result; }
GIVES(0, GroupStart) GIVES(0, GroupEnd) GIVES(0, CommFinalize)
// IREE looks these up.
#define UNUSED(name) GIVES(INVALID_USAGE, name)
UNUSED(CommInitRank) UNUSED(CommInitAll) UNUSED(CommSplit) UNUSED(CommAbort) UNUSED(GetLastError)
UNUSED(CommGetAsyncError) UNUSED(CommCount) UNUSED(CommCuDevice) UNUSED(CommUserRank) UNUSED(RedOpCreatePreMulSum)
UNUSED(RedOpDestroy) UNUSED(Reduce) UNUSED(Bcast) UNUSED(Broadcast) UNUSED(ReduceScatter) UNUSED(AllGather)
