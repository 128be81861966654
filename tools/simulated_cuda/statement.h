// An instruction as it is written, which the parser hands to the decoders.
#pragma once
#include <initializer_list>
#include <string_view>

#include "program.h"

enum class Type { NONE, PRED, U8, S8, U16, S16, U32, S32, U64, S64, F16, BF16, F16X2, BF16X2, TF32, F32, F64 };

Type type_named(std::string_view name);  // b32 is U32
int bytes_of(Type type);
inline bool is_integer(Type type) { return type >= Type::U8 && type <= Type::S64; }
inline bool is_float(Type type) { return type >= Type::F16; }
inline bool is_signed(Type t) { return t == Type::S8 || t == Type::S16 || t == Type::S32 || t == Type::S64; }

struct Statement {
  Kernel& kernel;
  Instruction instruction = {};
  std::string_view opcode = {};
  std::vector<std::string_view> modifiers = {};  // those that no decoder takes make the instruction unknown
  std::vector<Type> types = {};
  std::vector<int> widths = {};  // the number of registers in each operand
  int operand_count = 0;         // flattened

  bool is(const char* name) const;
  bool take(const char* modifier);
  int take_one_of(std::initializer_list<const char*> choices);  // its place among them, or -1
  Type type(size_t at = 0) const;
  void append(Register operand);
  void append_constant(uint64_t value);
};

Register add_constant(Kernel& kernel, uint64_t value);

// Each gives null for an instruction that is not its own.
Action decode_access(Statement&);
Action decode_async_copy(Statement&);
Action decode_bits(Statement&);
Action decode_comparison(Statement&);
Action decode_conversion(Statement&);
Action decode_float(Statement&);
Action decode_integer(Statement&);
Action decode_matrix(Statement&);
Action decode_synchronising(Statement&);
