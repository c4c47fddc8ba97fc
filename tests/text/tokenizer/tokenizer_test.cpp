// The tokenizer, on small vocabularies in which each rule decides the result.
#include "text/tokenizer/tokenizer.h"

#include <nlohmann/json.hpp>

#include "tests/testing.h"
#include "text/tokenizer/bpe.h"

namespace tinyfuse::testing {
namespace {

using Json = nlohmann::json;
using Tokens = std::vector<int32_t>;

// A tokenizer.json in which each byte's id is its value.
struct Toy {
  Toy() {
    for (int byte = 0; byte < 256; ++byte) add(std::string(1, static_cast<char>(byte)));
  }

  void add(const std::string& bytes) {
    Json& vocabulary = file["model"]["vocab"];
    vocabulary.emplace(spell_bytes(bytes), vocabulary.size());
  }
  void merge(const std::string& left, const std::string& right) {
    add(left + right);
    file["model"]["merges"].push_back(Json::array({spell_bytes(left), spell_bytes(right)}));
  }
  void split_by(const std::string& regex) {
    set("/pre_tokenizer",
        R"({"type": "Sequence", "pretokenizers": [{"type": "Split", "behavior": "Isolated"},
        {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]})");
    file["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = regex;
  }
  void set(const char* path, const char* json) {
    file[Json::json_pointer(path)] = Json::parse(json);
  }

  Tokenizer load() const {
    write_file(folder.path / "tokenizer.json", file.dump());
    return Tokenizer::load(folder.path);
  }

  // The tokens' bytes, each followed by a bar.
  std::string cut(const std::string& text) const {
    const Tokenizer tokenizer = load();
    std::string result;
    for (const int32_t token : tokenizer.encode(text)) result += tokenizer.bytes_of(token) + "|";
    return result;
  }

  // Whether the text is cut into exactly these words, which are made tokens to show it.
  bool has_words(const std::vector<std::string>& words) {
    set("/model/ignore_merges", "true");
    std::string text;
    std::string expected;
    for (const std::string& word : words) {
      add(word);
      add(text += word);
      expected += word + "|";
    }
    return cut(text) == expected;
  }

  TemporaryFolder folder;
  Json file = Json::parse(R"({"model": {"vocab": {}, "merges": []},
      "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}})");
};

TEST_CASE_FIXTURE(Toy, "merges go by rank, and equals from the left") {
  merge("b", "c");
  merge("a", "b");
  merge("a", "a");
  merge("aa", "aa");
  CHECK(cut("abc") == "a|bc|");
  CHECK(cut("abd") == "ab|d|");
  CHECK(cut("aaaaaaa") == "aaaa|aa|a|");
  CHECK(cut("").empty());
  CHECK(load().encode(std::string(400'000, 'a')).size() == 100'000);
  set("/model/merges", R"(["a b", "b c"])");
  CHECK(cut("abc") == "ab|c|");
}

TEST_CASE_FIXTURE(Toy, "ignore_merges takes a known word whole") {
  add("abc");
  CHECK(cut("abc") == "a|b|c|");
  set("/model/ignore_merges", "true");
  CHECK(cut("abc") == "abc|");
}

TEST_CASE_FIXTURE(Toy, "words as GPT-2 cuts them") {
  CHECK(has_words({"we", "'ll", " I", "'", "LL", " 2024", "!?"}));
  CHECK(has_words({"a", "  ", " b", "\n\n", "\n", "c", "   "}));
  CHECK(has_words({"cafe", "\u0301", " 日本語", " 🙂🙂"}));
  CHECK(has_words({"a", " \u180E!", "\u00A0", "b"}));
}

TEST_CASE_FIXTURE(Toy, "words as SmolLM2 cuts them") {
  set("/pre_tokenizer", R"({"type": "Sequence", "pretokenizers": [
      {"type": "Digits", "individual_digits": true}, {"type": "ByteLevel", "add_prefix_space": false}]})");
  CHECK(has_words({"in", " ", "2", "0", "½", " days"}));
  set("/pre_tokenizer/pretokenizers/0/individual_digits", "false");
  CHECK(has_words({"in", " ", "20½", " days"}));
}

TEST_CASE_FIXTURE(Toy, "Split isolates or removes") {
  split_by(R"((?i:'ll)|\p{N}{1,3}|[^\s\p{N}']+|x*)");
  CHECK(has_words({"I", "'LL", " ", "123", "45", "a.b"}));
  set("/pre_tokenizer/pretokenizers/0",
      R"({"type": "Split", "pattern": {"String": "."}, "behavior": "Removed"})");
  CHECK(cut("a.b") == "a|b|");
  set("/pre_tokenizer/pretokenizers/0/invert", "true");
  CHECK(cut("a.b") == ".|");
}

TEST_CASE_FIXTURE(Toy, "a pattern may backtrack over a long text, but not without end") {
  const auto count = [&](const char* regex, const std::string& text) {
    split_by(regex);
    file["pre_tokenizer"]["pretokenizers"][0]["behavior"] = "Removed";
    return load().encode(text).size();
  };
  const size_t past_default_limit = 11'000'000;  // PCRE2's
  CHECK(count(R"(\s*[\r\n]+|\s+(?!\S)|\s+)", std::string(past_default_limit, ' ') + "x") == 1);
  CHECK(count(R"((?:\r?\n)+)", std::string(100'000, '\n') + "x") == 1);
  CHECK(contains(error_of([&] { count(R"((a|aa)+\d)", std::string(60, 'a')); }), "cannot cut"));
}

TEST_CASE_FIXTURE(Toy, "the longest added token is found among many that start alike") {
  for (int i = 0; i < 5000; ++i)
    file["added_tokens"].push_back({{"id", 256 + i}, {"content", "<" + std::to_string(i * 2)}});
  CHECK(cut("<99989<9997<<201<1") == "<9998|9|<|9|9|9|7|<|<20|1|<|1|");
  set("/added_tokens", R"([{"id": 256, "content": "\n", "rstrip": true}])");
  CHECK(load().encode(std::string(200'000, '\n') + " x").size() == 200'001);
}

TEST_CASE_FIXTURE(Toy, "NFC orders and composes marks, however many") {
  set("/normalizer", R"({"type": "NFC"})");
  const Tokenizer tokenizer = load();
  const auto normalized = [&](const std::string& text) {
    return tokenizer.decode(tokenizer.encode(text));
  };
  CHECK(normalized("\u0301\u0323\u212B\u1112\u1161\u11AB\u1E0B\u0323\u0958\u0300\u0301") ==
        "\u0323\u0301\u00C5\uD55C\u1E0D\u0307\u0915\u093C\u0300\u0301");
  std::string mixed;
  std::string below;
  std::string above;
  for (int i = 0; i < 100'000; ++i) {
    mixed += "\u0301\u0323";
    below += "\u0323";
    above += "\u0301";
  }
  CHECK((normalized(mixed) == below + above));
}

TEST_CASE_FIXTURE(Toy, "added tokens are matched first, and the longest wins") {
  set("/added_tokens", R"([{"id": 256, "content": "<a>"}, {"id": 257, "content": "<a> b"},
      {"id": 258, "content": "<m>", "lstrip": true, "rstrip": true},
      {"id": 259, "content": "on", "single_word": true}])");
  CHECK(cut("x<a><a> b<a") == "x|<a>|<a> b|<|a|");
  CHECK(cut("x \n<m>  <m> y") == "x|<m>|<m>|y|");
  CHECK(cut("on éon") == "on| |\xC3|\xA9|o|n|");
  CHECK(load().find_token("<a>") == 256);
  CHECK(load().find_token(" ") == 32);
  CHECK(!load().find_token("<a> "));
  set("/pre_tokenizer/add_prefix_space", "true");
  CHECK(cut("x<a>y<a> z") == " |x|<a>| |y|<a>| |z|");
  CHECK(cut("").empty());
}

TEST_CASE_FIXTURE(Toy, "NFC comes between raw and normalized added tokens") {
  set("/normalizer", R"({"type": "NFC"})");
  set("/added_tokens", R"([{"id": 256, "content": "\u00e9!", "normalized": true},
      {"id": 257, "content": "\u00e9?", "normalized": false}])");
  CHECK(load().encode("e\u0301!e\u0301?") == Tokens{256, 0xC3, 0xA9, '?'});
  CHECK(load().encode(std::string("a\0b", 3)) == Tokens{'a', 0, 'b'});
}

TEST_CASE_FIXTURE(Toy, "the post-processor adds its tokens on request") {
  set("/post_processor", R"({"type": "Sequence", "processors": [{"type": "ByteLevel"},
      {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [1]}, "</s>": {"ids": [2]}},
       "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}},
                  {"SpecialToken": {"id": "</s>"}}]}]})");
  CHECK(load().encode("a") == Tokens{1, 'a', 2});
  CHECK(load().encode("a", false) == Tokens{'a'});
}

TEST_CASE_FIXTURE(Toy, "a byte that the vocabulary lacks") {
  file["model"]["vocab"].erase("x");
  CHECK(cut("axxb") == "a|b|");
  set("/model/unk_token", R"("?")");
  CHECK(cut("axxb") == "a|?|?|b|");
  set("/model/fuse_unk", "true");
  CHECK(cut("axxb") == "a|?|b|");
}

TEST_CASE_FIXTURE(Toy, "a stream gives only whole characters") {
  StreamDecoder stream(load());
  for (const int32_t token : {0xF0, 0x9F, 50'000, -1, 0x99}) CHECK(stream.push(token).empty());
  CHECK(stream.push(0x82) == "🙂");
  CHECK(stream.push(0xE6).empty());
  CHECK(stream.push('a') == "\uFFFDa");
  CHECK(stream.push(0xFF) == "\uFFFD");
  CHECK(stream.push(0xE6).empty());
  CHECK(stream.finish() == "\uFFFD");
  CHECK(stream.finish().empty());
  CHECK(load().decode(Tokens{0xED, 0xA0, 0x80, 'a', 0xF0, 0x9F}) == "\uFFFD\uFFFD\uFFFDa\uFFFD");
}

TEST_CASE_FIXTURE(Toy, "invalid UTF-8 is refused") {
  const Tokenizer tokenizer = load();
  for (const char* text :
       {"ab\xE9 ", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80", "ab\xE6"}) {
    CHECK(contains(error_of([&] { tokenizer.encode(text); }), "not valid UTF-8 at byte 2"));
  }
}

TEST_CASE("what is not supported, or wrong, is refused by name") {
  struct Case {
    const char* path;
    const char* json;
    const char* named;
  };
  for (const Case& bad : std::vector<Case>{
           {"/model/type", R"("WordLevel")", "WordLevel"},
           {"/model/type", R"("Unigram")", "with ByteLevel"},
           {"/model/byte_fallback", "true", "byte_fallback"},
           {"/model/dropout", "0.1", "dropout"},
           {"/model/end_of_word_suffix", R"("</w>")", "end_of_word_suffix"},
           {"/model/merges", R"(["a b"])", "\"ab\""},
           {"/model/merges", R"(["abc"])", "two tokens"},
           {"/model/merges", "[7]", "a merge must be a list"},
           {"/model/vocab/a", "-1", "the token \"a\""},
           {"/model/vocab/a", "4000000000", "the token \"a\""},
           {"/normalizer", R"({"type": "Nmt"})", "Nmt"},
           {"/normalizer", R"({"type": "Precompiled", "precompiled_charsmap": "/////w=="})",
            "damaged"},
           {"/normalizer", R"({"type": "Replace", "pattern": {"Regex": "a*"}})", "match nothing"},
           {"/normalizer", R"({"type": "Replace", "pattern": {"String": ""}})", "match nothing"},
           {"/pre_tokenizer", R"({"type": "UnicodeScripts"})", "UnicodeScripts"},
           {"/pre_tokenizer", R"({"type": "Metaspace", "replacement": ""})", "one character"},
           {"/pre_tokenizer", R"({"type": "Split", "pattern": {"Regex": "("}})", "cannot compile"},
           {"/pre_tokenizer",
            R"({"type": "Split", "pattern": {"Regex": "a"}, "behavior": "Contiguous"})",
            "Contiguous"},
           {"/pre_tokenizer", R"({"type": "Split", "pattern": {"Regex": "[a[bc]]"}})", "class"},
           {"/pre_tokenizer", R"({"type": "Split", "pattern": {"Regex": "[a-z&&b]"}})", "class"},
           {"/post_processor", R"({"type": "BertProcessing"})", "BertProcessing"},
           {"/post_processor", R"({"type": "Other"})", "Other"},
           {"/decoder", R"({"type": "WordPiece"})", "WordPiece"}}) {
    Toy toy;
    toy.set(bad.path, bad.json);
    const std::string message = error_of([&] { toy.load(); });
    CHECK_MESSAGE(contains(message, bad.named), message);
    CHECK(contains(message, "tokenizer.json: "));
  }
}

TEST_CASE_FIXTURE(Toy, "a file past a limit is refused, and the limit is named") {
  const Path path = folder.path / "tokenizer.json";
  const auto error = [&] { return error_of([&] { Tokenizer::load(path); }); };
  write_file(path, R"({"model": {"merges": [], "vocab": {"\"[": )" + std::string(100'000, '['));
  CHECK(contains(error(), "limit of 64 levels"));
  std::string many = "[";
  for (int i = 0; i <= 8'000'000; ++i) many += "0,";
  write_file(path, many);
  CHECK(contains(error(), "limit of 8000000 values"));
  std::filesystem::resize_file(path, uint64_t{1} << 32);
  CHECK(contains(error(), "limit of 128 MiB"));

  const auto error_with = [&](const char* key, const Json& value) {
    Json changed = file;
    changed[key] = value;
    write_file(path, changed.dump());
    return error();
  };
  const auto added = [](size_t size) {
    return Json{{{"id", 256}, {"content", std::string(size, '[')}}};
  };
  CHECK(error_with("added_tokens", added(4096)) == "no error");
  CHECK(contains(error_with("added_tokens", added(4097)), "limit of 4096 bytes"));
  const Json steps = {{"type", "Sequence"}, {"normalizers", Json(65, Json{{"type", "NFC"}})}};
  CHECK(contains(error_with("normalizer", steps), "more normalizers than the limit of 64"));
  Json wrap =
      Json::parse(R"({"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s"}}]})");
  wrap["special_tokens"]["s"]["ids"] = std::vector(65, 1);
  CHECK(contains(error_with("post_processor", wrap), "more tokens than the limit of 64"));
}

TEST_CASE_FIXTURE(Toy, "missing and cut-off files") {
  CHECK(contains(error_of([&] { Tokenizer::load(folder.path); }), "no tokenizer here"));
  write_file(folder.path / "tokenizer.json", file.dump().substr(0, 100));
  CHECK(contains(error_of([&] { Tokenizer::load(folder.path); }), "tokenizer.json: damaged"));
}

TEST_CASE_FIXTURE(Toy,
                  "merges.txt reads alike from any editor, and is refused if it is not whole") {
  add("ab");
  add("abc");
  add("abcd");
  write_file(folder.path / "vocab.json", file["model"]["vocab"].dump());
  const auto encode = [&](const std::string& merges) {
    write_file(folder.path / "merges.txt", merges);
    return Tokenizer::load(folder.path).encode("abcd");
  };
  for (const char* merges :
       {"\uFEFF#version: 0.2\na b\nab c\nabc d\n", "#version: 0.2\ra b\rab c\rabc d",
        " a b \r\n  \r\nab c\t\r\nabc d\r\n"}) {
    CHECK(encode(merges) == Tokens{258});
  }
  CHECK(contains(error_of([&] { encode(""); }), "merges.txt: the file is empty"));
  CHECK(contains(error_of([&] { encode("a b\n"); }), "lacks the merges for 2 tokens"));
  CHECK(contains(error_of([&] { encode("a b\r\nab"); }), "merges.txt: line 2: "));
}

TEST_CASE_FIXTURE(Toy, "vocab.json and merges.txt, with the files beside them") {
  add("ab");
  add("<|endoftext|>");
  const auto encode = [&](const char* text) { return Tokenizer::load(folder.path).encode(text); };
  write_file(folder.path / "vocab.json", file["model"]["vocab"].dump());
  write_file(folder.path / "merges.txt", "#version: 0.2\r\na b\r\n");
  CHECK(encode("ab<|endoftext|>") == Tokens{256, 257});
  write_file(folder.path / "tokenizer_config.json",
             R"({"add_prefix_space": true, "add_bos_token": true,
      "added_tokens_decoder": {"258": {"content": "<pad>"}}})");
  CHECK(encode("ab<pad>") == Tokens{257, ' ', 256, 258});
  write_file(folder.path / "tokenizer_config.json", R"({"tokenizer_class": "CLIPTokenizer"})");
  CHECK(contains(error_of([&] { encode(""); }), "CLIPTokenizer"));
}

TEST_CASE_FIXTURE(Toy, "the files beside a tokenizer.json count, unless they are another's") {
  write_file(folder.path / "tokenizer_config.json",
             R"({"added_tokens_decoder": {"256": {"content": "<t>", "special": true}}})");
  CHECK(load().encode("<t>") == Tokens{256});
  CHECK(Tokenizer::load(folder.path / "tokenizer.json").encode("<t>") == Tokens{256});
  write_file(folder.path / "other.json", file.dump());
  CHECK(Tokenizer::load(folder.path / "other.json").encode("<t>") == Tokens{'<', 't', '>'});
  for (const char* bad : {R"({"eos_token": {"text": "a"}})", R"({"split_special_tokens": "no"})",
                          R"({"added_tokens_decoder": {"a": {"content": "a"}}})", "[]"}) {
    write_file(folder.path / "tokenizer_config.json", bad);
    CHECK(contains(error_of([&] { load(); }), "tokenizer_config.json: "));
  }
}

TEST_CASE_FIXTURE(Toy, "an escape keeps a character out of added tokens, and changes no word") {
  merge("<", "a");
  set("/normalizer", R"({"type": "NFC"})");
  split_by(".+");
  set("/added_tokens", R"([{"id": 257, "content": "<a>", "special": true},
      {"id": 258, "content": "$$"}])");
  CHECK(load().encode_escaped("<a><#a>$$#$$", "#") == Tokens{257, 256, '>', '$', '$', 258});
  CHECK(load().encode_escaped("<#\u0338", "#") == load().encode("\u226E"));
}

TEST_CASE_FIXTURE(Toy, "Qwen2's class cuts and normalises as its tokenizer.json does") {
  add("12");
  add("(a");
  write_file(folder.path / "vocab.json", file["model"]["vocab"].dump());
  write_file(folder.path / "merges.txt", "1 2\n( a\n");
  const auto encode = [&] { return Tokenizer::load(folder.path).encode("12(ae\u0301"); };
  CHECK(encode() == Tokens{256, '(', 'a', 'e', 0xCC, 0x81});
  write_file(folder.path / "tokenizer_config.json", R"({"tokenizer_class": "Qwen2Tokenizer"})");
  CHECK(encode() == Tokens{'1', '2', 257, 0xC3, 0xA9});
}

}  // namespace
}  // namespace tinyfuse::testing
