// A libvulkan.so.1 before the real one. It holds up every other signal, as a busy host's scheduler does now and then.
#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

static void* real(const char* name) { return dlsym(dlopen(REAL_LOADER, RTLD_NOW), name); }

int vkSignalSemaphore(void* device, void* info) {
  static atomic_int count;
  if (count++ % 2) usleep(2000);
  return ((int (*)(void*, void*))real(__func__))(device, info);
}

int vkGetSemaphoreCounterValue(void* device, void* semaphore, void* value) {
  return ((int (*)(void*, void*, void*))real(__func__))(device, semaphore, value);
}

void* vkGetDeviceProcAddr(void* device, const char* name) {
  if (!strcmp(name, "vkSignalSemaphore")) return vkSignalSemaphore;
  return ((void* (*)(void*, const char*))real(__func__))(device, name);
}

void* vkGetInstanceProcAddr(void* instance, const char* name) {
  if (!strcmp(name, "vkGetDeviceProcAddr")) return vkGetDeviceProcAddr;
  return ((void* (*)(void*, const char*))real(__func__))(instance, name);
}
