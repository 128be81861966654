// Stands between IREE and the Vulkan loader, and keeps a timeline semaphore's signals from going backwards.
//
// IREE 3.14's threads draw a value and then signal it, with no lock around the two. A thread that is preempted in
// between signals less than the semaphore has reached, which Vulkan forbids and Mesa reports as a lost device. The
// larger value has already woken every waiter, so the late signal is dropped.
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>

typedef void (*function)(void);
typedef function (*lookup)(void* handle, const char* name);

struct signal_info {  // VkSemaphoreSignalInfo
  int32_t type;
  const void* next;
  uint64_t semaphore, value;
};

// The loader's own, which dispatch to the driver of the device that they are given.
static lookup instance_function, device_function;
static int (*read_counter)(void* device, uint64_t semaphore, uint64_t* value);
static int (*signal_semaphore)(void* device, const struct signal_info* info);
static pthread_mutex_t signalling = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) static void open_loader(void) {
  void* loader = dlopen("libvulkan.so.1", RTLD_NOW);
  if (!loader) return;
  instance_function = dlsym(loader, "vkGetInstanceProcAddr");
  device_function = dlsym(loader, "vkGetDeviceProcAddr");
  read_counter = dlsym(loader, "vkGetSemaphoreCounterValue");
  signal_semaphore = dlsym(loader, "vkSignalSemaphore");
}

static int signal_unless_passed(void* device, const struct signal_info* info) {
  uint64_t reached;
  pthread_mutex_lock(&signalling);
  int result = read_counter(device, info->semaphore, &reached);
  if (!result && reached < info->value) result = signal_semaphore(device, info);
  pthread_mutex_unlock(&signalling);
  return result;
}

static function get_device_function(void* device, const char* name) {
  return strcmp(name, "vkSignalSemaphore") ? device_function(device, name) : (function)signal_unless_passed;
}

function vkGetInstanceProcAddr(void* instance, const char* name) {
  if (!signal_semaphore) return NULL;  // no loader, or one before Vulkan 1.2, which IREE cannot use
  return strcmp(name, "vkGetDeviceProcAddr") ? instance_function(instance, name) : (function)get_device_function;
}
