// Reads the older form of a tokenizer: vocab.json and merges.txt.
#include <algorithm>

#include "support/error.h"
#include "text/tokenizer/tokenizer_files.h"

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

TokenizerTables read_vocab_and_merges(const Path& vocabulary, const Path& merges) {
  TokenizerTables tables;
  with_json(vocabulary, [&](const Json& json) { read_vocabulary(json, tables); });
  with_text(merges, [&](std::string_view text) { read_merges(text, tables.bpe); });
  return tables;
}

// merges.txt has no end mark, and without its last lines it gives other tokens and no error. What
// shows is tokens that are two others joined, though no merge makes them. A vocabulary that was
// extended by hand has a few.
void check_merges_are_whole(const Path& merges, const TokenizerTables& tables) {
  const Bpe& bpe = tables.bpe;
  std::vector<bool> reached(tables.bytes.size());
  for (const auto& merge : bpe.merges) reached[merge.second.result] = true;
  for (const auto& entry : tables.added) reached[entry.second.id] = true;
  size_t lacking = 0;
  for (const auto& [spelling, id] : bpe.ids) {
    if (spelling.size() > 64) continue;  // Trying each cut takes quadratic time.
    for (size_t cut = 1; cut < spelling.size() && !reached[id]; ++cut) {
      reached[id] =
          bpe.ids.contains(spelling.substr(0, cut)) && bpe.ids.contains(spelling.substr(cut));
      lacking += reached[id] ? 1 : 0;
    }
  }
  if (lacking > bpe.ids.size() / 200) {
    fail(
        "{}: it lacks the merges for {} tokens of vocab.json, so it is cut off or is another "
        "model's. Download or copy both again.",
        merges.string(), lacking);
  }
}

}  // namespace tinyfuse::tokenizer_files
