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

// A symbol lies at its first byte. A merge keeps the left one and empties the right one.
struct Symbol {
  int32_t id = no_token;
  Place previous = nowhere;
  Place next = nowhere;
};

std::vector<Symbol> symbols_of(const Bpe& bpe, std::string_view word) {
  if (word.size() >= nowhere) fail("a word of the text is over the limit of 4 GiB");
  std::vector<Symbol> symbols(word.size());
  Place last = nowhere;
  const auto add = [&](int32_t id, Place place) {
    if (last != nowhere) symbols[last].next = place;
    symbols[place] = {id, std::exchange(last, place), nowhere};
  };
  bool after_unknown = false;
  for (Place at = 0; at < word.size();) {
    const std::string_view unit =
        word.substr(at, bpe.is_byte_level ? 1 : first_character(word.substr(at)).length);
    const int32_t id = bpe.is_byte_level ? bpe.bytes[unit[0]] : bpe.vocabulary.id_of(unit);
    const bool is_unknown = id == no_token && !bpe.bytes.covers(unit);
    if (id != no_token) {
      add(id, at);
    } else if (!is_unknown) {
      for (Place i = 0; i < unit.size(); ++i) add(bpe.bytes[unit[i]], at + i);
    } else if (bpe.unknown != no_token && !(bpe.fuse_unknown && after_unknown)) {
      add(bpe.unknown, at);
    }
    after_unknown = is_unknown;
    at += unit.size();
  }
  return symbols;
}

}  // namespace

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes)
    spelling += to_utf8(alphabet.code_of_byte[static_cast<uint8_t>(byte)]);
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

Bpe::Bpe(TokenTrie tokens, bool byte_level)
    : vocabulary(std::move(tokens)), is_byte_level(byte_level) {
  for (int code = 0; byte_level && code < 256; ++code) {
    const auto byte = static_cast<char>(code);
    bytes[byte] = vocabulary.id_of(spell_bytes({&byte, 1}));
  }
}

void Bpe::add_merge(const std::string& left, const std::string& right, int32_t rank) {
  const auto known = [&](const std::string& spelling) {
    const int32_t id = vocabulary.id_of(spelling);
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
  if (!left.empty() && right.starts_with(kSpaceMarker))
    joins_marker.set(static_cast<uint8_t>(left.back()));
}

size_t Bpe::first_part(std::string_view word) const {
  if (is_byte_level || ignore_merges || vocabulary.id_of(kSpaceMarker) == no_token)
    return word.size();
  for (size_t at = 0; (at = word.find(kSpaceMarker, at + 1)) != std::string_view::npos;) {
    // A character that has no token is spelled by others, whose merges may differ.
    const size_t length = last_character(word.substr(0, at)).length;
    if (!joins_marker[static_cast<uint8_t>(word[at - 1])] &&
        vocabulary.id_of(word.substr(at - length, length)) != no_token)
      return at;
  }
  return word.size();
}

void Bpe::encode(const AlignedText& word, AlignedTokens& tokens) const {
  const std::string_view text = word.text;
  if (ignore_merges) {
    const int32_t whole =
        is_byte_level ? vocabulary.id_of(spell_bytes(text)) : vocabulary.id_of(text);
    if (whole != no_token) return tokens.add(whole, word, 0, text.size());
  }
  std::vector<Symbol> symbols = symbols_of(*this, text);
  const auto merge_at = [&](Place place) -> const Merge* {
    if (place == nowhere) return nullptr;
    const Symbol& left = symbols[place];
    if (left.id == no_token || left.next == nowhere) return nullptr;
    const auto found = merges.find(pair_key(left.id, symbols[left.next].id));
    return found == merges.end() ? nullptr : &found->second;
  };

  using Candidate = std::pair<int32_t, Place>;  // Rank, then place: of equals, the leftmost wins.
  std::vector<Candidate> heap;
  heap.reserve(text.size());  // Growing it would be much of the time for a short word.
  std::priority_queue candidates(std::greater<>(), std::move(heap));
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
  for (Place place = 0; place < symbols.size(); ++place) {
    const Symbol& symbol = symbols[place];
    if (symbol.id != no_token)
      tokens.add(symbol.id, word, place, std::min<size_t>(symbol.next, text.size()));
  }
}

void RecentWords::encode(const Bpe& bpe, std::string_view word, std::vector<int32_t>& tokens) {
  const size_t start = next_ == 0 ? 0 : words_[next_ - 1].end;
  if (next_ == words_.size() || words_[next_].text != word) {
    words_.resize(next_);
    tokens_.ids.resize(start);
    bpe.encode({word}, tokens_);
    words_.push_back({std::string(word), tokens_.ids.size()});
  }
  tokens.insert(tokens.end(), tokens_.ids.data() + start, tokens_.ids.data() + words_[next_++].end);
}

}  // namespace tinyfuse
