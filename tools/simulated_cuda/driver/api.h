// What the driver's functions share. They have the names and the signatures of NVIDIA's.
//
// Work is done before the call that asks for it returns, under one lock. So streams and events order nothing,
// but each belongs to a context, as on a card.
#pragma once
#include <functional>

#include "../error.h"
#include "../program.h"
#include "settings.h"

// A card's primary context, which is the only kind here.
struct Context {
  int card = 0, references = 0;
  Error fault = {SUCCESS, ""};  // a kernel's, which fails all later work until the context is released
};

struct Stream { Context* context; };

struct Function {
  const Kernel* kernel;
  Context* context;
  uint32_t max_dynamic_shared_bytes;
};

// Runs a function's body, logs the call, and turns an Error into its code.
int driver_call(const char* name, const std::function<void()>& body);
#define API(name, parameters, ...) \
  extern "C" __attribute__((visibility("default"))) int name parameters { return driver_call(#name, [&] { __VA_ARGS__; }); }

// Adds to the call's line in the log.
void note(const std::string& detail);

Context& current_context();
int current_card();  // also after a fault, so that a test can free its memory
Context& context_of(Stream* stream);  // the default streams are the current context's
void check_card(int card);

Launch checked_launch(const Function& function, const uint32_t* grid_block_and_shared, void** arguments);
void run_kernel(const Function& function, const Launch& launch, Context& context);
void copy_bytes(uint64_t to, uint64_t from, uint64_t bytes);
