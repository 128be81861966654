// Declarations of variables, such as `.shared .align 16 .b8 tile[4096]`.
#pragma once
#include <algorithm>

#include "../statement.h"
#include "tokens.h"

struct Variable {
  std::string_view name;
  Space space;
  uint32_t alignment = 0, element_bytes = 0;
  uint64_t bytes = 0;    // none for dynamic shared memory
  uint64_t address = 0;  // of one in global memory
};

inline Variable parse_variable(Tokens& tokens, Space space) {
  Variable variable{.name = {}, .space = space};
  while (tokens.peek().starts_with('.')) {
    std::string_view word = tokens.next();
    if (word.ends_with(".align")) {
      uint32_t alignment = tokens.number();
      if (!variable.element_bytes) variable.alignment = alignment;  // after the type, it is the pointee's
    } else if (int bytes = bytes_of(type_named(word.substr(1)))) {
      variable.element_bytes = bytes;
    } else if (!word.starts_with(".ptr") && word != ".global") {
      fail(INVALID_PTX, "unknown attribute `%s`", std::string(word).c_str());
    }
  }
  if (!variable.element_bytes) fail(INVALID_PTX, "a variable has no type");
  variable.name = tokens.next();
  variable.alignment = std::max(variable.alignment, variable.element_bytes);
  variable.bytes = variable.element_bytes;
  for (; tokens.take("["); tokens.expect("]")) variable.bytes *= tokens.at_number() ? tokens.number() : 0;
  return variable;
}

// Puts it after the `used` bytes of its space, and gives its offset.
inline uint32_t place(const Variable& variable, uint32_t& used) {
  uint32_t offset = (used + variable.alignment - 1) / variable.alignment * variable.alignment;
  used = offset + variable.bytes;
  return offset;
}

Kernel parse_kernel(Tokens& tokens, const std::vector<Variable>& module_variables);
