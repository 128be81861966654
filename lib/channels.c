// IREE learns a GPU rank's number, and passes NCCL's id around, through a `libmpi.so` that must be Open MPI.
// This library has that name and those few symbols, and asks the job, which may run on any MPI.
#include <stdio.h>

static int own_rank, rank_count;
static int (*broadcast)(void* bytes, int count);
char ompi_mpi_byte, ompi_mpi_comm_world;

void kvpass_use_job(int rank, int count, int (*from_rank_0)(void*, int)) {
  own_rank = rank, rank_count = count, broadcast = from_rank_0;
}

int MPI_Initialized(int* flag) { return *flag = 1, 0; }
int MPI_Comm_rank(void* world, int* rank) { return (void)world, *rank = own_rank, 0; }
int MPI_Comm_size(void* world, int* count) { return (void)world, *count = rank_count, 0; }

int MPI_Bcast(void* bytes, int count, void* type, int root, void* world) {
  return type != &ompi_mpi_byte || root || world != &ompi_mpi_comm_world || broadcast(bytes, count);
}

int MPI_Error_class(int error, int* kind) { return *kind = error, 0; }
int MPI_Error_string(int error, char* text, int* length) {
  return (void)error, *length = sprintf(text, "the job has failed"), 0;
}

// IREE looks these up, and has no cause to call them.
int MPI_Init(void) { return 1; }
int MPI_Finalize(void) { return 1; }
int MPI_Comm_split(void) { return 1; }
