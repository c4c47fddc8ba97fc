// tinyfuse_tokens TOKENIZER: the tokenizer as a filter, for bench/tokenizer.py.
// Each line of stdin is a JSON object, whose keys say what to answer:
//   text; pair, max_length   the ids, type ids, whether it was cut, and without a pair the offsets
//   ids; prompt              the text that a stream gives for them
//   texts, max_length        the seconds that one core takes to encode them, and all cores
//   none                     the tokenizer's settings
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "support/error.h"
#include "text/tokenizer/tokenizer.h"

namespace tinyfuse {
namespace {

using Json = nlohmann::json;
using Ids = std::vector<int32_t>;

double seconds_of(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Json encode(const Tokenizer& tokenizer, const Json& request, int64_t max_length) {
  TextInput input{request["text"].get_ref<const std::string&>()};
  if (request.contains("pair")) input.pair = request["pair"].get_ref<const std::string&>();
  const Encoding encoding = tokenizer.encode(input, max_length);
  Json result = {
      {"ids", encoding.ids}, {"type_ids", encoding.type_ids}, {"truncated", encoding.truncated}};
  if (!input.pair) result["offsets"] = tokenizer.offsets(input.text, max_length);
  return result;
}

Json decode(const Tokenizer& tokenizer, const Json& request) {
  StreamDecoder stream(tokenizer, request.value("prompt", Ids()));
  std::string text;
  for (const int32_t id : request["ids"].get<Ids>()) text += stream.push(id);
  return text + stream.finish();
}

Json time_texts(const Tokenizer& tokenizer, const Json& texts, int64_t max_length) {
  std::vector<TextInput> inputs;
  for (const Json& text : texts) inputs.push_back({text.get_ref<const std::string&>()});
  const double one_core = seconds_of([&] {
    for (const TextInput& input : inputs) tokenizer.encode(input, max_length);
  });
  return {one_core, seconds_of([&] { tokenizer.encode_all(inputs, max_length); })};
}

Json answer(const Tokenizer& tokenizer, const Json& request) {
  const int64_t max_length = request.value("max_length", INT64_MAX);
  if (request.contains("text")) return encode(tokenizer, request, max_length);
  if (request.contains("ids")) return decode(tokenizer, request);
  if (request.contains("texts")) return time_texts(tokenizer, request["texts"], max_length);
  return {{"max_length", tokenizer.max_length().value_or(0)},
          {"gives_type_ids", tokenizer.gives_type_ids()},
          {"named_tokens", tokenizer.named_tokens()}};
}

}  // namespace
}  // namespace tinyfuse

int main(int argc, char** argv) try {
  using namespace tinyfuse;
  if (argc != 2) fail("usage: tinyfuse_tokens FILE|FOLDER|HUB_NAME < LINES");
  const auto load = [](const char* source) {
    if (std::filesystem::exists(source)) return Tokenizer::load(source);
    HubRepo repo(source);
    return Tokenizer::load(repo);
  };
  const Tokenizer tokenizer = load(argv[1]);
  for (std::string line; std::getline(std::cin, line);)
    std::cout << answer(tokenizer, Json::parse(line)) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
