// A module's PTX, decoded once into instructions that each act on a whole warp.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

constexpr int WARP_SIZE = 32;
using Mask = uint32_t;  // a bit for each lane
constexpr Mask ALL_LANES = ~Mask{0};

// An index into a warp's registers. Literals and special registers get one too, so every operand is alike.
using Register = uint32_t;
enum Special : Register {
  TID_X, TID_Y, TID_Z, NTID_X, NTID_Y, NTID_Z, CTAID_X, CTAID_Y, CTAID_Z, NCTAID_X, NCTAID_Y, NCTAID_Z,
  LANE_ID, WARP_ID, DYNAMIC_SHARED_SIZE, SINK, FIRST_DECLARED, NO_REGISTER = ~Register{0}
};

enum class Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAM };
enum class Flow { NEXT, BRANCH, EXIT, BARRIER };

struct Instruction;
struct Warp;
using Action = void (*)(const Instruction&, Warp&, Mask active);

struct Instruction {
  Action action = nullptr;
  Action wrapped = nullptr;  // what `action` calls, where that only adds a rounding mode or the like
  Flow flow = Flow::NEXT;
  Register guard = NO_REGISTER;
  bool guard_is_negated = false;
  Register members = NO_REGISTER;  // holds the lanes that must arrive here together
  Register operands[14] = {};      // in PTX's order, with vectors flattened
  int64_t offsets[2] = {};         // of its addresses
  Space space = Space::GENERIC;
  int bytes = 0, count = 0, mode = 0;  // of an element; of a vector's elements; whatever else the action needs
  int target = 0;                      // of a branch
  int line = 0;
};

struct Kernel {
  struct Parameter { uint32_t offset, bytes; };
  struct Constant { Register where; uint64_t value; };

  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Instruction> code;
  std::vector<Constant> constants;
  Register registers = FIRST_DECLARED;
  uint32_t parameter_bytes = 0, static_shared_bytes = 0, local_bytes = 0;
  uint32_t max_threads = 1024, required_block[3] = {};
  int narrowest_shared_store = 4;  // in bytes, and so how finely races are tracked
};

struct Program {
  int version = 0, target = 0;  // 80 for PTX 8.0; 86 for sm_86
  bool is_for_target_only = false;
  std::vector<Kernel> kernels;
  std::vector<uint64_t> variables;  // their allocations
};

struct Launch {
  uint32_t grid[3], block[3], dynamic_shared_bytes;
  std::vector<char> parameters;
};

Program parse(const char* ptx, int card);
// Gives the number of instructions that its warps ran.
uint64_t execute(const Kernel& kernel, const Launch& launch, int card, bool backwards);
