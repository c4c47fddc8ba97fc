// completion MODEL [DEVICE]: completes text as it is typed. Each line of stdin is all that the user
// has typed so far, and gets one line of suggestion. A service would keep a Sequence for each user.
#include <tinyfuse/tinyfuse.h>

#include <iostream>
#include <string>

namespace {

void suggest(tinyfuse::Sequence& sequence, const std::string& typed) try {
  const tinyfuse::GenerateOptions options{
      .max_tokens = 8, .repetition_penalty = 1.1F, .stop = {"\n", "."}, .truncate_left = true};
  const auto show = [](const tinyfuse::Piece& piece) {
    // Returning false cancels, as a service would when the next keystroke comes.
    return static_cast<bool>(std::cout << piece.text << std::flush);
  };
  const tinyfuse::Completion completion = sequence.generate(typed, options, show);
  std::cerr << "[reused " << completion.reused_tokens << " of " << completion.prompt_tokens
            << " tokens]";
} catch (const tinyfuse::Error& error) {
  std::cerr << "[" << error.what() << "]";  // and the sequence serves the next request
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: completion MODEL [DEVICE]\n";
    return 2;
  }
  const auto model = tinyfuse::Model::load(argv[1], {.device = argc == 3 ? argv[2] : "auto"});
  tinyfuse::Sequence sequence(model);
  for (std::string typed; std::getline(std::cin, typed);) {
    suggest(sequence, typed);
    std::cout << std::endl;
  }
  return 0;
} catch (const tinyfuse::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
