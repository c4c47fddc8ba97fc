// tinyfuse_tokens TOKENIZER: the tokenizer as a filter, for bench/tokenizer.py.
// Each line of stdin is JSON: a string is answered with its tokens, and tokens with their string.
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "support/error.h"
#include "text/tokenizer/tokenizer.h"

int main(int argc, char** argv) try {
  using namespace tinyfuse;
  using Json = nlohmann::json;
  if (argc != 2) fail("usage: tinyfuse_tokens FILE|FOLDER|HUB_NAME < LINES");
  const auto load = [](const char* source) {
    if (std::filesystem::exists(source)) return Tokenizer::load(source);
    HubRepo repo(source);
    return Tokenizer::load(repo);
  };
  const auto start = std::chrono::steady_clock::now();
  const Tokenizer tokenizer = load(argv[1]);
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  fmt::print(stderr, "loaded in {:.0f} ms\n", time.count());

  for (std::string line; std::getline(std::cin, line);) {
    const Json request = Json::parse(line);
    const Json answer = request.is_string()
                            ? Json(tokenizer.encode(request.get<std::string>()))
                            : Json(tokenizer.decode(request.get<std::vector<int32_t>>()));
    std::cout << answer << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
