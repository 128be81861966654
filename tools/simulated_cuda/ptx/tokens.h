// PTX as a stream of words and punctuation. A word keeps its dots, as in `ld.global.f32` and `%tid.x`.
#pragma once
#include <cctype>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "../error.h"

class Tokens {
 public:
  explicit Tokens(const char* text) : rest_(text) { next(); }

  std::string_view peek() const { return token_; }  // empty at the end
  int line() const { return line_; }
  bool at_number() const { return !token_.empty() && (isdigit(token_[0]) || token_ == "-"); }

  std::string_view next() {
    if (token_.data() && token_.empty()) fail(INVALID_PTX, "the text ends too soon");
    std::string_view taken = token_;
    skip_space();
    const char* start = rest_;
    if (*rest_ == '"') {
      rest_ += 1 + strcspn(rest_ + 1, "\"");
      rest_ += *rest_ != 0;
    } else if (is_in_word(*rest_)) {
      while (is_in_word(*rest_) || !strncmp(rest_, "::", 2)) rest_ += *rest_ == ':' ? 2 : 1;
    } else if (*rest_) {
      ++rest_;
    }
    token_ = {start, rest_};
    return taken;
  }

  bool take(std::string_view wanted) { return token_ == wanted && (next(), true); }

  void expect(const char* wanted) {
    if (!take(wanted)) fail(INVALID_PTX, "expected `%s`, not `%s`", wanted, std::string(token_).c_str());
  }

  // An integer, or the bits of a float, which compilers write as 0f3F800000.
  uint64_t number() {
    if (take("-")) return -number();
    std::string word(next());
    bool is_float = word.size() > 2 && word[0] == '0' && strchr("fFdD", word[1]);
    char* end;
    uint64_t value = is_float ? strtoull(&word[2], &end, 16) : strtoull(word.c_str(), &end, 0);
    if (*end && strcmp(end, "U")) fail(INVALID_PTX, "unknown number `%s`", word.c_str());
    return value;
  }

  void skip_line() {
    rest_ += strcspn(rest_, "\n");
    next();
  }

 private:
  static bool is_in_word(char c) { return isalnum(c) || c == '_' || c == '.' || c == '%' || c == '$'; }

  void skip_space() {
    for (;;) {
      if (isspace(*rest_)) line_ += *rest_++ == '\n';
      else if (!strncmp(rest_, "//", 2)) rest_ += strcspn(rest_, "\n");
      else if (!strncmp(rest_, "/*", 2) && strstr(rest_, "*/"))
        for (const char* end = strstr(rest_, "*/") + 2; rest_ < end;) line_ += *rest_++ == '\n';
      else return;
    }
  }

  const char* rest_;
  std::string_view token_;
  int line_ = 1;
};
