// Knows the tokenizer classes of transformers 5, which replace steps that a tokenizer.json gives.
#include <algorithm>
#include <array>

#include "support/error.h"
#include "text/tokenizer/tokenizer_files.h"

namespace tinyfuse::tokenizer_files {
namespace {

using pre_tokenizers::Metaspace;

constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kEndOfText = "<|endoftext|>";

// Models for which AutoTokenizer reads tokenizer.json as it is, whatever class their files name.
constexpr std::array<std::string_view, 13> kTypesWithoutClass = {
    "granite",    "granitemoe", "ministral", "ministral3", "mistral",  "mistral3",      "mixtral",
    "modernbert", "olmo2",      "olmo3",     "phi3",       "stablelm", "xlm-roberta-xl"};

// The byte-level classes keep the steps of a tokenizer.json, since the model was trained with them.
void set_gpt2_steps(const Json& config, TokenizerTables& tables) {
  auto& steps = tables.pre_tokenizers;
  if (steps.empty()) steps = {pre_tokenizers::ByteLevel{.words = {{Pattern(kGpt2Words)}}}};
  std::get<pre_tokenizers::ByteLevel>(steps.back()).adds_prefix_space =
      flag_or(config, "add_prefix_space", false);
}

void set_gpt_neox_steps(const Json& config, TokenizerTables& tables) {
  if (tables.pre_tokenizers.empty()) tables.normalizers = {normalizers::UnicodeForm{}};
  set_gpt2_steps(config, tables);
  tables.post_processor.trims_offsets = false;
}

void set_qwen2_steps(const Json& config, TokenizerTables& tables) {
  if (tables.pre_tokenizers.empty()) {
    tables.normalizers = {normalizers::UnicodeForm{}};
    tables.pre_tokenizers = {pre_tokenizers::Split{Pattern(kQwen2Words)},
                             pre_tokenizers::ByteLevel{}};
  }
  set_gpt2_steps(config, tables);
}

void set_roberta_steps(const Json& config, TokenizerTables& tables) {
  set_gpt2_steps(config, tables);
  const int32_t sep = tables.named_id("sep_token");
  tables.post_processor.wrap(tables.named_id("cls_token"), sep, sep, 0);
  tables.post_processor.trims_offsets = flag_or(config, "trim_offsets", true);
  tables.post_processor.keeps_prefix_space = flag_or(config, "add_prefix_space", false);
}

std::string unknown_text(const TokenizerTables& tables) {
  const auto found = tables.named.find("unk_token");
  return found == tables.named.end() ? "" : found->second;
}

void set_bert_steps(const Json& config, TokenizerTables& tables) {
  const bool lowercase = flag_or(config, "do_lower_case", true);
  tables.normalizers = bert_normalizer(true, flag_or(config, "tokenize_chinese_chars", true),
                                       flag_or(config, "strip_accents", lowercase), lowercase);
  tables.pre_tokenizers = {pre_tokenizers::WhitespaceSplit{.isolates_punctuation = true}};
  auto& model = std::get<WordPiece>(tables.model);
  model = {std::move(model.vocabulary)};
  model.continuation = model.vocabulary.node_of("##");
  model.unknown = unknown_token(model.vocabulary, unknown_text(tables));
  tables.post_processor = {};
  tables.post_processor.wrap(tables.named_id("cls_token"), tables.named_id("sep_token"), no_token,
                             1);
  tables.decoder = word_piece_decoder("##", true);
}

void set_unigram_steps(bool adds_prefix_space, TokenizerTables& tables) {
  std::erase_if(tables.normalizers, [](const Normalizer& step) {
    return !std::holds_alternative<normalizers::Precompiled>(step);
  });
  const Metaspace metaspace{std::string(kSpaceMarker), adds_prefix_space
                                                           ? Metaspace::Prepend::always
                                                           : Metaspace::Prepend::never};
  tables.pre_tokenizers = {pre_tokenizers::WhitespaceSplit{}, metaspace};
  std::get<Unigram>(tables.model).bytes = {};
  tables.post_processor = {};
  tables.decoder = metaspace_decoder(metaspace);
}

void set_xlm_roberta_steps(const Json& config, TokenizerTables& tables) {
  set_unigram_steps(flag_or(config, "add_prefix_space", true), tables);
  const int32_t eos = tables.named_id("eos_token");
  tables.post_processor.wrap(tables.named_id("bos_token"), eos, eos, 0);
}

void set_t5_steps(const Json& /*config*/, TokenizerTables& tables) {
  set_unigram_steps(true, tables);
  tables.post_processor.wrap(no_token, tables.named_id("eos_token"), no_token, 0);
}

void set_byte_fallback(int32_t unknown, TokenizerTables& tables) {
  Bpe& bpe = std::get<Bpe>(tables.model);
  bpe.bytes = ByteTokens::for_fallback(bpe.vocabulary);
  bpe.unknown = unknown;
  bpe.fuse_unknown = true;
  bpe.ignore_merges = false;
  tables.decoder = {std::string(kSpaceMarker), " ", " "};
  tables.decoder.byte_fallback = true;
}

void set_llama_steps(const Json& config, TokenizerTables& tables) {
  using enum Metaspace::Prepend;
  const bool adds_space = flag_or(config, "add_prefix_space", true);
  const auto where = flag_or(config, "legacy", false) ? always : first;
  tables.normalizers.clear();
  tables.pre_tokenizers = {Metaspace{std::string(kSpaceMarker), adds_space ? where : never, false}};
  set_byte_fallback(no_token, tables);
  tables.decoder.strip = " ";
  tables.decoder.strip_count = adds_space ? 1 : 0;
}

void set_gemma_steps(const Json& /*config*/, TokenizerTables& tables) {
  tables.normalizers = {
      normalizers::Replace{Pattern(" ", Pattern::Syntax::literal), std::string(kSpaceMarker)}};
  tables.pre_tokenizers.clear();
  set_byte_fallback(tables.vocabulary().id_of(unknown_text(tables)), tables);
}

const std::vector<TokenizerClass>& known_classes() {
  using enum ModelKind;
  static const TokenizerClass::Tokens bert = {
      .unk = "[UNK]", .sep = "[SEP]", .pad = "[PAD]", .cls = "[CLS]", .mask = "[MASK]"};
  static const TokenizerClass::Tokens roberta = {"<s>",   "</s>", "<unk>", "</s>",
                                                 "<pad>", "<s>",  "<mask>"};
  static const std::vector<TokenizerClass> classes = {
      {.names = {"GPT2Tokenizer"},
       .model_types = {"gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2"},
       .model = byte_level_bpe,
       .tokens = {kEndOfText, kEndOfText, kEndOfText},
       .set_steps = set_gpt2_steps},
      {.names = {"GPTNeoXTokenizer"},
       .model_types = {"gpt_neox", "mpt", "olmo", "olmoe"},
       .model = byte_level_bpe,
       .tokens = {.bos = kEndOfText, .eos = kEndOfText, .unk = kEndOfText, .pad = "<|padding|>"},
       .set_steps = set_gpt_neox_steps},
      {.names = {"Qwen2Tokenizer"},
       .model_types = {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe"},
       .model = byte_level_bpe,
       .tokens = {.eos = kEndOfText, .unk = kEndOfText, .pad = kEndOfText},
       .set_steps = set_qwen2_steps,
       .drops_options = true},
      {.names = {"RobertaTokenizer", "BartTokenizer"},
       .model_types = {"roberta", "bart"},
       .model = byte_level_bpe,
       .tokens = roberta,
       .set_steps = set_roberta_steps},
      {.names = {"BertTokenizer", "ElectraTokenizer"},
       .model_types = {"bert", "distilbert", "electra"},
       .model = word_piece,
       .tokens = bert,
       .set_steps = set_bert_steps,
       .gives_type_ids = true},
      {.names = {"DistilBertTokenizer"},
       .model = word_piece,
       .tokens = bert,
       .set_steps = set_bert_steps},
      {.names = {"XLMRobertaTokenizer"},
       .model_types = {"xlm-roberta"},
       .model = unigram,
       .tokens = roberta,
       .set_steps = set_xlm_roberta_steps},
      {.names = {"T5Tokenizer"},
       .model_types = {"t5", "mt5"},
       .model = unigram,
       .tokens = {.eos = "</s>", .unk = "<unk>", .pad = "<pad>"},
       .set_steps = set_t5_steps},
      {.names = {"LlamaTokenizer"},
       .model = character_bpe,
       .tokens = {"<s>", "</s>", "<unk>"},
       .set_steps = set_llama_steps},
      {.names = {"GemmaTokenizer"},
       .model_types = {"gemma", "gemma2", "gemma3", "gemma3_text"},
       .model = character_bpe,
       .tokens = {.bos = "<bos>", .eos = "<eos>", .unk = "<unk>", .pad = "<pad>", .mask = "<mask>"},
       .set_steps = set_gemma_steps}};
  return classes;
}

ModelKind kind_of_model(const TokenizerTables& tables) {
  if (std::holds_alternative<WordPiece>(tables.model)) return ModelKind::word_piece;
  if (std::holds_alternative<Unigram>(tables.model)) return ModelKind::unigram;
  return tables.is_byte_level() ? ModelKind::byte_level_bpe : ModelKind::character_bpe;
}

}  // namespace

// A class that was made for another kind of model is a mistake in the files, and counts as none.
const TokenizerClass* find_class(std::string_view name, std::string_view model_type, bool has_steps,
                                 const TokenizerTables& tables) {
  if (has_steps && std::ranges::count(kTypesWithoutClass, model_type) > 0) return nullptr;
  if (model_type == "qwen2") name = "";  // Its fine-tunes often name a wrong class.
  const std::string_view stem = name.substr(0, name.size() - (name.ends_with("Fast") ? 4 : 0));
  const ModelKind kind = kind_of_model(tables);
  const auto& classes = known_classes();
  for (const TokenizerClass& each : classes) {
    const bool is_named = name.empty() ? std::ranges::count(each.model_types, model_type) > 0
                                       : std::ranges::count(each.names, stem) > 0;
    if (is_named && each.model == kind) return &each;
  }
  if (has_steps) return nullptr;
  if (!name.empty()) refuse("without a tokenizer.json, the class", name);
  if (kind == ModelKind::word_piece && !model_type.empty())
    refuse("with only a vocab.txt, the model_type", model_type);
  return &*std::ranges::find(classes, kind, &TokenizerClass::model);
}

}  // namespace tinyfuse::tokenizer_files
