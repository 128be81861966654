// Modules, and the limits within which their kernels are launched.
#include <cstring>

#include "../memory.h"
#include "api.h"

namespace {

struct Module {
  Program program;
  std::vector<Function> functions = {};
};

constexpr int MAX_DYNAMIC_SHARED_ATTRIBUTE = 8;

void check_program(const Program& program) {
  int own = settings.architecture.number;
  if (program.version > settings.ptx_version)
    fail(UNSUPPORTED_PTX_VERSION, "PTX %.1f is later than the driver's %.1f", program.version / 10.0,
         settings.ptx_version / 10.0);
  if (program.target > own || (program.is_for_target_only && program.target != own))
    fail(INVALID_PTX, "PTX for sm_%d does not run on sm_%d", program.target, own);
  for (const Kernel& kernel : program.kernels)
    if (kernel.static_shared_bytes > DEFAULT_SHARED_BYTES)
      fail(INVALID_PTX, "%s has %u bytes of static shared memory", kernel.name.c_str(), kernel.static_shared_bytes);
}

Module* load_module(const char* ptx) {
  Context& context = current_context();
  note(format(" card=%d bytes=%zu", context.card, strlen(ptx)));
  Program program = parse(ptx, context.card);
  check_program(program);
  Module* module = new Module{std::move(program)};
  for (const Kernel& kernel : module->program.kernels)
    module->functions.push_back({&kernel, &context, DEFAULT_SHARED_BYTES - kernel.static_shared_bytes});
  return module;
}

Function* function_named(Module& module, const char* name) {
  for (Function& each : module.functions)
    if (each.kernel->name == name) return &each;
  fail(NOT_FOUND, "the module has no kernel %s", name);
}

}  // namespace

Launch checked_launch(const Function& function, const uint32_t* sizes, void** arguments) {
  const Kernel& kernel = *function.kernel;
  const char* name = kernel.name.c_str();
  Launch launch{{sizes[0], sizes[1], sizes[2]}, {sizes[3], sizes[4], sizes[5]}, sizes[6], {}};
  for (int axis = 0; axis < 3; ++axis) {
    uint32_t blocks = launch.grid[axis], threads = launch.block[axis], required = kernel.required_block[axis];
    if (!blocks || blocks > MAX_GRID[axis]) fail(INVALID_VALUE, "%s has a grid of %u in %c", name, blocks, "xyz"[axis]);
    if (!threads || threads > MAX_BLOCK[axis] || (required && threads != required))
      fail(INVALID_VALUE, "%s has a block of %u in %c", name, threads, "xyz"[axis]);
  }
  if (uint32_t threads = sizes[3] * sizes[4] * sizes[5]; threads > std::min(MAX_THREADS, kernel.max_threads))
    fail(INVALID_VALUE, "%s has a block of %u threads", name, threads);
  if (launch.dynamic_shared_bytes > function.max_dynamic_shared_bytes)
    fail(INVALID_VALUE, "%s has %u bytes of dynamic shared memory, but has asked for only %u", name,
         launch.dynamic_shared_bytes, function.max_dynamic_shared_bytes);
  launch.parameters.resize(kernel.parameter_bytes);
  for (auto [offset, bytes] : kernel.parameters) memcpy(&launch.parameters[offset], *arguments++, bytes);
  return launch;
}

void run_kernel(const Function& function, const Launch& launch, Context& context) {
  const Kernel& kernel = *function.kernel;
  if (function.context != &context)
    fail(INVALID_HANDLE, "%s was loaded on card %d, but is launched on card %d", kernel.name.c_str(),
         function.context->card, context.card);
  note(format("\nkernel name=%s card=%d grid=%u,%u,%u block=%u,%u,%u shared=%u", kernel.name.c_str(), context.card,
              launch.grid[0], launch.grid[1], launch.grid[2], launch.block[0], launch.block[1], launch.block[2],
              kernel.static_shared_bytes + launch.dynamic_shared_bytes));
  try {
    note(format(" instructions=%lu", execute(kernel, launch, context.card, settings.backwards)));
  } catch (Error& error) {
    throw context.fault = error;
  }
}

API(cuModuleLoadData, (Module** module, const char* ptx), *module = load_module(ptx))
API(cuModuleLoadDataEx, (Module** module, const char* ptx, unsigned, int*, void**), *module = load_module(ptx))
API(cuModuleUnload, (Module* module), {
  for (uint64_t address : module->program.variables) release(address);
  delete module;
})
API(cuModuleGetFunction, (Function** function, Module* module, const char* name),
    *function = function_named(*module, name))

API(cuFuncSetAttribute, (Function* function, int attribute, int bytes), {
  if (attribute != MAX_DYNAMIC_SHARED_ATTRIBUTE) fail(NOT_SUPPORTED, "the attribute %d is not simulated", attribute);
  const Kernel& kernel = *function->kernel;
  if (bytes < 0 || kernel.static_shared_bytes + bytes > settings.architecture.shared_kib << 10)
    fail(INVALID_VALUE, "%s asks for %u bytes of shared memory, but sm_%d has %u KiB", kernel.name.c_str(),
         kernel.static_shared_bytes + bytes, settings.architecture.number, settings.architecture.shared_kib);
  function->max_dynamic_shared_bytes = bytes;
})

API(cuLaunchKernel, (Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                     unsigned block_y, unsigned block_z, unsigned shared, Stream* stream, void** arguments, void** extra), {
  if (extra) fail(NOT_SUPPORTED, "packed arguments are not simulated");
  uint32_t sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared};
  run_kernel(*function, checked_launch(*function, sizes, arguments), context_of(stream));
})
