// Cuts text into words. Each step hands its pieces straight to the next, so none are stored.
#include "text/tokenizer/pre_tokenizers.h"

#include <algorithm>
#include <array>

#include "text/unicode.h"

namespace tinyfuse {
namespace pre_tokenizers {
namespace {

// The steps after the current one.
struct Rest {
  std::span<const PreTokenizer> steps;
  const std::function<void(const AlignedText&)>& visit;

  void operator()(const AlignedText& piece) const {
    if (!piece.text.empty()) steps.empty() ? visit(piece) : pre_tokenize(steps, piece, visit);
  }
};

void cut(const Split& step, const AlignedText& text, const Rest& rest) {
  using enum Split::Matches;
  size_t done = 0;
  bool after_match = false;
  step.pattern.split(text.text, [&](size_t start, size_t end, bool matched) {
    matched = matched != step.inverts;
    const bool joins = matched != after_match &&
                       step.matches == (matched ? merged_with_previous : merged_with_next);
    after_match = matched;
    if (joins) return;
    rest(text.slice(done, start));
    done = matched && step.matches == removed ? end : start;
  });
  rest(text.slice(done, text.text.size()));
}

constexpr auto kIsAsciiLetterOrDigit = [] {
  std::array<bool, 256> table{};
  for (int byte = '0'; byte <= '9'; ++byte) table[byte] = true;
  for (int byte = 'a'; byte <= 'z'; ++byte) table[byte] = table[byte - 'a' + 'A'] = true;
  return table;
}();

void cut(const WhitespaceSplit& step, const AlignedText& text, const Rest& rest) {
  size_t done = 0;
  for (size_t at = 0; at < text.text.size();) {
    const char byte = text.text[at];
    if (kIsAsciiLetterOrDigit[static_cast<uint8_t>(byte)]) {
      ++at;
      continue;
    }
    const Character character = first_character(text.text.substr(at));
    const size_t start = std::exchange(at, at + character.length);
    const bool is_space = byte == ' ' || is_white_space(character.code);
    // BERT counts the symbols of ASCII, such as $ and +, as punctuation.
    const bool stands_alone = !is_space && step.isolates_punctuation &&
                              ((byte > ' ' && byte <= '~') || is_punctuation(character.code));
    if (!is_space && !stands_alone) continue;
    rest(text.slice(done, start));
    if (stands_alone) rest(text.slice(start, at));
    done = at;
  }
  rest(text.slice(done, text.text.size()));
}

void cut(const Metaspace& step, const AlignedText& text, const Rest& rest) {
  using enum Metaspace::Prepend;
  TextRewriter out(text);
  if ((step.prepend == always || (step.prepend == first && text.first_bytes > 0)) &&
      !text.text.starts_with(' ') && !text.text.starts_with(step.marker))
    out.put(step.marker, 0);
  out.keep_all_replacing(" ", step.marker);
  const AlignedText marked = out.result();
  const size_t size = marked.text.size();
  for (size_t start = 0, end = 0; start < size; start = end) {
    end = step.splits ? std::min(marked.text.find(step.marker, start + 1), size) : size;
    rest(marked.slice(start, end));
  }
}

void cut(const ByteLevel& step, const AlignedText& text, const Rest& rest) {
  const auto cut_words = [&](const AlignedText& piece) {
    step.words ? cut(*step.words, piece, rest) : rest(piece);
  };
  if (!step.adds_prefix_space || text.text.starts_with(' ')) return cut_words(text);
  TextRewriter out(text);
  out.put(" ", 0);
  out.keep(0, text.text.size());
  cut_words(out.result());
}

}  // namespace
}  // namespace pre_tokenizers

void pre_tokenize(std::span<const PreTokenizer> steps, const AlignedText& text,
                  const std::function<void(const AlignedText&)>& visit) {
  if (text.text.empty()) return;
  if (steps.empty()) return visit(text);
  const pre_tokenizers::Rest rest{steps.subspan(1), visit};
  std::visit([&](const auto& step) { pre_tokenizers::cut(step, text, rest); }, steps[0]);
}

}  // namespace tinyfuse
