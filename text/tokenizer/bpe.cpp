// Implements the byte alphabet, and BPE merging in O(n log n) with a linked list and a heap.
#include "text/tokenizer/bpe.h"

#include <functional>
#include <queue>
#include <utility>

#include "support/error.h"
#include "text/unicode.h"

namespace tinyfuse {
namespace {

// Printable Latin-1 bytes stand for themselves. The other 68 take the codes from 256 up, in order.
struct Alphabet {
  std::array<char32_t, 256> code_of_byte{};
  std::array<int, 256 + 68> byte_of_code{};
};

constexpr Alphabet alphabet = [] {
  Alphabet result;
  result.byte_of_code.fill(-1);
  char32_t spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const char32_t code = printable ? byte : spare++;
    result.code_of_byte[byte] = code;
    result.byte_of_code[code] = byte;
  }
  return result;
}();

uint64_t pair_key(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

using Place = uint32_t;
constexpr Place nowhere = UINT32_MAX;

// A merge keeps the left symbol and empties the right one, so places never move.
struct Symbol {
  int32_t id;
  Place previous;
  Place next;
};

std::vector<Symbol> symbols_of(const Bpe& bpe, std::string_view word) {
  if (word.size() >= nowhere) fail("a word of the text is over the limit of 4 GiB");
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  bool after_unknown = false;
  for (const char byte : word) {
    const int32_t id = bpe.byte_ids[static_cast<uint8_t>(byte)];
    const bool left_out = bpe.unknown == no_token || (bpe.fuse_unknown && after_unknown);
    after_unknown = id == no_token;
    if (id == no_token && left_out) continue;
    const auto place = static_cast<Place>(symbols.size());
    if (place > 0) symbols.back().next = place;
    symbols.push_back(
        {id == no_token ? bpe.unknown : id, place > 0 ? place - 1 : nowhere, nowhere});
  }
  return symbols;
}

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    const char32_t code = alphabet.code_of_byte[static_cast<uint8_t>(byte)];
    if (code >= 0x80) spelling += static_cast<char>(0xC0 | code >> 6);
    spelling += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
  return spelling;
}

std::optional<std::string> bytes_spelled(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const Character character = first_character(spelling);
    if (character.form != Character::Form::whole) return std::nullopt;
    if (character.code >= alphabet.byte_of_code.size()) return std::nullopt;
    const int byte = alphabet.byte_of_code[character.code];
    if (byte < 0) return std::nullopt;
    bytes += static_cast<char>(byte);
    spelling.remove_prefix(character.length);
  }
  return bytes;
}

int32_t Bpe::id_of(const std::string& spelling) const {
  const auto found = ids.find(spelling);
  return found == ids.end() ? no_token : found->second;
}

void Bpe::add_merge(const std::string& left, const std::string& right, int32_t rank) {
  const auto known = [&](const std::string& spelling) {
    const int32_t id = id_of(spelling);
    if (id == no_token) {
      fail(
          "the merge \"{:.60} {:.60}\" needs the token \"{:.60}\", which the vocabulary lacks. "
          "Take the merges and the vocabulary from the same model.",
          left, right, spelling);
    }
    return id;
  };
  const int32_t left_id = known(left);
  const int32_t right_id = known(right);
  merges[pair_key(left_id, right_id)] = {rank, known(left + right)};
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& tokens) const {
  if (const int32_t whole = ignore_merges ? id_of(spell_bytes(word)) : no_token;
      whole != no_token) {
    tokens.push_back(whole);
    return;
  }
  std::vector<Symbol> symbols = symbols_of(*this, word);
  const auto merge_at = [&](Place place) -> const Merge* {
    if (place == nowhere) return nullptr;
    const Symbol& left = symbols[place];
    if (left.id == no_token || left.next == nowhere) return nullptr;
    const auto found = merges.find(pair_key(left.id, symbols[left.next].id));
    return found == merges.end() ? nullptr : &found->second;
  };

  using Candidate = std::pair<int32_t, Place>;  // Rank, then place: of equals, the leftmost wins.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto consider = [&](Place place) {
    if (const Merge* merge = merge_at(place)) candidates.emplace(merge->rank, place);
  };
  for (Place place = 0; place < symbols.size(); ++place) consider(place);

  while (!candidates.empty()) {
    const auto [rank, place] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(place);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the pair has merged since.
    Symbol& left = symbols[place];
    Symbol& right = symbols[left.next];
    left.id = merge->result;
    right.id = no_token;
    left.next = right.next;
    if (left.next != nowhere) symbols[left.next].previous = place;
    consider(left.previous);
    consider(place);
  }
  for (const Symbol& symbol : symbols) {
    if (symbol.id != no_token) tokens.push_back(symbol.id);
  }
}

void RecentWords::encode(const Bpe& bpe, std::string_view word, std::vector<int32_t>& tokens) {
  const size_t start = next_ == 0 ? 0 : words_[next_ - 1].end;
  if (next_ == words_.size() || words_[next_].text != word) {
    words_.resize(next_);
    tokens_.resize(start);
    bpe.encode(word, tokens_);
    words_.push_back({std::string(word), tokens_.size()});
  }
  tokens.insert(tokens.end(), tokens_.data() + start, tokens_.data() + words_[next_++].end);
}

}  // namespace tinyfuse
