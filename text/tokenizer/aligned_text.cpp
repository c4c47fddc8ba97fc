// Rewrites text, and keeps the origin of each byte in step with it.
#include "text/tokenizer/aligned_text.h"

#include <algorithm>

#include "support/error.h"
#include "text/unicode.h"

namespace tinyfuse {

TextRewriter::TextRewriter(const AlignedText& source, size_t most) : source_(source), most_(most) {
  text_.reserve(source.text.size());
}

void TextRewriter::append(std::string_view text) {
  if (text.size() > most_ - text_.size())
    fail("the tokenizer's normalizer makes the text longer than its limit of {} bytes", most_);
  text_ += text;
}

void TextRewriter::keep(size_t start, size_t end) {
  if (start < source_.first_bytes)
    first_bytes_ = text_.size() + std::min(end, source_.first_bytes) - start;
  append(source_.text.substr(start, end - start));
  if (source_.origins != nullptr)
    origins_.insert(origins_.end(), source_.origins + start, source_.origins + end);
}

void TextRewriter::put(std::string_view text, size_t origin) {
  append(text);
  if (origin < source_.first_bytes) first_bytes_ = text_.size();
  if (source_.origins != nullptr) origins_.resize(text_.size(), source_.origins[origin]);
}

void TextRewriter::put(char32_t code, size_t origin) { put(to_utf8(code), origin); }

void TextRewriter::keep_all_replacing(std::string_view old_text, std::string_view new_text) {
  size_t done = 0;
  for (size_t at = 0; (at = source_.text.find(old_text, done)) != std::string_view::npos;) {
    keep(done, at);
    put(new_text, at);
    done = at + old_text.size();
  }
  keep(done, source_.text.size());
}

}  // namespace tinyfuse
