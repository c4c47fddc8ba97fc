// WordPiece, Unigram and byte fallback, with pairs, truncation and offsets. The Python tests
// compare them with Hugging Face's.
#include <nlohmann/json.hpp>

#include "tests/testing.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/tokenizer.h"

namespace tinyfuse::testing {
namespace {

using Ids = std::vector<int32_t>;
using Ranges = std::vector<std::pair<int32_t, int32_t>>;

std::string repeated(std::string_view part, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += part;
  return text;
}

struct Folder {
  void write(const char* name, std::string_view text) const {
    write_file(folder.path / name, text);
  }
  Tokenizer load() const { return Tokenizer::load(folder.path); }
  std::string error() const {
    return error_of([&] { load(); });
  }
  TemporaryFolder folder;
};

struct Bert : Folder {
  enum : int32_t { unk, cls, sep, a, b, ab, more_b, comma, capital };
  Bert() { write("vocab.txt", "[UNK]\n[CLS]\n[SEP]\na\r\nb\nab\n##b\n,\nA\n"); }
};

TEST_CASE_FIXTURE(Bert, "a vocab.txt alone is BERT's tokenizer") {
  CHECK(load().encode("\u00C1bb,A\tabc [SEP]") == Ids{cls, ab, more_b, comma, a, unk, sep, sep});
  CHECK(load().encode(std::string(100, 'b'), false).size() == 100);
  CHECK(load().encode(std::string(101, 'b'), false) == Ids{unk});
  CHECK(load().decode(Ids{ab, more_b, comma, a}) == "abb, a");
  CHECK(load().gives_type_ids());
  CHECK(!load().max_length());
  write("tokenizer_config.json", R"({"do_lower_case": false, "model_max_length": 1e30})");
  CHECK(load().encode("A", false) == Ids{capital});
  CHECK(!load().max_length());
  write("vocab.txt", "[UNK]\r[CLS]\r[SEP]\ra\r");
  CHECK(load().encode("a") == Ids{cls, a, sep});
}

TEST_CASE_FIXTURE(Bert, "a vocab.txt of another kind is refused") {
  write("config.json", R"({"model_type": "esm"})");
  CHECK(contains(error(), "\"esm\" is not supported"));
  write("tokenizer_config.json", R"({"tokenizer_class": "BertJapaneseTokenizer"})");
  CHECK(contains(error(), "\"BertJapaneseTokenizer\" is not supported"));
  write("tokenizer_config.json", R"({"tokenizer_class": "BertTokenizer", "unk_token": "?"})");
  CHECK(contains(error(), "lacks its unk_token"));
  write("vocab.txt", "[UNK]\ncaf\xE9\n");
  CHECK(contains(error(), "vocab.txt: the text is not valid UTF-8"));
}

TEST_CASE_FIXTURE(Bert, "the longer text of a pair is cut first") {
  const Tokenizer tokenizer = load();
  const auto encode = [&](int64_t most) {
    return tokenizer.encode(TextInput{"a a a a", "b b"}, most);
  };
  CHECK(!encode(9).truncated);
  CHECK(encode(8).truncated);
  CHECK(encode(7).ids == Ids{cls, a, a, sep, b, b, sep});
  CHECK(encode(6).ids == Ids{cls, a, a, sep, b, sep});
  CHECK(encode(6).type_ids == Ids{0, 0, 0, 0, 1, 1});
  CHECK(contains(error_of([&] { encode(2); }), "no room for the 3 tokens"));
}

TEST_CASE_FIXTURE(Bert, "offsets are bytes of the text as it was given") {
  CHECK(load().offsets(" \u00C1bb\u200B,\u65E5", 9) ==
        Ranges{{0, 0}, {1, 4}, {4, 5}, {8, 9}, {9, 12}, {0, 0}});
  CHECK(load().offsets("a b", 3) == Ranges{{0, 0}, {0, 1}, {0, 0}});
}

TEST_CASE_FIXTURE(Bert, "many texts come back in order") {
  const Tokenizer tokenizer = load();
  std::vector<std::string> texts;
  for (int i = 0; i < 300; ++i) texts.push_back(repeated("ab ", i));
  std::vector<TextInput> inputs;
  for (const std::string& text : texts) inputs.push_back({text});
  const std::vector<Encoding> encodings = tokenizer.encode_all(inputs, 200);
  REQUIRE(encodings.size() == 300);
  for (int i = 0; i < 300; ++i) {
    CHECK(encodings[i].ids.size() == std::min(i + 2, 200));
    CHECK(encodings[i].truncated == (i > 198));
  }
  CHECK(tokenizer.encode_all({}, 200).empty());
  texts[299].back() = '\xFF';  // Past the cut.
  CHECK(contains(error_of([&] { tokenizer.encode_all(inputs, 200); }), "not valid UTF-8"));
}

TEST_CASE_FIXTURE(Folder, "Unigram takes the best sum, however long the word") {
  nlohmann::json file = nlohmann::json::parse(R"({"model": {"unk_id": 0,
      "vocab": [["?", 0], ["a", -2], ["b", -2], ["c", -9], ["ab", -1], ["bc", -3]]}})");
  write("tokenizer.json", file.dump());
  CHECK(load().encode("ababcxyab") == Ids{4, 1, 5, 0, 4});
  CHECK(load().encode(repeated("ab", 200'000)).size() == 200'000);
  file["model"]["unk_id"] = nullptr;
  write("tokenizer.json", file.dump());
  CHECK(contains(error_of([&] { load().encode("ax"); }), "no token for x"));
  file["model"]["unk_id"] = 6;
  write("tokenizer.json", file.dump());
  CHECK(contains(error(), "\"unk_id\" is 6"));
}

struct SentencePiece : Folder {
  enum : int32_t { bos, space, a, spaced_a, c3, a9, newline };
  SentencePiece() { write("tokenizer.json", file.dump()); }
  nlohmann::json file = nlohmann::json::parse(R"({
      "model": {"byte_fallback": true, "merges": ["▁ a"],
                "vocab": {"<s>": 0, "▁": 1, "a": 2, "▁a": 3, "<0xC3>": 4, "<0xA9>": 5, "<0x0A>": 6}},
      "added_tokens": [{"id": 0, "content": "<s>", "special": true}],
      "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
          {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
      "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [0]}},
          "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
      "decoder": {"type": "Sequence", "decoders": [
          {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
          {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}})");
};

TEST_CASE_FIXTURE(SentencePiece, "fallback bytes stream as soon as they make a character") {
  CHECK(load().encode("a \u00E9\n") == Ids{bos, spaced_a, space, c3, a9, newline});
  StreamDecoder stream(load());
  CHECK(stream.push(newline) == "\n");
  CHECK(stream.push(c3).empty());
  CHECK(stream.push(a9) == "\u00E9");
  CHECK(stream.push(c3).empty());
  CHECK(stream.push(spaced_a) == "\uFFFD a");
}

TEST_CASE_FIXTURE(SentencePiece, "a continuation keeps the space that a text's start loses") {
  CHECK(load().decode(Ids{spaced_a, spaced_a}) == "a a");
  CHECK(StreamDecoder(load(), Ids{bos, a}).push(spaced_a) == " a");
  CHECK(StreamDecoder(load(), Ids{bos}).push(spaced_a) == "a");
}

TEST_CASE_FIXTURE(SentencePiece,
                  "Metaspace's first scheme marks all that the first character became") {
  file["normalizer"] = {{"type", "Prepend"}, {"prepend", "a "}};
  file["pre_tokenizer"] = nlohmann::json::parse(R"({"type": "Sequence", "pretokenizers": [
      {"type": "WhitespaceSplit"},
      {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}]})");
  write("tokenizer.json", file.dump());
  CHECK(load().encode("a a<s>a", false) == Ids{spaced_a, spaced_a, a, bos, a, a});
}

TEST_CASE_FIXTURE(SentencePiece, "escapes and recent words change no token of a marked text") {
  const Tokenizer tokenizer = load();
  CHECK(tokenizer.encode_escaped("a#a<s>a", "#") == Ids{spaced_a, a, bos, spaced_a});
  RecentWords recent;
  for (const char* typed : {"a", "a ", "a a", "a aa  a", "aa"})
    CHECK(tokenizer.encode(typed, true, &recent) == tokenizer.encode(typed));
}

TEST_CASE_FIXTURE(SentencePiece, "what cannot be streamed, or has no bound, is refused") {
  CHECK(contains(error_of([&] {
                   load().encode(TextInput{"a", "a"}, 9);
                 }),
                 "no template for a pair"));
  file["normalizer"]["normalizers"] = nlohmann::json(
      20, {{"type", "Replace"}, {"pattern", {{"String", "a"}}}, {"content", "aaaa"}});
  write("tokenizer.json", file.dump());
  CHECK(contains(error_of([&] { load().encode("a"); }), "limit of 4128 bytes"));
  file["decoder"]["decoders"].erase(2);
  write("tokenizer.json", file.dump());
  CHECK(contains(error(), "in this place, the decoder \"Strip\""));
}

}  // namespace
}  // namespace tinyfuse::testing
