// Parses what is outside the kernels: the header, and variables.
#include "../memory.h"
#include "variables.h"

namespace {

void initialise(Tokens& tokens, const Variable& variable, char* data) {
  memset(data, 0, variable.bytes);
  if (!tokens.take("=")) return;
  bool is_list = tokens.take("{");
  uint64_t at = 0;
  do {
    if (at == variable.bytes) fail(INVALID_PTX, "too many initial values");
    uint64_t value = tokens.number();
    memcpy(data + at, &value, variable.element_bytes);
    at += variable.element_bytes;
  } while (tokens.take(","));
  if (is_list) tokens.expect("}");
}

void parse_module(Tokens& tokens, int card, Program& program) {
  std::vector<Variable> variables;
  while (!tokens.peek().empty()) {
    if (tokens.peek() == ".file") {
      tokens.skip_line();
      continue;
    }
    std::string word(tokens.next());
    if (word == ".version") {
      std::string version(tokens.next());
      program.version = atoi(version.c_str()) * 10 + version.back() - '0';
    } else if (word == ".target") {
      std::string target(tokens.next());
      program.target = target.starts_with("sm_") ? atoi(&target[3]) : 0;
      program.is_for_target_only = target.ends_with('a');
    } else if (word == ".address_size") {
      tokens.expect("64");
    } else if (word == ".entry") {
      program.kernels.push_back(parse_kernel(tokens, variables));
    } else if (word == ".shared") {
      variables.push_back(parse_variable(tokens, Space::SHARED));
      tokens.expect(";");
    } else if (word == ".global" || word == ".const") {
      Variable& variable = variables.emplace_back(parse_variable(tokens, Space::GLOBAL));
      const Allocation& allocation = allocate(Residence::DEVICE, card, variable.bytes);
      program.variables.push_back(variable.address = allocation.address);
      initialise(tokens, variable, allocation.data);
      tokens.expect(";");
    } else if (word != ".visible" && word != ".extern" && word != ".weak") {
      fail(INVALID_PTX, "unknown directive `%s`", word.c_str());
    }
  }
  if (!program.version || !program.target) fail(INVALID_PTX, "there is no .version or no .target");
}

}  // namespace

Program parse(const char* ptx, int card) {
  Program program;
  Tokens tokens(ptx);
  try {
    parse_module(tokens, card, program);
  } catch (Error& error) {
    for (uint64_t address : program.variables) release(address);
    fail(error.code, "%s, near line %d of the PTX", error.message.c_str(), tokens.line());
  }
  return program;
}
