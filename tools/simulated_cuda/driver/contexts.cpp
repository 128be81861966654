// Cards, their contexts, streams and events.
#include <chrono>
#include <cstring>

#include "api.h"

namespace {

struct Event {
  Context* context;
  std::chrono::steady_clock::time_point time = {};
};

Context* contexts = new Context[MAX_CARDS];
thread_local Context* context_stack[16];
thread_local int stack_depth;

Context* top_context() { return stack_depth ? context_stack[stack_depth - 1] : nullptr; }

void push_context(Context* context) {
  if (stack_depth == std::ssize(context_stack)) fail(INVALID_VALUE, "too many contexts were pushed");
  context_stack[stack_depth++] = context;
}

Context& usable(Context* context) {
  if (!context) fail(INVALID_CONTEXT, "this thread has no current context");
  if (!context->references) fail(INVALID_CONTEXT, "the context of card %d has been released", context->card);
  if (context->fault.code) throw context->fault;
  return *context;
}

int attribute_of(int attribute) {
  const Architecture& architecture = settings.architecture;
  switch (attribute) {
    case 1: return MAX_THREADS;
    case 2: case 3: case 4: return MAX_BLOCK[attribute - 2];
    case 5: case 6: case 7: return MAX_GRID[attribute - 5];
    case 8: return DEFAULT_SHARED_BYTES;
    case 10: return WARP_SIZE;
    case 16: return architecture.multiprocessors;
    case 75: return architecture.number / 10;
    case 76: return architecture.number % 10;
    case 97: return architecture.shared_kib << 10;
    case 41:   // unified addressing
    case 89:   // concurrent access to managed memory
    case 113:  // read-only registration of host memory
    case 115:  // memory pools
      return 1;
    default: fail(NOT_SUPPORTED, "the device attribute %d is not simulated", attribute);
  }
}

}  // namespace

Context& current_context() { return usable(top_context()); }

int current_card() { return (top_context() ? *top_context() : current_context()).card; }

Context& context_of(Stream* stream) { return uintptr_t(stream) <= 2 ? current_context() : usable(stream->context); }

void check_card(int card) {
  if (card < 0 || card >= settings.cards) fail(INVALID_DEVICE, "there is no card %d", card);
}

API(cuInit, (unsigned), {
  read_settings();
  if (!settings.cards) fail(NO_DEVICE, "there is no card");
})
API(cuDeviceGetCount, (int* count), *count = settings.cards)
API(cuDeviceGet, (int* device, int card), check_card(*device = card))
API(cuDeviceGetName, (char* name, int size, int), snprintf(name, size, "simulated sm_%d", settings.architecture.number))
API(cuDeviceGetUuid, (char* uuid, int card), memset(uuid, card + 1, 16))
API(cuDeviceGetAttribute, (int* value, int attribute, int card), check_card(card), *value = attribute_of(attribute))
API(cuDeviceTotalMem_v2, (size_t* bytes, int), *bytes = settings.memory)

API(cuDevicePrimaryCtxRetain, (Context** context, int card), {
  check_card(card);
  *context = &contexts[card];
  contexts[card].card = card;
  ++contexts[card].references;
})
API(cuDevicePrimaryCtxRelease_v2, (int card), {
  if (card < 0 || card >= MAX_CARDS || !contexts[card].references) fail(INVALID_CONTEXT, "it was not retained");
  if (!--contexts[card].references) contexts[card].fault.code = SUCCESS;
})
API(cuCtxSetCurrent, (Context* context), {
  if (stack_depth) --stack_depth;
  if (context) push_context(context), note(format(" card=%d", context->card));
})
API(cuCtxGetCurrent, (Context** context), *context = top_context())
API(cuCtxGetDevice, (int* card), *card = current_card())
API(cuCtxPushCurrent_v2, (Context* context), push_context(context))
API(cuCtxPopCurrent_v2, (Context** context), {
  if (!stack_depth) fail(INVALID_CONTEXT, "this thread has no current context");
  if (context) *context = top_context();
  --stack_depth;
})
API(cuCtxSynchronize, (), current_context())

API(cuStreamCreate, (Stream** stream, unsigned), *stream = new Stream{&current_context()})
API(cuStreamDestroy_v2, (Stream* stream), delete stream)
API(cuStreamSynchronize, (Stream* stream), context_of(stream))
API(cuStreamWaitEvent, (Stream* stream, Event*, unsigned), context_of(stream))
API(cuLaunchHostFunc, (Stream* stream, void (*function)(void*), void* data), context_of(stream), function(data))

API(cuEventCreate, (Event** event, unsigned), *event = new Event{&current_context()})
API(cuEventDestroy_v2, (Event* event), delete event)
API(cuEventRecord, (Event* event, Stream* stream), {
  if (int card = context_of(stream).card; card != event->context->card)
    fail(INVALID_HANDLE, "an event of card %d is recorded on card %d", event->context->card, card);
  event->time = std::chrono::steady_clock::now();
})
API(cuEventQuery, (Event* event), usable(event->context))
API(cuEventSynchronize, (Event* event), usable(event->context))
API(cuEventElapsedTime, (float* milliseconds, Event* start, Event* end),
    *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count())
