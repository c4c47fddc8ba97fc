// Reads the older forms of a tokenizer: vocab.json with merges.txt, and vocab.txt.
#include <algorithm>

#include "support/error.h"
#include "text/tokenizer/tokenizer_files.h"
#include "text/unicode.h"

namespace tinyfuse::tokenizer_files {
namespace {

void read_merges(std::string_view rest, Bpe& bpe) {
  for (int32_t number = 1; !rest.empty(); ++number) {
    std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : rest.empty() ? 0 : 1);
    // A token spells its white space as other characters, so none at the ends is part of one.
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
    if (line.empty() || line.starts_with("#version")) continue;
    try {
      add_merge_line(line, number, bpe);
    } catch (const Error& error) {
      fail("line {}: {}", number, error.what());
    }
  }
}

}  // namespace

// A token's id is its line, so every line counts, even a blank one.
TokenizerTables read_vocab_txt(const Path& file) {
  TokenizerTables tables;
  with_text(file, [&](std::string_view rest) {
    require_utf8(rest);
    std::vector<TokenTrie::Entry> entries;
    // A token may hold a CR, so that ends lines only in a file with no LF.
    const char end = rest.find('\n') == std::string_view::npos ? '\r' : '\n';
    while (!rest.empty()) {
      const std::string_view line = rest.substr(0, rest.find(end));
      rest.remove_prefix(std::min(line.size() + 1, rest.size()));
      add_entry(without_trailing_space(line), json_of(entries.size()), entries, tables);
    }
    tables.model = WordPiece{TokenTrie(std::move(entries))};
  });
  return tables;
}

TokenizerTables read_vocab_and_merges(const Path& vocabulary, const Path& merges) {
  TokenizerTables tables;
  with_json(vocabulary, [&](const Json& json) { start_bpe(json, true, tables); });
  with_text(merges, [&](std::string_view text) { read_merges(text, std::get<Bpe>(tables.model)); });
  return tables;
}

// merges.txt has no end mark, and without its last lines it gives other tokens and no error. What
// shows is tokens that are two others joined, though no merge makes them. A vocabulary that was
// extended by hand has a few.
void check_merges_are_whole(const Path& merges, const TokenizerTables& tables) {
  const Bpe& bpe = std::get<Bpe>(tables.model);
  std::vector<bool> reached(tables.spellings.size());
  for (const auto& merge : bpe.merges) reached[merge.second.result] = true;
  for (const auto& entry : tables.added) reached[entry.second.id] = true;
  size_t lacking = 0;
  const auto is_token = [&](std::string_view part) {
    return bpe.vocabulary.id_of(part) != no_token;
  };
  for (size_t id = 0; id < reached.size(); ++id) {
    const std::string_view spelling = tables.spellings[id];
    if (spelling.size() > 64) continue;  // Trying each cut takes quadratic time.
    for (size_t cut = 1; cut < spelling.size() && !reached[id]; ++cut) {
      reached[id] = is_token(spelling.substr(0, cut)) && is_token(spelling.substr(cut));
      lacking += reached[id] ? 1 : 0;
    }
  }
  if (lacking > reached.size() / 200) {
    fail(
        "{}: it lacks the merges for {} tokens of vocab.json, so it is cut off or is another "
        "model's. Download or copy both again.",
        merges.string(), lacking);
  }
}

}  // namespace tinyfuse::tokenizer_files
