// The driver's error codes, and the exception that carries one out of the simulator.
#pragma once
#include <string>

#define CUDA_ERRORS(X)                                                                                      \
  X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100) X(INVALID_DEVICE, 101)    \
  X(INVALID_CONTEXT, 201) X(INVALID_PTX, 218) X(UNSUPPORTED_PTX_VERSION, 222) X(INVALID_HANDLE, 400)        \
  X(NOT_FOUND, 500) X(ILLEGAL_ADDRESS, 700) X(HOST_MEMORY_ALREADY_REGISTERED, 712)                          \
  X(HOST_MEMORY_NOT_REGISTERED, 713) X(MISALIGNED_ADDRESS, 716) X(LAUNCH_FAILED, 719) X(NOT_SUPPORTED, 801)

enum Code {
  SUCCESS = 0,
#define X(name, number) name = number,
  CUDA_ERRORS(X)
#undef X
};

struct Error {
  Code code;
  std::string message;
};

__attribute__((format(printf, 1, 2))) std::string format(const char* pattern, ...);
[[noreturn]] __attribute__((cold, format(printf, 2, 3))) void fail(Code code, const char* pattern, ...);
