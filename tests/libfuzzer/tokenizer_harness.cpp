// Reads a tokenizer, then encodes and decodes. NULs part the bytes into a text and then either
// tokenizer.json or the older files.
#include "tests/libfuzzer/harness.h"
#include "tests/testing.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/tokenizer.h"
#include "text/unicode.h"

namespace tinyfuse::harness {
namespace {

std::string joined(const std::vector<std::string>& parts) {
  std::string bytes = "ab's  12 e\u0301\u0323<s> \n日🙂 <m> on";
  for (const std::string& part : parts) bytes += '\0' + part;
  return bytes;
}

Tokenizer load(std::string_view bytes) {
  static const testing::TemporaryFolder folder;
  if (bytes.find('\0') == std::string_view::npos) {
    write_file(folder.path / "whole.json", bytes);
    return Tokenizer::load(folder.path / "whole.json");
  }
  for (const char* name : Tokenizer::kOlderFiles) {
    const std::string_view part = bytes.substr(0, bytes.find('\0'));
    bytes.remove_prefix(std::min(part.size() + 1, bytes.size()));
    std::filesystem::remove(folder.path / name);
    if (!part.empty()) write_file(folder.path / name, part);
  }
  return Tokenizer::load(folder.path);
}

}  // namespace

std::vector<std::string> seeds() {
  const std::string vocabulary =
      R"({"a":0,"b":1,"ab":2,"Ġ":3,"Ġab":4,"?":5,"Ì":6,"<|endoftext|>":7})";
  const std::string model = R"({"model":{"vocab":)" + vocabulary;
  return {
      joined({model + R"(,"merges":["a b","Ġ ab"]},"pre_tokenizer":{"type":"ByteLevel"}})"}),
      joined({model + R"(,"type":"BPE","merges":[["a","b"]],"ignore_merges":true,"unk_token":"?",
"fuse_unk":true},"normalizer":{"type":"NFC"},"decoder":{"type":"ByteLevel"},
"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Digits","individual_digits":true},
{"type":"Split","pattern":{"Regex":"(?i:'s)|[^\\s\\p{L}]+|\\s+(?!\\S)|x*"},"behavior":"Isolated"},
{"type":"Split","pattern":{"String":"b"},"behavior":"Removed","invert":false},
{"type":"ByteLevel","add_prefix_space":false,"use_regex":false}]}})"}),
      joined({model + R"(,"merges":[]},"pre_tokenizer":{"type":"ByteLevel"},"added_tokens":[
{"id":8,"content":"<s>","special":true},{"id":9,"content":"<m>","lstrip":true,"rstrip":true},
{"id":10,"content":"on","single_word":true,"normalized":true}],
"post_processor":{"type":"TemplateProcessing","special_tokens":{"<s>":{"ids":[8]}},
"single":[{"SpecialToken":{"id":"<s>"}},{"Sequence":{"id":"A"}}],
"pair":[{"Sequence":{"id":"A"}},{"Sequence":{"id":"B","type_id":1}}]}})"}),
      joined({vocabulary, "#version: 0.2\na b\r\nĠ ab\n",
              R"({"tokenizer_class":"Qwen2Tokenizer","add_prefix_space":true,"add_bos_token":true,
"bos_token":"<s>","added_tokens_decoder":{"8":{"content":"<s>"}}})",
              R"({"<m>":9})",
              R"({"eos_token":{"content":"?"},"additional_special_tokens":["b"]})"}),
      joined({"", "", R"({"do_lower_case":true,"clean_up_tokenization_spaces":true,"max_len":9,
"truncation_side":"left"})",
              "", "", "[UNK]\n[CLS]\n[SEP]\na\n##b\n'\ns\r\ne\n"}),
      joined({R"({"model":{"type":"WordPiece","vocab":{"[UNK]":0,"a":1,"##b":2,"e":3},
"max_input_chars_per_word":5},"normalizer":{"type":"Sequence","normalizers":[{"type":"NFKD"},
{"type":"BertNormalizer"},{"type":"StripAccents"},{"type":"Lowercase"},{"type":"Strip"}]},
"pre_tokenizer":{"type":"BertPreTokenizer"},"decoder":{"type":"WordPiece"},
"post_processor":{"type":"RobertaProcessing","cls":["a",1],"sep":["e",3]}})"}),
      // This table of replacements makes a newline "é ".
      joined({R"({"model":{"vocab":[["?",0],["▁",-1],["ab",-2.5],["▁a",-2],["<0x31>",0]],"unk_id":0,
"byte_fallback":true},"normalizer":{"type":"Precompiled","precompiled_charsmap":
"MAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAKBQAAAAAAgMOpIAA="},
"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"WhitespaceSplit"},
{"type":"Metaspace","replacement":"▁","prepend_scheme":"first"}]},
"decoder":{"type":"Metaspace","replacement":"▁"}})"}),
      joined({R"({"model":{"vocab":{"a":0,"b":1,"▁":2,"▁a":3,"b▁":4,"<0xCC>":5,"<0x81>":6},
"merges":["▁ a","b ▁"],"byte_fallback":true,"unk_token":"b"},"normalizer":{"type":"Sequence",
"normalizers":[{"type":"Prepend","prepend":"▁"},{"type":"Replace","pattern":{"String":" "},
"content":"▁"}]},"pre_tokenizer":{"type":"Split","pattern":{"String":"1"},
"behavior":"MergedWithNext"},"decoder":{"type":"Sequence","decoders":[{"type":"Replace",
"pattern":{"String":"▁"},"content":" "},{"type":"ByteFallback"},{"type":"Fuse"},
{"type":"Strip","content":" ","start":1}]}})"})};
}

void read(std::string_view bytes) {
  const std::string_view text = bytes.substr(0, bytes.find('\0'));
  const Tokenizer tokenizer = load(bytes.substr(std::min(text.size() + 1, bytes.size())));
  const std::vector<int32_t> tokens = tokenizer.encode(text);
  RecentWords recent;
  tokenizer.encode("ab's", false, &recent);
  if (tokenizer.encode(text, true, &recent) != tokens) internal_error("recent words change tokens");
  std::string decoded = tokenizer.decode(tokens);
  if (const std::string whole = decoded; take_characters(decoded) != whole)
    internal_error("the decoded text is not UTF-8");
  const int64_t most = std::ssize(tokenizer.encode("")) + 20;
  const auto offsets = tokenizer.offsets(text, most);
  if (offsets.size() != tokenizer.encode(TextInput{text}, most).ids.size())
    internal_error("offsets and tokens differ in number");
  for (const auto& [start, end] : offsets) {
    if (start < 0 || start > end || end > text.size()) internal_error("an offset is out of range");
  }
  tokenizer.find_token(text);
  tokenizer.encode_escaped(text, "s");
  if (std::ssize(tokenizer.encode(TextInput{text, "ab"}, most).ids) > most)
    internal_error("a pair is too long");
}

}  // namespace tinyfuse::harness
