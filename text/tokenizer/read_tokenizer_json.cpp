// Reads tokenizer.json. A step that would change the tokens is honoured or refused by name.
#include <algorithm>

#include "support/error.h"
#include "support/utf8.h"
#include "text/tokenizer/tokenizer_files.h"

namespace tinyfuse::tokenizer_files {
namespace {

constexpr size_t kMaxSteps = 64;        // of a stage, and tokens that are put around a text
constexpr double kUnknownPenalty = 10;  // SentencePiece's, below the lowest score

std::string type_of(const Json& step) { return text_or(step, "type", "none"); }

// The steps of a stage, with its Sequences flattened.
std::vector<const Json*> steps_of(const Json& stage, const char* list) {
  std::vector<const Json*> steps;
  std::vector<const Json*> stack = {&stage};
  while (!stack.empty()) {
    const Json* step = stack.back();
    stack.pop_back();
    if (type_of(*step) == "Sequence") {
      const Json::List& parts = step->at(list).list(in_quotes(list));
      for (size_t i = parts.size(); i-- > 0;) stack.push_back(&parts[i]);
    } else if (!step->is_null()) {
      steps.push_back(step);
    }
  }
  if (steps.size() > kMaxSteps) fail("there are more {} than the limit of {}", list, kMaxSteps);
  return steps;
}

int32_t count_or(const Json& object, const char* name, int32_t fallback) {
  const int64_t count = object[name].is_null() ? fallback : object[name].integer(in_quotes(name));
  if (count < 0 || count > INT32_MAX)
    fail("\"{}\" must be from 0 to {}, not {}", name, INT32_MAX, count);
  return static_cast<int32_t>(count);
}

const std::string& character_of(const Json& object, const char* name) {
  const std::string& text = text_of(object, name);
  if (count_characters(text) != 1) fail("\"{}\" must be one character, not \"{:.60}\"", name, text);
  return text;
}

// Only where the matches just cut the text may one be empty.
Pattern read_pattern(const Json& step, bool may_match_nothing) {
  const Json& pattern = step.at("pattern");
  const bool is_regex = pattern.find("Regex") != nullptr;
  const std::string& source = text_of(pattern, is_regex ? "Regex" : "String");
  Pattern result(source, is_regex ? Pattern::Syntax::regex : Pattern::Syntax::literal);
  if (!may_match_nothing && result.may_match_nothing())
    refuse(fmt::format("since it can match nothing, the {} pattern", type_of(step)), source);
  return result;
}

void read_normalizer(const Json& step, std::vector<Normalizer>& steps) {
  using namespace normalizers;
  const std::string type = type_of(step);
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    steps.emplace_back(UnicodeForm{type.ends_with('C'), type.starts_with("NFK")});
  } else if (type == "BertNormalizer") {
    const bool lowercase = flag_or(step, "lowercase", true);
    std::ranges::move(bert_normalizer(flag_or(step, "clean_text", true),
                                      flag_or(step, "handle_chinese_chars", true),
                                      flag_or(step, "strip_accents", lowercase), lowercase),
                      std::back_inserter(steps));
  } else if (type == "Lowercase") {
    steps.emplace_back(CharacterMap{.lowercases = true});
  } else if (type == "StripAccents") {
    steps.emplace_back(CharacterMap{.marks = CharacterMap::Marks::drop_all});
  } else if (type == "Replace") {
    steps.emplace_back(Replace{read_pattern(step, false), text_of(step, "content")});
  } else if (type == "Prepend") {
    steps.emplace_back(Prepend{text_of(step, "prepend")});
  } else if (type == "Strip") {
    steps.emplace_back(
        Strip{flag_or(step, "strip_left", true), flag_or(step, "strip_right", true)});
  } else if (type == "Precompiled") {
    steps.emplace_back(Precompiled(text_of(step, "precompiled_charsmap")));
  } else {
    refuse("the normalizer", type);
  }
}

pre_tokenizers::Split read_split(const Json& step) {
  using enum pre_tokenizers::Split::Matches;
  const std::string behavior = text_or(step, "behavior", "none");
  Pattern pattern = read_pattern(step, !behavior.starts_with("Merged"));
  for (const auto& [name, matches] : {std::pair{"Isolated", isolated},
                                      {"Removed", removed},
                                      {"MergedWithPrevious", merged_with_previous},
                                      {"MergedWithNext", merged_with_next}}) {
    if (behavior == name) return {std::move(pattern), matches, flag_or(step, "invert", false)};
  }
  refuse("the Split behavior", behavior);
}

// Older files have "add_prefix_space" in place of "prepend_scheme".
pre_tokenizers::Metaspace read_metaspace(const Json& step) {
  using enum pre_tokenizers::Metaspace::Prepend;
  const std::string scheme =
      flag_or(step, "add_prefix_space", true) ? text_or(step, "prepend_scheme", "always") : "never";
  for (const auto& [name, prepend] :
       {std::pair{"always", always}, {"first", first}, {"never", never}}) {
    if (scheme == name)
      return {character_of(step, "replacement"), prepend, flag_or(step, "split", true)};
  }
  refuse("the prepend_scheme", scheme);
}

PreTokenizer read_pre_tokenizer(const Json& step) {
  using namespace pre_tokenizers;
  const std::string type = type_of(step);
  if (type == "ByteLevel") {
    ByteLevel byte_level{flag_or(step, "add_prefix_space", true)};
    if (flag_or(step, "use_regex", true)) byte_level.words = {Pattern(kGpt2Words)};
    return byte_level;
  }
  if (type == "Digits")
    return Split{Pattern(flag_or(step, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)")};
  if (type == "Split") return read_split(step);
  if (type == "WhitespaceSplit") return WhitespaceSplit{};
  if (type == "BertPreTokenizer") return WhitespaceSplit{.isolates_punctuation = true};
  if (type == "Metaspace") return read_metaspace(step);
  refuse("the pre_tokenizer", type);
}

// Says whether the tokenizer is byte-level.
bool read_pre_tokenizers(const Json& stage, TokenizerTables& tables) {
  bool byte_level = false;
  bool metaspace = false;  // Each more could double the text.
  for (const Json* step : steps_of(stage, "pretokenizers")) {
    const std::string type = type_of(*step);
    if (byte_level) refuse("after ByteLevel, the pre_tokenizer", type);
    if (type == "Metaspace" && std::exchange(metaspace, true)) refuse("a second", type);
    byte_level = type == "ByteLevel";
    tables.pre_tokenizers.push_back(read_pre_tokenizer(*step));
  }
  return byte_level;
}

void read_bpe(const Json& model, bool byte_level, TokenizerTables& tables) {
  if (model["dropout"].number().value_or(0) != 0) refuse("the BPE option", "dropout");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!text_or(model, affix, "").empty()) refuse("the BPE option", affix);
  }
  Bpe& bpe = start_bpe(model.at("vocab"), byte_level, tables);
  if (flag_or(model, "byte_fallback", false)) {
    if (byte_level) refuse("with ByteLevel, the BPE option", "byte_fallback");
    bpe.bytes = ByteTokens::for_fallback(bpe.vocabulary);
  }
  bpe.ignore_merges = flag_or(model, "ignore_merges", false);
  bpe.fuse_unknown = flag_or(model, "fuse_unk", false);
  if (!model["unk_token"].is_null())
    bpe.unknown = bpe.vocabulary.id_of(text_of(model, "unk_token"));
  int32_t rank = 0;
  for (const Json& merge : model.at("merges").list("\"merges\"")) {
    if (const auto* line = merge.get_if<std::string>()) {
      add_merge_line(*line, rank++, bpe);
      continue;
    }
    const Json::List& pair = merge.list("a merge");
    if (pair.size() != 2) fail("a merge must be two tokens, not {:.60}", to_line(merge));
    bpe.add_merge(pair[0].text("a merge's token"), pair[1].text("a merge's token"), rank++);
  }
}

WordPiece read_word_piece(const Json& model, TokenizerTables& tables) {
  WordPiece result{read_vocabulary(model.at("vocab"), tables)};
  result.continuation =
      result.vocabulary.node_of(text_or(model, "continuing_subword_prefix", "##"));
  result.unknown = unknown_token(result.vocabulary, text_or(model, "unk_token", "[UNK]"));
  result.most_characters = count_or(model, "max_input_chars_per_word", 100);
  return result;
}

Unigram read_unigram(const Json& model, TokenizerTables& tables) {
  Unigram result;
  std::vector<TokenTrie::Entry> entries;
  for (const Json& entry : model.at("vocab").list("Unigram's \"vocab\"")) {
    const auto* pair = entry.get_if<Json::List>();
    const auto score = pair != nullptr && pair->size() == 2 ? pair->back().number() : std::nullopt;
    if (!score) fail("Unigram's \"vocab\" must list tokens and scores, not {:.60}", to_line(entry));
    add_entry(pair->front().text("a token"), json_of(entries.size()), entries, tables);
    result.scores.push_back(*score);
  }
  if (entries.empty()) fail("the vocabulary is empty");
  result.vocabulary = TokenTrie(std::move(entries));
  result.unknown_score = std::ranges::min(result.scores) - kUnknownPenalty;
  if (!model["unk_id"].is_null()) result.unknown = count_or(model, "unk_id", 0);
  if (result.unknown >= std::ssize(result.scores))
    fail("\"unk_id\" is {}, which the vocabulary lacks", result.unknown);
  if (flag_or(model, "byte_fallback", false))
    result.bytes = ByteTokens::for_fallback(result.vocabulary);
  return result;
}

void read_model(const Json& model, bool byte_level, TokenizerTables& tables) {
  // Old files give no type.
  const std::string type = text_or(model, "type",
                                   model.find("merges")                      ? "BPE"
                                   : model["vocab"].get_if<Json::List>()     ? "Unigram"
                                   : model.find("continuing_subword_prefix") ? "WordPiece"
                                                                             : "WordLevel");
  if (type == "BPE") return read_bpe(model, byte_level, tables);
  if (type != "WordPiece" && type != "Unigram") refuse("the model", type);
  if (byte_level) refuse("with ByteLevel, the model", type);
  if (type == "WordPiece") {
    tables.model = read_word_piece(model, tables);
  } else {
    tables.model = read_unigram(model, tables);
  }
}

PostProcessor::Template read_template(const Json& step, const char* name, size_t texts) {
  PostProcessor::Template items;
  std::string order;  // of its texts
  for (const Json& item : items_of(step, name)) {
    if (const Json* text = item.find("Sequence")) {
      order += text_of(*text, "id") == "A" ? 'A' : 'B';
      items.push_back({order.back() == 'A' ? PostProcessor::kFirstText : PostProcessor::kSecondText,
                       count_or(*text, "type_id", 0)});
      continue;
    }
    const Json& special = item.at("SpecialToken");
    const std::string& token = text_of(special, "id");
    for (const Json& id : step.at("special_tokens").at(token).at("ids").list("\"ids\"")) {
      items.push_back({read_id(id, token), count_or(special, "type_id", 0)});
      if (items.size() - order.size() > kMaxSteps)
        fail("the post_processor adds more tokens than the limit of {}", kMaxSteps);
    }
  }
  if (texts == 1 && order != "A")
    fail("the post_processor's template must hold the text exactly once");
  // A faulty template for pairs is no reason to refuse single texts.
  if (texts == 2 && order != "AB" && order != "BA") items.clear();
  return items;
}

int32_t id_in_pair(const Json& step, const char* name) {
  const Json::List& pair = items_of(step, name);
  if (pair.size() != 2) fail("{}'s \"{}\" must be a token and its id", type_of(step), name);
  return read_id(pair[1], name);
}

void read_post_processors(const Json& stage, PostProcessor& result) {
  bool has_template = false;
  for (const Json* step : steps_of(stage, "processors")) {
    const std::string type = type_of(*step);
    const bool is_roberta = type == "RobertaProcessing";
    if ((is_roberta || type == "ByteLevel") && flag_or(*step, "trim_offsets", true)) {
      result.trims_offsets = true;
      result.keeps_prefix_space = flag_or(*step, "add_prefix_space", true);
    }
    if (type == "ByteLevel") continue;
    if (std::exchange(has_template, true)) refuse("after a template, the post_processor", type);
    if (type == "TemplateProcessing") {
      result.single = read_template(*step, "single", 1);
      result.pair = read_template(*step, "pair", 2);
    } else if (is_roberta || type == "BertProcessing") {
      const int32_t sep = id_in_pair(*step, "sep");
      result.wrap(id_in_pair(*step, "cls"), sep, is_roberta ? sep : no_token, is_roberta ? 0 : 1);
    } else {
      refuse("the post_processor", type);
    }
  }
}

// Reads a step that gives each token its spaces. Says whether it is one.
bool read_spaces(const Json& step, TokenDecoder& decoder) {
  const std::string type = type_of(step);
  if (type == "Replace") {
    if (step.at("pattern").find("Regex")) refuse("with a Regex, the decoder", type);
    decoder.marker = text_of(step.at("pattern"), "String");
    decoder.space = decoder.first_space = text_of(step, "content");
    if (decoder.marker.empty() || decoder.space.size() > kMaxSteps)
      refuse("with an empty pattern or a content of over 64 bytes, the decoder", type);
  } else if (type == "Metaspace") {
    decoder = metaspace_decoder(read_metaspace(step));
  } else if (type == "WordPiece") {
    decoder = word_piece_decoder(text_or(step, "prefix", "##"), flag_or(step, "cleanup", true));
  } else {
    return false;
  }
  return true;
}

// A stream can follow these steps only in this order, which is the one that files have.
void read_decoders(const Json& stage, bool byte_level, TokenDecoder& decoder) {
  const std::vector<const Json*> steps = steps_of(stage, "decoders");
  auto next = steps.begin();
  const auto take = [&](const char* type) {
    return next != steps.end() && type_of(**next) == type ? *next++ : nullptr;
  };
  if (byte_level) {
    take("ByteLevel");
  } else {
    decoder.joins_with_spaces = stage.is_null();
    if (next != steps.end() && read_spaces(**next, decoder)) ++next;
    decoder.byte_fallback = take("ByteFallback") != nullptr;
    if (const Json* strip = take("Fuse") != nullptr ? take("Strip") : nullptr) {
      if (count_or(*strip, "stop", 0) != 0) refuse("the Strip decoder's option", "stop");
      decoder.strip = character_of(*strip, "content");
      decoder.strip_count = count_or(*strip, "start", 0);
    }
  }
  if (next != steps.end()) refuse("in this place, the decoder", type_of(**next));
}

}  // namespace

// Of "truncation" and "padding", only the side to cut is read. The rest records how a batch was
// last encoded, and transformers too applies it only on request.
TokenizerTables read_tokenizer_json(const Path& file) {
  TokenizerTables tables;
  with_json(file, [&](const Json& json) {
    for (const Json* step : steps_of(json["normalizer"], "normalizers"))
      read_normalizer(*step, tables.normalizers);
    const bool byte_level = read_pre_tokenizers(json["pre_tokenizer"], tables);
    read_model(json.at("model"), byte_level, tables);
    read_post_processors(json["post_processor"], tables.post_processor);
    read_decoders(json["decoder"], byte_level, tables.decoder);
    tables.truncates_left = text_or(json["truncation"], "direction", "Right") == "Left";
    for (const Json& token : items_of(json, "added_tokens")) {
      const std::string& text = text_of(token, "content");
      add_token(token, text, tables, read_id(token.at("id"), text));
    }
  });
  return tables;
}

}  // namespace tinyfuse::tokenizer_files
