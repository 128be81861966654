// Graphs. Nodes run in the order in which they were added, or backwards as far as their dependencies allow.
#include <set>

#include "../memory.h"
#include "api.h"

namespace {

using Work = std::function<void(Context&)>;

// Its handle is its place in the graph, from 1.
struct Node {
  Work work;
  std::set<size_t, std::greater<>> dependencies;
};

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

void add_node(size_t* handle, Graph* graph, const size_t* after, size_t count, Work work) {
  Node node{work, {}};
  for (size_t at = 0; at < count; ++at)
    if (!after[at] || after[at] > graph->size() || !node.dependencies.insert(after[at]).second)
      fail(INVALID_VALUE, "a dependency is repeated, or is no node of the graph");
  graph->push_back(node);
  *handle = graph->size();
}

void run_once(const Graph& graph, size_t handle, std::set<size_t>& done, Context& context) {
  if (!done.insert(handle).second) return;
  for (size_t each : graph[handle - 1].dependencies) run_once(graph, each, done, context);
  graph[handle - 1].work(context);
}

void check_one_row(size_t length, size_t rows) {
  if (!length) fail(INVALID_VALUE, "a node of no bytes");
  if (rows != 1) fail(NOT_SUPPORTED, "nodes of several rows are not simulated");
}

}  // namespace

API(cuGraphCreate, (Graph** graph, unsigned), *graph = new Graph)
API(cuGraphDestroy, (Graph* graph), delete graph)
API(cuGraphAddEmptyNode, (size_t* node, Graph* graph, const size_t* after, size_t count),
    add_node(node, graph, after, count, [](Context&) {}))

API(cuGraphAddKernelNode, (size_t* node, Graph* graph, const size_t* after, size_t count, const KernelNode* given), {
  Function* function = given->function;
  if (int card = current_context().card; card != function->context->card)
    fail(INVALID_HANDLE, "a kernel of card %d is added to a graph on card %d", function->context->card, card);
  Launch launch = checked_launch(*function, given->grid_block_and_shared, given->arguments);
  add_node(node, graph, after, count, [=](Context& context) { run_kernel(*function, launch, context); });
})
API(cuGraphAddMemcpyNode, (size_t* node, Graph* graph, const size_t* after, size_t count, const CopyNode* given, Context*), {
  check_one_row(given->bytes, given->height * given->depth);
  add_node(node, graph, after, count,
           [copy = *given](Context&) { copy_bytes(copy.to.address(), copy.from.address(), copy.bytes); });
})
API(cuGraphAddMemsetNode, (size_t* node, Graph* graph, const size_t* after, size_t count, const FillNode* given, Context*), {
  check_one_row(given->count, given->height);
  add_node(node, graph, after, count,
           [set = *given](Context&) { fill(set.to, set.value, set.element_bytes, set.count); });
})

API(cuGraphInstantiate_v2, (Graph** executable, Graph* graph, void**, char*, size_t),
    current_context(), *executable = new Graph(*graph))
API(cuGraphExecDestroy, (Graph* executable), delete executable)
API(cuGraphLaunch, (Graph* executable, Stream* stream), {
  Context& context = context_of(stream);
  if (!executable) fail(INVALID_VALUE, "the graph was not instantiated");
  std::set<size_t> done;
  for (size_t at = 0, count = executable->size(); at < count; ++at)
    run_once(*executable, settings.backwards ? count - at : at + 1, done, context);
})
