// Cuts text into words by a tokenizer's regular expressions.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

struct pcre2_real_code_8;

namespace tinyfuse {

class Pattern {
 public:
  enum class Syntax { regex, literal };

  explicit Pattern(std::string_view source, Syntax syntax = Syntax::regex);

  bool may_match_nothing() const;

  // Visits the matches and the stretches between them, in order, leaving out empty ones.
  // `text` must be valid UTF-8.
  void split(std::string_view text,
             const std::function<void(size_t start, size_t end, bool matched)>& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace tinyfuse
