// How `generate` stops, truncates and penalises, and what --json says of it.
#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

struct Generating : Cpu {
  Generating() { write_file(at("uncached.json"), kUncachedGraph); }

  // The model counts on from the prompt's largest byte.
  json alphabet(Words words) const {
    words.insert(words.begin(),
                 {"generate", "uncached.json", "a", "--tokenizer", "tiny", "-n", "6"});
    return result_of(words);
  }
};

TEST_CASE_FIXTURE(Generating,
                  "--stop is matched across tokens, left out, and never in the prompt") {
  const json stopped = alphabet({"--stop", "zz", "--stop", "def", "--stop", "ab"});
  CHECK(stopped["text"] == "bc");
  CHECK(stopped["tokens"].size() == 5);
  CHECK(stopped["stop_reason"] == "stop_text");
  const json held = alphabet({"--stop", "fgh"});
  CHECK(held["text"] == "bcdefg");
  CHECK(held["stop_reason"] == "length");
  CHECK(succeeds({"generate", "uncached.json", "a", "--tokenizer", "tiny", "--stop", "de"}).out ==
        "abc\n");
  refuses({"generate", "tiny", "a", "--stop", ""}, {"--stop"}, 2);
  refuses({"generate", "tiny", "a", "--stop", "\xFF"}, {"stop text", "UTF-8"});
}

TEST_CASE_FIXTURE(Generating, "tokens are guessed unless --speculate is off, and the text stays") {
  const auto with = [&](const Words& more) {
    Words words = {"generate", "tiny", "aaaa", "-n", "256"};
    words.insert(words.end(), more.begin(), more.end());
    return result_of(words);
  };
  const json guessing = with({});
  const json plain = with({"--speculate", "off"});
  CHECK(guessing["tokens"] == plain["tokens"]);
  CHECK(guessing["kept_guesses"] > 0);
  CHECK(guessing["guessed_tokens"] >= guessing["kept_guesses"]);
  CHECK(plain["guessed_tokens"] == 0);
  refuses({"generate", "tiny", "a", "--speculate", "on"}, {"--speculate", "auto", "off"}, 2);
}

TEST_CASE_FIXTURE(Generating, "--json gives each token's own log-probability, and why it stopped") {
  // The model's logits are one 1 and 256 zeros, whatever the temperature.
  for (const json& logprob :
       alphabet({"--temperature", "0.01"})["logprobs"].get<std::vector<json>>())
    CHECK(logprob.get<double>() == doctest::Approx(1 - std::log(256 + std::exp(1.0))));
  CHECK(alphabet({})["logprobs"].size() == 6);
  CHECK(result_of({"generate", "tiny", std::string(21, 'a')})["stop_reason"] == "context");
  config["eos_token_id"] = result_of({"generate", "tiny", "a", "-n", "1"})["tokens"][0];
  write_file(at("tiny/config.json"), config.dump());
  CHECK(result_of({"generate", "tiny", "a"})["stop_reason"] == "end_token");
}

TEST_CASE_FIXTURE(Generating, "--repetition-penalty keeps tokens from coming again") {
  const auto distinct = [&](const char* penalty) {
    const json result =
        result_of({"generate", "tiny", "a", "-n", "20", "--repetition-penalty", penalty});
    return result["tokens"].get<std::set<int>>().size();
  };
  CHECK(distinct("100") == 20);
  CHECK(distinct("0.01") < 10);
  for (const char* bad : {"0", "-1", "nan", "inf"})
    refuses({"generate", "tiny", "a", "--repetition-penalty", bad}, {"above 0"}, 2);
}

TEST_CASE_FIXTURE(Generating,
                  "--truncate left leaves room for the new tokens, up to half the context") {
  const std::string text = "abcdefghijklmnopqrstuvwxyz0123";
  const auto of = [&](size_t last, const char* count, Words words = {}) {
    words.insert(words.begin(), {"generate", "tiny", text.substr(text.size() - last), "-n", count});
    return result_of(words);
  };
  const Words truncate = {"--truncate", "left"};
  CHECK(of(30, "4", truncate) == of(20, "4"));
  CHECK(of(22, "4", truncate) == of(20, "4"));
  CHECK(of(9, "4", truncate) == of(9, "4"));
  CHECK(of(30, "99", truncate) == of(12, "99"));
  CHECK(
      contains(succeeds({"generate", "tiny", text, "-n", "4", "--truncate", "left"}).err, "20 of"));
  refuses({"generate", "tiny", text}, {"--truncate left"});
  refuses({"generate", "tiny", "a", "--truncate", "right"}, {"left"}, 2);
}

TEST_CASE_FIXTURE(Generating, "the plain binary says how to get chat and serve") {
  for (const char* command : {"chat", "serve"}) refuses({command, "tiny"}, {"pip install"});
  refuses({"serve", "tiny", "--port", "65536"}, {"a port"}, 2);
  refuses({"serve", "tiny", "--no-api-key=false"}, {"no-api-key"}, 2);
}

}  // namespace
}  // namespace tinyfuse::testing
