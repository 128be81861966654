#include "../statement.h"

#include "../error.h"

Type type_named(std::string_view name) {
  using enum Type;
  static constexpr struct { std::string_view name; Type type; } TYPES[] = {
      {"b32", U32}, {"f32", F32}, {"s32", S32}, {"u32", U32},   {"b64", U64},     {"s64", S64},       {"u64", U64},
      {"b16", U16}, {"s16", S16}, {"u16", U16}, {"b8", U8},     {"s8", S8},       {"u8", U8},         {"pred", PRED},
      {"f64", F64}, {"f16", F16}, {"bf16", BF16}, {"tf32", TF32}, {"f16x2", F16X2}, {"bf16x2", BF16X2}};
  for (auto& each : TYPES)
    if (each.name == name) return each.type;
  return NONE;
}

int bytes_of(Type type) {
  switch (type) {
    using enum Type;
    case NONE: case PRED: return 0;
    case U8: case S8: return 1;
    case U16: case S16: case F16: case BF16: return 2;
    case U64: case S64: case F64: return 8;
    default: return 4;
  }
}

Register add_constant(Kernel& kernel, uint64_t value) {
  for (auto& each : kernel.constants)
    if (each.value == value) return each.where;
  kernel.constants.push_back({kernel.registers, value});
  return kernel.registers++;
}

bool Statement::is(const char* name) const { return opcode == name; }

bool Statement::take(const char* modifier) { return std::erase(modifiers, modifier); }

int Statement::take_one_of(std::initializer_list<const char*> choices) {
  for (auto& each : choices)
    if (take(each)) return &each - choices.begin();
  return -1;
}

Type Statement::type(size_t at) const { return at < types.size() ? types[at] : Type::NONE; }

void Statement::append(Register operand) {
  if (operand_count == std::ssize(instruction.operands)) fail(INVALID_PTX, "too many operands");
  instruction.operands[operand_count++] = operand;
}

void Statement::append_constant(uint64_t value) { append(add_constant(kernel, value)); }
