// What is simulated. Each cuInit reads it from the environment, where tools/simulated-cuda puts its options.
#pragma once
#include <cstdint>
#include <cstdio>

constexpr int MAX_CARDS = 16;
constexpr uint32_t MAX_GRID[] = {0x7FFFFFFF, 65535, 65535}, MAX_BLOCK[] = {1024, 1024, 64}, MAX_THREADS = 1024;
constexpr uint32_t DEFAULT_SHARED_BYTES = 48 << 10;  // a kernel must ask for more

struct Architecture {
  int number;  // 86 for sm_86
  uint32_t shared_kib;
  int multiprocessors;  // of one such card
};

struct Settings {
  Architecture architecture = {};
  int cards = 0;
  uint64_t memory = 0;
  int ptx_version = 0;
  bool backwards = false;
  FILE* log = nullptr;
};

extern Settings settings;
void read_settings();
