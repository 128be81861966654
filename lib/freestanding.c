// Even in freestanding code, a compiler may call these to fill or copy a large variable.
#include <stddef.h>

#define FALLBACK __attribute__((weak, visibility("hidden")))

FALLBACK void *memset(void *to, int byte, size_t count) {
  for (size_t at = 0; at < count; at++) ((volatile char *)to)[at] = byte;
  return to;
}

FALLBACK void *memcpy(void *to, const void *from, size_t count) {
  for (size_t at = 0; at < count; at++) ((volatile char *)to)[at] = ((const char *)from)[at];
  return to;
}
