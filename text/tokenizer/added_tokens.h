// Finds added tokens, which are matched whole before the text is cut into words.
#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tinyfuse {

struct AddedToken {
  int32_t id;
  bool special = false;      // Marks a text's structure, such as the end of a turn.
  bool normalized = false;   // Is matched after normalisation.
  bool single_word = false;  // Does not match beside a letter or digit.
  bool strip_left = false;   // Swallows the white space before it.
  bool strip_right = false;
};

class AddedTokens {
 public:
  using ByText = std::map<std::string, AddedToken, std::less<>>;

  void add(std::string text, const AddedToken& token);  // `text` must not be empty

  // Appends those in `text`, and has `encode_between` append what lies between them. Of several
  // that start at one place, the longest wins. One that `escape` follows stays text.
  void encode(std::string_view text, std::string_view escape, std::vector<int32_t>& tokens,
              const std::function<void(std::string_view)>& encode_between) const;

  bool splits_special = false;  // Special tokens stay text.

 private:
  const ByText::value_type* longest_at_start(std::string_view text) const;

  ByText by_text_;
  std::bitset<256> first_bytes_;
};

}  // namespace tinyfuse
