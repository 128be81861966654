// Graphs. Nodes run in the order in which they were added, which keeps every dependency.
#include "../memory.h"
#include "api.h"

namespace {

using Node = std::function<void(Context&)>;
using Graph = std::vector<Node>;

struct KernelNode {
  Function* function;
  uint32_t grid_block_and_shared[7];
  void **arguments, **extra;
};

struct CopySide {
  size_t x, y, z, level;
  int memory_type;
  uint64_t host, device, array, reserved;
  size_t pitch, height;

  uint64_t address() const { return (memory_type == 1 ? host : device) + x; }
};

struct CopyNode {
  CopySide from, to;
  size_t bytes, height, depth;
};

struct FillNode {
  uint64_t to;
  size_t pitch;
  uint32_t value, element_bytes;
  size_t count, height;
};

// A node's handle is only ever given back as a dependency.
void add_node(void** handle, Graph* graph, Node node) {
  graph->push_back(node);
  *handle = (void*)graph->size();
}

void check_one_row(size_t length, size_t rows) {
  if (!length) fail(INVALID_VALUE, "a node of no bytes");
  if (rows != 1) fail(NOT_SUPPORTED, "nodes of several rows are not simulated");
}

}  // namespace

API(cuGraphCreate, (Graph** graph, unsigned), *graph = new Graph)
API(cuGraphDestroy, (Graph* graph), delete graph)
API(cuGraphAddEmptyNode, (void** node, Graph* graph, void**, size_t), add_node(node, graph, [](Context&) {}))

API(cuGraphAddKernelNode, (void** node, Graph* graph, void**, size_t, const KernelNode* given), {
  Function* function = given->function;
  if (int card = current_context().card; card != function->context->card)
    fail(INVALID_HANDLE, "a kernel of card %d is added to a graph on card %d", function->context->card, card);
  Launch launch = checked_launch(*function, given->grid_block_and_shared, given->arguments);
  add_node(node, graph, [=](Context& context) { run_kernel(*function, launch, context); });
})
API(cuGraphAddMemcpyNode, (void** node, Graph* graph, void**, size_t, const CopyNode* given, Context*), {
  check_one_row(given->bytes, given->height * given->depth);
  add_node(node, graph, [copy = *given](Context&) { copy_bytes(copy.to.address(), copy.from.address(), copy.bytes); });
})
API(cuGraphAddMemsetNode, (void** node, Graph* graph, void**, size_t, const FillNode* given, Context*), {
  check_one_row(given->count, given->height);
  add_node(node, graph, [set = *given](Context&) { fill(set.to, set.value, set.element_bytes, set.count); });
})

API(cuGraphInstantiate_v2, (Graph** executable, Graph* graph, void**, char*, size_t),
    current_context(), *executable = new Graph(*graph))
API(cuGraphExecDestroy, (Graph* executable), delete executable)
API(cuGraphLaunch, (Graph* executable, Stream* stream), {
  Context& context = context_of(stream);
  if (!executable) fail(INVALID_VALUE, "the graph was not instantiated");
  for (const Node& node : *executable) node(context);
})
