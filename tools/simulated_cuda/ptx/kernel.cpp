// Parses one `.entry`: names become registers, labels become places, and statements go to the decoders.
#include <map>

#include "variables.h"

namespace {

constexpr std::string_view SPECIAL_NAMES[] = {
    "%tid.x",   "%tid.y",    "%tid.z",    "%ntid.x",   "%ntid.y", "%ntid.z", "%ctaid.x",           "%ctaid.y",
    "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "%warpid", "%dynamic_smem_size", "_"};
static_assert(std::size(SPECIAL_NAMES) == FIRST_DECLARED);

constexpr Action (*DECODERS[])(Statement&) = {
    decode_bits,       decode_integer, decode_float,         decode_access,    decode_comparison,
    decode_conversion, decode_matrix,  decode_synchronising, decode_async_copy};

class KernelParser {
 public:
  KernelParser(Tokens& tokens, const std::vector<Variable>& variables) : tokens_(tokens), variables_(variables) {
    for (Register at = 0; at < FIRST_DECLARED; ++at) scopes_[0][SPECIAL_NAMES[at]] = {at, 0};
    scopes_[0]["WARP_SZ"] = {add_constant(kernel_, WARP_SIZE), 0};
  }

  Kernel parse() {
    kernel_.name = tokens_.next();
    parse_parameters();
    parse_directives();
    while (scopes_.size() > 1) parse_line();
    kernel_.code.push_back({.flow = Flow::EXIT});
    for (auto [at, label] : branches_) {
      if (!labels_.contains(label)) fail(INVALID_PTX, "unknown label `%s`", std::string(label).c_str());
      kernel_.code[at].target = labels_[label];
    }
    Variable dynamic{.name = {}, .space = Space::SHARED, .alignment = dynamic_alignment_};
    kernel_.constants.push_back({dynamic_shared_, place(dynamic, kernel_.static_shared_bytes)});
    return std::move(kernel_);
  }

 private:
  struct Declared { Register first, count; };  // `%r<4>` has a count, and `%r` none

  void parse_parameters() {
    tokens_.expect("(");
    while (tokens_.take(".param")) {
      Variable parameter = parse_variable(tokens_, Space::PARAM);
      uint32_t offset = place(parameter, kernel_.parameter_bytes);
      kernel_.parameters.push_back({offset, uint32_t(parameter.bytes)});
      scopes_[0][parameter.name] = {add_constant(kernel_, offset), 0};
      tokens_.take(",");
    }
    tokens_.expect(")");
  }

  void parse_directives() {
    while (!tokens_.take("{")) {
      std::string name(tokens_.next());
      uint32_t sizes[3] = {1, 1, 1};
      for (int axis = 0; axis < 3 && (!axis || tokens_.take(",")); ++axis) sizes[axis] = tokens_.number();
      if (name == ".maxntid") kernel_.max_threads = sizes[0] * sizes[1] * sizes[2];
      else if (name == ".reqntid") std::copy_n(sizes, 3, kernel_.required_block);
      else if (name != ".minnctapersm" && name != ".maxnreg") fail(INVALID_PTX, "unknown directive `%s`", name.c_str());
    }
    scopes_.emplace_back();
  }

  void parse_line() {
    std::string_view word = tokens_.peek();
    if (word == ".loc") return tokens_.skip_line();
    if (tokens_.take("{")) return void(scopes_.emplace_back());
    if (tokens_.take("}")) return scopes_.pop_back();
    tokens_.next();
    if (tokens_.take(":")) {
      if (!labels_.emplace(word, kernel_.code.size()).second) fail(INVALID_PTX, "a label is defined twice");
      return;
    }
    if (word == ".pragma") tokens_.next();
    else if (word == ".reg" || word.starts_with(".reg.")) declare_registers();
    else if (word == ".shared") declare(parse_variable(tokens_, Space::SHARED), scopes_.back());
    else if (word == ".local") declare(parse_variable(tokens_, Space::LOCAL), scopes_.back());
    else parse_instruction(word);
    tokens_.expect(";");
  }

  void declare_registers() {
    if (tokens_.peek().starts_with('.')) tokens_.next();  // every register holds 64 bits, whatever its type
    do {
      Declared& declared = scopes_.back()[tokens_.next()] = {kernel_.registers, 0};
      if (tokens_.take("<")) declared.count = tokens_.number(), tokens_.expect(">");
      kernel_.registers += std::max(declared.count, 1u);
    } while (tokens_.take(","));
  }

  // A variable's name stands for its address.
  Register declare(const Variable& variable, std::map<std::string_view, Declared>& scope) {
    Register address = dynamic_shared_;
    if (variable.space == Space::GLOBAL) address = add_constant(kernel_, variable.address);
    else if (variable.space == Space::LOCAL) address = add_constant(kernel_, place(variable, kernel_.local_bytes));
    else if (variable.bytes) address = add_constant(kernel_, place(variable, kernel_.static_shared_bytes));
    else dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
    scope[variable.name] = {address, 0};
    return address;
  }

  Register parse_value() {
    if (tokens_.at_number()) return add_constant(kernel_, tokens_.number());
    std::string_view name = tokens_.next(), stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    Register number = stem == name ? NO_REGISTER : atoi(&name[stem.size()]);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (auto found = scope->find(stem); found != scope->end() && number < found->second.count)
        return found->second.first + number;
      if (auto found = scope->find(name); found != scope->end() && !found->second.count) return found->second.first;
    }
    for (const Variable& variable : variables_)
      if (variable.name == name) return declare(variable, scopes_[0]);
    fail(INVALID_PTX, "unknown name `%s`", std::string(name).c_str());
  }

  void parse_operands(Statement& statement) {
    int addresses = 0;
    do {
      int before = statement.operand_count;
      if (tokens_.take("[")) {
        statement.append(parse_value());
        if (addresses == 2) fail(INVALID_PTX, "too many addresses");
        statement.instruction.offsets[addresses++] = tokens_.take("+") || tokens_.peek() == "-" ? tokens_.number() : 0;
        tokens_.expect("]");
      } else if (tokens_.take("{")) {
        do statement.append(parse_value());
        while (tokens_.take(","));
        tokens_.expect("}");
      } else {
        do statement.append(parse_value());
        while (tokens_.take("|"));
      }
      statement.widths.push_back(statement.operand_count - before);
    } while (tokens_.take(","));
  }

  static void split_name(std::string_view name, Statement& statement) {
    statement.opcode = name.substr(0, name.find('.'));
    for (size_t dot = name.find('.'); dot != name.npos;) {
      size_t start = dot + 1;
      std::string_view part = name.substr(start, (dot = name.find('.', start)) - start);
      if (Type type = type_named(part); type != Type::NONE) statement.types.push_back(type);
      else statement.modifiers.push_back(part);
    }
  }

  void parse_instruction(std::string_view name) {
    Statement statement{kernel_};
    Instruction& instruction = statement.instruction;
    instruction.line = tokens_.line();
    if (name == "@") {
      instruction.guard_is_negated = tokens_.take("!");
      instruction.guard = parse_value();
      name = tokens_.next();
    }
    if (name == "bra" || name == "bra.uni") {
      instruction.flow = Flow::BRANCH;
      branches_.emplace_back(kernel_.code.size(), tokens_.next());
    } else if (name == "ret" || name == "exit") {
      instruction.flow = Flow::EXIT;
    } else {
      split_name(name, statement);
      if (tokens_.peek() != ";") parse_operands(statement);
      for (auto decode : DECODERS)
        if ((instruction.action = decode(statement))) break;
      if (!instruction.action || !statement.modifiers.empty())
        fail(INVALID_PTX, "unknown instruction `%s` in %s", std::string(name).c_str(), kernel_.name.c_str());
    }
    kernel_.code.push_back(instruction);
  }

  Tokens& tokens_;
  const std::vector<Variable>& variables_;
  Kernel kernel_;
  Register dynamic_shared_ = kernel_.registers++;  // its address is known once the static part has been laid out
  uint32_t dynamic_alignment_ = 1;
  std::vector<std::map<std::string_view, Declared>> scopes_{1};
  std::map<std::string_view, int> labels_;
  std::vector<std::pair<size_t, std::string_view>> branches_;
};

}  // namespace

Kernel parse_kernel(Tokens& tokens, const std::vector<Variable>& module_variables) {
  return KernelParser(tokens, module_variables).parse();
}
