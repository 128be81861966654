// How a call is found, logged and failed.
#include <dlfcn.h>

#include <cstring>
#include <mutex>

#include "api.h"

namespace {

std::recursive_mutex driver_lock;
auto& details = *new std::string;
// IREE asks for an error's text on the thread that met it, and puts that into its own message.
thread_local char last_message[1024];

const char* name_of(int code) {
#define X(name, number) if (code == number) return "CUDA_ERROR_" #name;
  CUDA_ERRORS(X)
#undef X
  return code ? "CUDA_ERROR_UNKNOWN" : "CUDA_SUCCESS";
}

// Other errors are printed too, as IREE ignores some results. It registers a file once for each card, and
// copies through a buffer of its own where that fails.
bool is_routine(Code code) {
  return code == OUT_OF_MEMORY || code == NO_DEVICE || code == HOST_MEMORY_ALREADY_REGISTERED ||
         code == HOST_MEMORY_NOT_REGISTERED;
}

int unknown_function() {
  return driver_call("unknown", [] { fail(NOT_SUPPORTED, "a driver function that is not simulated was called"); });
}

void* own_symbol(const std::string& name) {
  Dl_info self;
  dladdr((void*)unknown_function, &self);
  static void* library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  return dlsym(library, name.c_str());
}

}  // namespace

void note(const std::string& detail) {
  if (settings.log) details += detail;
}

int driver_call(const char* name, const std::function<void()>& body) {
  std::lock_guard held(driver_lock);
  Code code = SUCCESS;
  details.clear();
  try {
    if (!settings.architecture.number && strcmp(name, "cuInit")) fail(NOT_INITIALIZED, "cuInit was not called");
    body();
  } catch (Error& error) {
    code = error.code;
    snprintf(last_message, sizeof last_message, "%s", error.message.c_str());
    note(format("\n%s %s %s", is_routine(code) ? "refused" : "error", name_of(code), last_message));
    if (!is_routine(code)) fprintf(stderr, "simulated CUDA: %s: %s\n", name, last_message);
  }
  if (settings.log) {
    fprintf(settings.log, "%.*s%s\n", int(strcspn(name, "_")), name, details.c_str());
    fflush(settings.log);
  }
  return code;
}

#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorName(int code, const char** name) { return *name = name_of(code), SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = last_message, SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = 12090, SUCCESS; }

int cuGetProcAddress(const char* name, void** function, int, uint64_t) {
  *function = own_symbol(format("%s_v2", name)) ?: own_symbol(name) ?: (void*)unknown_function;
  return SUCCESS;
}
}
#pragma GCC visibility pop
