// Reads tokenizer.json. A step that would change the tokens is honoured or refused by name.
#include "support/error.h"
#include "text/tokenizer/tokenizer_files.h"

namespace tinyfuse::tokenizer_files {
namespace {

constexpr size_t kMaxSteps = 64;  // of a stage, and tokens that are put around a text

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

void read_model(const Json& model, TokenizerTables& tables) {
  // Old files give no type, and only BPE has merges.
  const auto type = text_or(model, "type", model.find("merges") ? "BPE" : "without merges");
  if (type != "BPE") refuse("the model", type);
  if (model["dropout"].number().value_or(0) != 0) refuse("the BPE option", "dropout");
  if (flag_or(model, "byte_fallback", false)) refuse("the BPE option", "byte_fallback");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!text_or(model, affix, "").empty()) refuse("the BPE option", affix);
  }
  read_vocabulary(model.at("vocab"), tables);
  Bpe& bpe = tables.bpe;
  bpe.ignore_merges = flag_or(model, "ignore_merges", false);
  bpe.fuse_unknown = flag_or(model, "fuse_unk", false);
  if (!model["unk_token"].is_null()) bpe.unknown = bpe.id_of(text_of(model, "unk_token"));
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

SplitStep read_split(const Json& step) {
  const Json& pattern = step.at("pattern");
  SplitStep split{pattern.find("Regex")
                      ? Pattern(text_of(pattern, "Regex"))
                      : Pattern(text_of(pattern, "String"), Pattern::Syntax::literal)};
  const std::string& behavior = text_of(step, "behavior");
  if (behavior == "Removed") {
    split.keep_matches = flag_or(step, "invert", false);
    split.keep_rest = !split.keep_matches;
  } else if (behavior != "Isolated") {
    refuse("the Split behavior", behavior);
  }
  return split;
}

void read_pre_tokenizer(const Json& stage, TokenizerTables& tables) {
  bool byte_level = false;
  for (const Json* step : steps_of(stage, "pretokenizers")) {
    const std::string type = type_of(*step);
    if (byte_level) refuse("after ByteLevel, the pre_tokenizer", type);
    if (type == "ByteLevel") {
      byte_level = true;
      tables.add_prefix_space = flag_or(*step, "add_prefix_space", true);
      if (flag_or(*step, "use_regex", true)) tables.words.emplace(kGpt2Words);
    } else if (type == "Digits") {
      const bool individual = flag_or(*step, "individual_digits", false);
      tables.splits.push_back({Pattern(individual ? R"(\p{N})" : R"(\p{N}+)")});
    } else if (type == "Split") {
      tables.splits.push_back(read_split(*step));
    } else {
      refuse("the pre_tokenizer", type);
    }
  }
  if (!byte_level) refuse("a pre_tokenizer without", "ByteLevel");
}

// A template wraps whatever earlier steps have made.
void read_template(const Json& step, TokenizerTables& tables) {
  std::vector<int32_t> first;
  int texts = 0;
  const Json::List& items = items_of(step, "single");
  if (items.size() > kMaxSteps + 1)
    fail("the post_processor adds more tokens than the limit of {}", kMaxSteps);
  for (const Json& item : items) {
    if (item.find("Sequence")) {
      ++texts;
      continue;
    }
    const std::string& name = text_of(item.at("SpecialToken"), "id");
    for (const Json& id : step.at("special_tokens").at(name).at("ids").list("\"ids\"")) {
      (texts == 0 ? first : tables.last_tokens).push_back(read_id(id, name));
      if (first.size() + tables.first_tokens.size() + tables.last_tokens.size() > kMaxSteps)
        fail("the post_processor adds more tokens than the limit of {}", kMaxSteps);
    }
  }
  if (texts != 1) fail("the post_processor's template must hold the text exactly once");
  tables.first_tokens.insert(tables.first_tokens.begin(), first.begin(), first.end());
}

}  // namespace

// "truncation" and "padding" are left unread: they record how a batch was last encoded, and
// transformers too applies them only on request.
TokenizerTables read_tokenizer_json(const Path& file) {
  TokenizerTables tables;
  with_json(file, [&](const Json& json) {
    read_model(json.at("model"), tables);
    for (const Json* step : steps_of(json["normalizer"], "normalizers")) {
      if (type_of(*step) != "NFC") refuse("the normalizer", type_of(*step));
      tables.nfc = true;
    }
    read_pre_tokenizer(json["pre_tokenizer"], tables);
    for (const Json* step : steps_of(json["post_processor"], "processors")) {
      if (type_of(*step) == "TemplateProcessing") {
        read_template(*step, tables);
      } else if (type_of(*step) != "ByteLevel") {  // That one only adjusts offsets.
        refuse("the post_processor", type_of(*step));
      }
    }
    for (const Json* step : steps_of(json["decoder"], "decoders")) {
      if (type_of(*step) != "ByteLevel") refuse("the decoder", type_of(*step));
    }
    for (const Json& token : items_of(json, "added_tokens")) {
      const std::string& text = text_of(token, "content");
      add_token(token, text, tables, read_id(token.at("id"), text));
    }
  });
  return tables;
}

}  // namespace tinyfuse::tokenizer_files
