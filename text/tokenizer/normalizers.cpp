// Normalises text. Each step copies the runs of ASCII that it leaves alone, without decoding them.
#include "text/tokenizer/normalizers.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "support/error.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace normalizers {
namespace {

constexpr size_t kMostGrowth = 32;  // NFKC makes one character 11 times as long.
constexpr size_t kMostExtraBytes = 4096;

struct Decomposition {
  std::array<int32_t, 18> codes;  // The longest is U+FDFA's.
  utf8proc_ssize_t count;

  Decomposition(char32_t code, utf8proc_option_t options)
      : count(utf8proc_decompose_char(static_cast<int32_t>(code), codes.data(), codes.size(),
                                      options, nullptr)) {
    if (count < 1 || count > codes.size()) internal_error("cannot decompose a character");
  }
};

struct Part {
  int32_t code;
  bool is_leading;  // the first part of its character
};

// utf8proc_map would do, but that it orders a run of combining marks in quadratic time.
std::vector<Part> decompose(std::string_view text, utf8proc_option_t options) {
  std::vector<Part> parts;
  parts.reserve(text.size());
  while (!text.empty()) {
    const Character character = first_character(text);
    text.remove_prefix(character.length);
    const Decomposition each(character.code, options);
    for (int i = 0; i < each.count; ++i) parts.push_back({each.codes[i], i == 0});
  }
  const auto class_of = [](Part part) { return utf8proc_get_property(part.code)->combining_class; };
  for (auto start = parts.begin(); start != parts.end();) {
    const auto end = std::ranges::find(start + 1, parts.end(), 0, class_of);
    if (end - start > 1) std::ranges::stable_sort(start, end, {}, class_of);
    start = end;
  }
  return parts;
}

void put_in_form(const UnicodeForm& form, std::string_view text, size_t start, size_t end,
                 TextRewriter& out) {
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE |
                                                      (form.compatibility ? UTF8PROC_COMPAT : 0));
  const std::vector<Part> parts = decompose(text.substr(start, end - start), options);
  std::vector<int32_t> codes(parts.size());
  std::ranges::transform(parts, codes.begin(), &Part::code);
  if (form.composes)
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));

  // A character's origin is the first one whose leading part it took, or else the latest.
  auto part = parts.begin();
  size_t latest = start;
  size_t next = start;
  for (const int32_t code : codes) {
    const size_t before = next;
    auto count = codes.size() == parts.size() ? 1 : Decomposition(code, options).count;
    for (; count > 0 && part != parts.end(); --count) {
      if (!(part++)->is_leading) continue;
      latest = next;
      next += first_character(text.substr(next)).length;
    }
    out.put(static_cast<char32_t>(code), next > before ? before : latest);
  }
}

void rewrite(const UnicodeForm& form, std::string_view text, TextRewriter& out) {
  size_t done = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (is_ascii(text[at])) continue;
    const size_t start = at > done ? at - 1 : at;  // A mark may compose with the letter before it.
    while (at < text.size() && !is_ascii(text[at])) ++at;
    out.keep(done, start);
    put_in_form(form, text, start, at, out);
    done = at;
  }
  out.keep(done, text.size());
}

// The blocks that Hugging Face's BertNormalizer takes for Chinese.
bool is_chinese(char32_t code) {
  constexpr std::array<std::pair<char32_t, char32_t>, 7> kBlocks = {{{0x3400, 0x4DBF},
                                                                     {0x4E00, 0x9FFF},
                                                                     {0xF900, 0xFAFF},
                                                                     {0x20000, 0x2A6DF},
                                                                     {0x2A700, 0x2B81F},
                                                                     {0x2B920, 0x2CEAF},
                                                                     {0x2F800, 0x2FA1F}}};
  return std::ranges::any_of(
      kBlocks, [&](const auto& block) { return code >= block.first && code <= block.second; });
}

bool drops(const CharacterMap& map, char32_t code) {
  switch (utf8proc_category(static_cast<int32_t>(code))) {
    case UTF8PROC_CATEGORY_CC:
    case UTF8PROC_CATEGORY_CF:
    case UTF8PROC_CATEGORY_CO:
      return map.cleans && code != '\t' && code != '\n' && code != '\r';
    case UTF8PROC_CATEGORY_MN:
      return map.marks != CharacterMap::Marks::keep;
    case UTF8PROC_CATEGORY_MC:
    case UTF8PROC_CATEGORY_ME:
      return map.marks == CharacterMap::Marks::drop_all;
    default:
      return map.cleans && code == 0xFFFD;
  }
}

void put_mapped(const CharacterMap& map, char32_t code, size_t at, TextRewriter& out) {
  if (drops(map, code)) return;
  if (map.cleans && is_white_space(code)) {
    out.put(" ", at);
  } else if (map.pads_chinese && is_chinese(code)) {
    out.put(" " + to_utf8(code) + " ", at);
  } else if (map.lowercases && code == U'\u0130') {  // The one whose lower case is two characters.
    out.put("i\u0307", at);
  } else {
    out.put(map.lowercases ? utf8proc_tolower(static_cast<int32_t>(code)) : code, at);
  }
}

void rewrite(const CharacterMap& map, std::string_view text, TextRewriter& out) {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const char byte = text[at];
    if (byte >= ' ' && byte <= '~' && !(map.lowercases && byte >= 'A' && byte <= 'Z')) {
      ++at;
      continue;
    }
    const Character character = first_character(text.substr(at));
    out.keep(done, at);
    put_mapped(map, character.code, at, out);
    done = at += character.length;
  }
  out.keep(done, text.size());
}

void rewrite(const Replace& step, std::string_view text, TextRewriter& out) {
  step.pattern.split(text, [&](size_t start, size_t end, bool matched) {
    matched ? out.put(step.content, end - 1) : out.keep(start, end);
  });
}

void rewrite(const Prepend& step, std::string_view text, TextRewriter& out) {
  if (!text.empty()) out.put(step.content, 0);
  out.keep(0, text.size());
}

void rewrite(const Strip& step, std::string_view text, TextRewriter& out) {
  const size_t end = step.right ? without_trailing_space(text).size() : text.size();
  out.keep(step.left ? end - without_leading_space(text.substr(0, end)).size() : 0, end);
}

void rewrite(const Precompiled& step, std::string_view text, TextRewriter& out) {
  step.apply(text, out);
}

}  // namespace
}  // namespace normalizers

std::vector<Normalizer> bert_normalizer(bool cleans, bool pads_chinese, bool strips_accents,
                                        bool lowercases) {
  using normalizers::CharacterMap;
  if (!strips_accents)
    return {CharacterMap{.cleans = cleans, .pads_chinese = pads_chinese, .lowercases = lowercases}};
  return {CharacterMap{.cleans = cleans, .pads_chinese = pads_chinese},
          normalizers::UnicodeForm{.composes = false},
          CharacterMap{.marks = CharacterMap::Marks::drop_nonspacing, .lowercases = lowercases}};
}

AlignedText normalize(std::span<const Normalizer> steps, AlignedText text,
                      std::optional<TextRewriter>& storage) {
  const size_t most = normalizers::kMostGrowth * text.text.size() + normalizers::kMostExtraBytes;
  for (const Normalizer& step : steps) {
    TextRewriter out(text, most);
    std::visit([&](const auto& each) { normalizers::rewrite(each, text.text, out); }, step);
    text = storage.emplace(std::move(out)).result();
  }
  return text;
}

}  // namespace tinyfuse
