// The tokenizer, on small vocabularies in which each rule decides the result.
#include "text/tokenizer.h"

#include <nlohmann/json.hpp>

#include "tests/testing.h"
#include "text/bpe.h"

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
    for (const int32_t token : tokenizer.encode(text))
      result += std::string(tokenizer.bytes_of(token)) + "|";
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
  set("/pre_tokenizer", R"json({"type": "Sequence", "pretokenizers": [
      {"type": "Split", "pattern": {"Regex": "(?i:'ll)|\\p{N}{1,3}|[^\\s\\p{N}']+|x*"}, "behavior": "Isolated"},
      {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]})json");
  CHECK(has_words({"I", "'LL", " ", "123", "45", "a.b"}));
  set("/pre_tokenizer/pretokenizers/0",
      R"({"type": "Split", "pattern": {"String": "."}, "behavior": "Removed"})");
  CHECK(cut("a.b") == "a|b|");
  set("/pre_tokenizer/pretokenizers/0/invert", "true");
  CHECK(cut("a.b") == ".|");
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
           {"/model/type", R"("Unigram")", "Unigram"},
           {"/model/byte_fallback", "true", "byte_fallback"},
           {"/model/dropout", "0.1", "dropout"},
           {"/model/end_of_word_suffix", R"("</w>")", "end_of_word_suffix"},
           {"/model/merges", R"(["a b"])", "\"ab\""},
           {"/model/merges", R"(["abc"])", "two tokens"},
           {"/model/merges", "[7]", "damaged"},
           {"/model/vocab/a", "-1", "the token \"a\""},
           {"/model/vocab/a", "4000000000", "the token \"a\""},
           {"/normalizer", R"({"type": "Lowercase"})", "Lowercase"},
           {"/pre_tokenizer", R"({"type": "Metaspace"})", "Metaspace"},
           {"/pre_tokenizer", "null", "ByteLevel"},
           {"/pre_tokenizer", R"({"type": "Split", "pattern": {"Regex": "("}})", "cannot compile"},
           {"/pre_tokenizer",
            R"({"type": "Split", "pattern": {"Regex": "a"}, "behavior": "Contiguous"})",
            "Contiguous"},
           {"/post_processor", R"({"type": "BertProcessing"})", "BertProcessing"},
           {"/decoder", R"({"type": "WordPiece"})", "WordPiece"}}) {
    Toy toy;
    toy.set(bad.path, bad.json);
    const std::string message = error_of([&] { toy.load(); });
    CHECK_MESSAGE(contains(message, bad.named), message);
    CHECK(contains(message, "tokenizer.json: "));
  }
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

}  // namespace
}  // namespace tinyfuse::testing
