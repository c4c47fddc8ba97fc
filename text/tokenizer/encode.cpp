// Encodes text: added tokens, normaliser, pre-tokenizer, model, truncation and post-processor.
#include <algorithm>
#include <array>

#include "support/error.h"
#include "support/interruption.h"
#include "support/parallel.h"
#include "support/utf8.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/tokenizer_tables.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

constexpr size_t kWordsBetweenChecks = 1024;
constexpr size_t kBytesPerJob = 16384;  // Enough to be worth a thread.

// Runs one text through the steps up to the model.
struct TextEncoder {
  const TokenizerTables& tables;
  std::string_view escape;
  RecentWords* recent = nullptr;
  size_t enough = SIZE_MAX;  // Once there are more tokens than this, the model skips the rest.
  AlignedTokens tokens;
  size_t words = 0;

  AlignedTokens encode(AlignedText text) {
    require_utf8(text.text);
    if (!text.text.empty()) text.first_bytes = first_character(text.text).length;
    tokens.ids.reserve(std::min(enough, text.text.size() / 4) + 8);
    tables.raw_tokens.encode(text, escape, tokens, [this](const AlignedText& raw) {
      std::optional<TextRewriter> storage;
      tables.normalized_tokens.encode(normalize(tables.normalizers, raw, storage), escape, tokens,
                                      [this](const AlignedText& piece) {
                                        escape.empty() ? encode_piece(piece)
                                                       : encode_without_escapes(piece);
                                      });
    });
    return std::move(tokens);
  }

  // The characters on either side of an escape may compose once it is gone.
  void encode_without_escapes(const AlignedText& piece) {
    TextRewriter bare(piece);
    bare.keep_all_replacing(escape, "");
    std::vector<Normalizer> forms;
    for (const Normalizer& step : tables.normalizers) {
      if (std::holds_alternative<normalizers::UnicodeForm>(step)) forms.push_back(step);
    }
    std::optional<TextRewriter> storage;
    encode_piece(normalize(forms, bare.result(), storage));
  }

  void encode_piece(const AlignedText& piece) {
    pre_tokenize(tables.pre_tokenizers, piece, [this](const AlignedText& word) {
      std::visit([&](const auto& model) { encode_word(model, word); }, tables.model);
    });
  }

  bool wants_word() {
    if (words++ % kWordsBetweenChecks == 0) check_interruption();
    return tokens.ids.size() <= enough;
  }

  void encode_word(const auto& model, const AlignedText& word) {
    if (wants_word()) model.encode(word, tokens);
  }

  void encode_word(const Bpe& bpe, const AlignedText& word) {
    for (size_t start = 0, end = 0; start < word.text.size() && wants_word(); start = end) {
      end = start + bpe.first_part(word.text.substr(start));
      const AlignedText part = word.slice(start, end);
      recent != nullptr ? recent->encode(bpe, part.text, tokens.ids) : bpe.encode(part, tokens);
    }
  }
};

// How many tokens of the texts fit beside the template's own.
size_t room_in(const PostProcessor::Template& items, int64_t max_length) {
  const int64_t special = std::ranges::count_if(items, [](auto item) { return item.id >= 0; });
  if (max_length < special) {
    fail("a length of {} leaves no room for the {} tokens that the tokenizer adds", max_length,
         special);
  }
  return max_length - special;
}

// The longer text is cut first. If both must be, it gets the odd token, or else the second does.
std::array<size_t, 2> share_room(size_t first, size_t second, size_t room) {
  const size_t shorter = std::min({first, second, room / 2});
  const size_t longer = std::min(std::max(first, second), room - shorter);
  return first > second ? std::array{longer, shorter} : std::array{shorter, longer};
}

template <class T>
void truncate(const TokenizerTables& tables, std::vector<T>& values, size_t count) {
  if (values.size() <= count) return;
  if (tables.truncates_left) values.erase(values.begin(), values.end() - count);
  values.resize(count);
}

size_t enough_for(const TokenizerTables& tables, size_t room) {
  return tables.truncates_left ? SIZE_MAX : room;
}

// Fills the template with a value for each token: those of the texts, and `of_special(id)`.
template <class T>
std::vector<T> fill(const PostProcessor::Template& items, const std::vector<T>& first,
                    const std::vector<T>& second, const auto& of_special) {
  std::vector<T> values;
  values.reserve(items.size() + first.size() + second.size());
  for (const PostProcessor::Item& item : items) {
    const std::vector<T>& text = item.id == PostProcessor::kFirstText ? first : second;
    if (item.id >= 0) {
      values.push_back(of_special(item.id));
    } else {
      values.insert(values.end(), text.begin(), text.end());
    }
  }
  return values;
}

std::vector<TextRange> range_of_each_byte(std::string_view text) {
  if (text.size() > INT32_MAX) fail("the text is over the limit of 2 GiB for offsets");
  std::vector<TextRange> ranges;
  ranges.reserve(text.size());
  while (ranges.size() < text.size()) {
    const size_t start = ranges.size();
    const size_t end = start + first_character(text.substr(start)).length;
    ranges.resize(end, TextRange(start, end));
  }
  return ranges;
}

// Leaves out as many characters at each end as the token has spaces there.
void trim_offsets(const TokenizerTables& tables, std::string_view text, AlignedTokens& tokens) {
  for (size_t i = 0; i < tokens.ids.size(); ++i) {
    auto& [start, end] = tokens.ranges[i];
    end = std::max(start, end);
    // An added token is spelled as the text that it took, with any white space that it swallowed.
    const std::string_view taken = text.substr(start, end - start);
    const bool is_added =
        tables.added_id(taken) == tokens.ids[i] ||
        tables.added_id(without_leading_space(without_trailing_space(taken))) == tokens.ids[i];
    std::string spelling = is_added ? std::string(taken) : tables.spellings[tokens.ids[i]];
    replace_all(spelling, spell_bytes(" "), " ");
    const size_t size = count_characters(spelling);
    size_t leading = size - count_characters(without_leading_space(spelling));
    size_t trailing = size - count_characters(without_trailing_space(spelling));
    if (tables.post_processor.keeps_prefix_space && (i == 0 || start == 0) && leading == 1)
      leading = 0;
    for (; leading > 0 && start < end; --leading)
      start += first_character(text.substr(start)).length;
    for (; trailing > 0 && start < end; --trailing)
      end -= last_character(text.substr(0, end)).length;
  }
}

}  // namespace

void PostProcessor::wrap(int32_t first, int32_t last, int32_t between, int32_t second_type_id) {
  single = {{first, 0}, {kFirstText, 0}, {last, 0}};
  pair = single;
  for (const int32_t id : {between, kSecondText, last}) pair.push_back({id, second_type_id});
  for (Template* items : {&single, &pair})
    std::erase_if(*items, [](Item item) { return item.id == no_token; });
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens,
                                       RecentWords* recent) const {
  if (recent != nullptr) recent->start_text();
  std::vector<int32_t> ids = TextEncoder{.tables = *tables_, .recent = recent}.encode({text}).ids;
  if (!add_special_tokens) return ids;
  return fill(tables_->post_processor.single, ids, {}, std::identity());
}

std::vector<int32_t> Tokenizer::encode_escaped(std::string_view text,
                                               std::string_view escape) const {
  return TextEncoder{.tables = *tables_, .escape = escape}.encode({text}).ids;
}

Encoding Tokenizer::encode(const TextInput& input, int64_t max_length) const {
  const TokenizerTables& tables = *tables_;
  const auto& items = input.pair ? tables.post_processor.pair : tables.post_processor.single;
  if (items.empty()) fail("the tokenizer's post_processor has no template for a pair of texts");
  const size_t room = room_in(items, max_length);
  // How a pair shares the room depends on which text is longer, so both are encoded whole.
  const size_t enough = input.pair ? SIZE_MAX : enough_for(tables, room);
  std::vector<int32_t> first =
      TextEncoder{.tables = tables, .enough = enough}.encode({input.text}).ids;
  std::vector<int32_t> second;
  if (input.pair) second = TextEncoder{.tables = tables}.encode({*input.pair}).ids;

  Encoding encoding{.truncated = first.size() + second.size() > room};
  const std::array<size_t, 2> kept = share_room(first.size(), second.size(), room);
  truncate(tables, first, kept[0]);
  truncate(tables, second, kept[1]);
  encoding.ids = fill(items, first, second, std::identity());
  encoding.type_ids.reserve(encoding.ids.size());
  for (const PostProcessor::Item& item : items) {
    const size_t count = item.id >= 0 ? 1 : kept[item.id == PostProcessor::kFirstText ? 0 : 1];
    encoding.type_ids.insert(encoding.type_ids.end(), count, item.type_id);
  }
  return encoding;
}

std::vector<Encoding> Tokenizer::encode_all(std::span<const TextInput> inputs,
                                            int64_t max_length) const {
  std::vector<size_t> starts;  // of the jobs
  for (size_t i = 0, bytes = kBytesPerJob; i < inputs.size(); ++i) {
    if (bytes >= kBytesPerJob) {
      starts.push_back(i);
      bytes = 0;
    }
    bytes += 1 + inputs[i].text.size() + inputs[i].pair.value_or("").size();
  }
  starts.push_back(inputs.size());
  std::vector<Encoding> encodings(inputs.size());
  parallel_for(starts.size() - 1, [&](size_t job) {
    for (size_t i = starts[job]; i < starts[job + 1]; ++i)
      encodings[i] = encode(inputs[i], max_length);
  });
  return encodings;
}

std::vector<TextRange> Tokenizer::offsets(std::string_view text, int64_t max_length) const {
  const TokenizerTables& tables = *tables_;
  const size_t room = room_in(tables.post_processor.single, max_length);
  const std::vector<TextRange> origins = range_of_each_byte(text);
  AlignedTokens tokens = TextEncoder{.tables = tables, .enough = enough_for(tables, room)}.encode(
      {text, origins.data()});
  truncate(tables, tokens.ids, room);
  truncate(tables, tokens.ranges, room);
  if (tables.post_processor.trims_offsets) trim_offsets(tables, text, tokens);
  return fill(tables.post_processor.single, tokens.ranges, {}, [](int32_t) { return TextRange(); });
}

}  // namespace tinyfuse
