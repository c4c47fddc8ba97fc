// GPT-2's real tokenizer, from the hub. The expected ids are those of Hugging Face's `tokenizers`.
#include "tests/testing.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/tokenizer.h"

namespace tinyfuse::testing {
namespace {

using Tokens = std::vector<int32_t>;

Path download(const char* file) {
  try {
    return HubRepo("openai-community/gpt2").fetch(file);
  } catch (const Error& error) {
    skip_program(error.what());
  }
}

void check_against_hugging_face(const Tokenizer& tokenizer) {
  const std::vector<std::pair<std::string, Tokens>> cases = {
      {"Hello, world!", {15496, 11, 995, 0}},
      {"I'm sure they'll say we'VE won't",
       {40, 1101, 1654, 484, 1183, 910, 356, 6, 6089, 1839, 470}},
      {"a  b   c\n\n\nd \t e   ",
       {64, 220, 275, 220, 220, 269, 628, 198, 67, 220, 197, 304, 220, 220, 220}},
      {"\r\n \u00A0\u3000x", {201, 198, 5624, 5099, 222, 87}},
      {"cafe\u0301 caf\u00E9", {66, 8635, 136, 223, 40304}},
      {"🙂 👩\u200D🚀", {8582, 25081, 50169, 102, 447, 235, 8582, 248, 222}},
      {"日本語 Привет",
       {33768, 98, 17312, 105, 45739, 252, 12466, 253, 21169, 18849, 38857, 16843, 20375}},
      {"\u0928\u092E\u0938\u094D\u0924\u0947",
       {11976, 101, 11976, 106, 11976, 116, 24231, 235, 11976, 97, 24231, 229}},
      {"3.14159 and 1,000,000", {18, 13, 1415, 19707, 290, 352, 11, 830, 11, 830}},
      {"one<|endoftext|> two<|endoftext|", {505, 50256, 734, 27, 91, 437, 1659, 5239, 91}},
  };
  for (const auto& example : cases) {
    CAPTURE(example.first);
    CHECK(tokenizer.encode(example.first) == example.second);
    CHECK(tokenizer.decode(example.second) == example.first);
  }
  CHECK(tokenizer.size() == 50257);
  CHECK(tokenizer.find_token("<|endoftext|>") == 50256);
  CHECK(tokenizer.decode(Tokens{50257, 50303}).empty());
}

// One test case, so that a skip cannot hide an earlier failure.
TEST_CASE("both forms of GPT-2's tokenizer agree with Hugging Face") {
  const TemporaryFolder older;
  for (const char* file : {"vocab.json", "merges.txt"})
    std::filesystem::copy_file(download(file), older.path / file);
  const Tokenizer tokenizer = Tokenizer::load(download("tokenizer.json"));
  check_against_hugging_face(tokenizer);
  check_against_hugging_face(Tokenizer::load(older.path));

  RecentWords recent;
  for (const char* typed : {"we", "we'", "we'll ", "we'll  ", "we'll  go on", "we'll", "",
                            "he'll  go on<|endoftext|>x", "he"})
    CHECK(tokenizer.encode(typed, true, &recent) == tokenizer.encode(typed));

  for (const char filler : {' ', '\n', 'a', '7', '='}) {
    const std::string run = std::string(200'000, filler) + "x";
    CHECK((tokenizer.decode(tokenizer.encode(run)) == run));
  }
}

}  // namespace
}  // namespace tinyfuse::testing
