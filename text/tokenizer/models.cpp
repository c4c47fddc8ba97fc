// Encodes a word by WordPiece's greedy search, or by Unigram's Viterbi search.
#include "text/tokenizer/models.h"

#include "support/error.h"
#include "support/utf8.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

// The best way to spell the word up to some byte.
struct BestPath {
  double score = 0;
  int32_t id = no_token;  // of its last token
  uint32_t length = 0;    // of that token; 0 while there is no way
};

std::vector<BestPath> best_paths(const Unigram& model, std::string_view word) {
  std::vector<BestPath> paths(word.size() + 1);
  for (size_t at = 0; at < word.size();) {
    const auto offer = [&](int32_t id, size_t length, double score) {
      BestPath& path = paths[at + length];
      score += paths[at].score;
      if (path.length == 0 || score > path.score) path = {score, id, static_cast<uint32_t>(length)};
    };
    const size_t character = is_ascii(word[at]) ? 1 : first_character(word.substr(at)).length;
    bool is_known = false;
    model.vocabulary.for_each_prefix(word.substr(at), TokenTrie::kRoot, [&](auto match) {
      offer(match.id, match.length, model.scores[match.id]);
      is_known = is_known || match.length == character;
    });
    if (!is_known) offer(model.unknown, character, model.unknown_score);
    at += character;
  }
  return paths;
}

}  // namespace

ByteTokens ByteTokens::for_fallback(const TokenTrie& vocabulary) {
  ByteTokens tokens;
  for (int byte = 0; byte < 256; ++byte)
    tokens.ids_[byte] = vocabulary.id_of(fmt::format("<0x{:02X}>", byte));
  return tokens;
}

void WordPiece::encode(const AlignedText& word, AlignedTokens& tokens) const {
  const size_t size = word.text.size();
  const size_t before = tokens.ids.size();
  size_t at = 0;
  if (size <= most_characters || count_characters(word.text) <= most_characters) {
    for (TokenTrie::Node from = TokenTrie::kRoot; at < size; from = continuation) {
      const auto [id, length] = vocabulary.longest_prefix(word.text.substr(at), from);
      if (id == no_token) break;
      tokens.add(id, word, at, at + length);
      at += length;
    }
  }
  if (at == size) return;
  tokens.ids.resize(before);
  if (word.origins != nullptr) tokens.ranges.resize(before);
  tokens.add(unknown, word, 0, size);
}

// The path is read from its end, so the word's tokens are added backwards and then reversed.
void Unigram::encode(const AlignedText& word, AlignedTokens& tokens) const {
  const std::vector<BestPath> paths = best_paths(*this, word.text);
  const auto before = std::ssize(tokens.ids);
  for (size_t end = word.text.size(), start = 0; end > 0; end = start) {
    const int32_t id = paths[end].id;
    start = end - paths[end].length;
    while (id == unknown && start > 0 && paths[start].id == unknown) start -= paths[start].length;
    const std::string_view part = word.text.substr(start, end - start);
    if (id == unknown && bytes.covers(part) && vocabulary.id_of(part) == no_token) {
      for (size_t at = part.size(); at-- > 0;) tokens.add(bytes[part[at]], word, start, end);
    } else if (id == no_token) {
      fail("the tokenizer has no token for {:.60}, and no \"unk_id\"", part);
    } else {
      tokens.add(id, word, start, end);
    }
  }
  std::reverse(tokens.ids.begin() + before, tokens.ids.end());
  if (word.origins != nullptr) std::reverse(tokens.ranges.begin() + before, tokens.ranges.end());
}

}  // namespace tinyfuse
