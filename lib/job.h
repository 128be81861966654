// What the exchanges and the heartbeat of one rank share. Neither needs MPI's headers: the runtime hands over
// its functions and handles, so one build serves every MPI.
#pragma once
#define _POSIX_C_SOURCE 200809L
#include <stdint.h>
#include <time.h>

typedef uintptr_t handle;  // an int in MPICH, a pointer in Open MPI
typedef int64_t mpi_status[16];

// As runtime/device/plugin.py fills it.
struct mpi {
  int (*isend)(const void*, int, handle, int, int, handle, handle*);
  int (*irecv)(void*, int, handle, int, int, handle, handle*);
  int (*iallreduce)(const void*, void*, int, handle, handle, handle, handle*);
  int (*test)(handle*, int*, void*);
  int (*abort)(handle, int);
  void* in_place;
  handle byte, float32, sum, exchanges, beats;
};
extern struct mpi kvpass_mpi;

// Fails the exchange that is waiting, and all later ones. The first reason stays.
void kvpass_fail(const char* reason);
// Null while all is well.
const char* kvpass_failure(void);

static inline int64_t nanoseconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline void sleep_for(long less_than_a_second) { nanosleep(&(struct timespec){0, less_than_a_second}, 0); }
