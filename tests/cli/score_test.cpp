// `score` on the CPU, against the logits that `run` gives for one window at a time.
#include <cmath>

#include "engine/run/instance.h"
#include "tests/caps.h"
#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

constexpr int64_t kVocabulary = 257;
constexpr int32_t kEndOfText = 256;
const std::string kLong = "Of shoes and ships and sealing wax, of cabbages and kings.";

struct Scores : Cpu {
  // The log-probability of each token but the first.
  std::vector<double> logprobs(const std::vector<int32_t>& ids) const {
    const int64_t read = std::ssize(ids) - 1;
    write_safetensors(at("ids"), {{"ids", make_ids(std::span(ids).first(read), {1, read})}});
    succeeds({"run", "tiny", "--input", "ids", "-o", "logits"});
    const Tensor logits = read_safetensors(at("logits")).at("logits");
    std::vector<double> found;
    for (int64_t row = 0; row < read; ++row) {
      const std::span<const float> all(logits.as<float>() + row * kVocabulary, kVocabulary);
      double total = 0;
      for (const double logit : all) total += std::exp(logit);
      found.push_back(all[ids[row + 1]] - std::log(total));
    }
    return found;
  }

  // Of the text's bytes from `first` on.
  double logprob(const std::string& text, size_t first = 1) const {
    const std::vector<double> each = logprobs({text.begin(), text.end()});
    double sum = 0;
    for (size_t i = first; i < text.size(); ++i) sum += each[i - 1];
    return sum;
  }

  std::vector<json> scores_of(const std::string& file, const std::string& bytes,
                              Words words = {}) const {
    write_file(at(file), bytes);
    words.insert(words.begin(), {"score", "tiny", file, "--json"});
    return json_lines(succeeds(words).out);
  }
};

void check_score(const json& score, double logprob, size_t count) {
  CHECK(score["logprob"].get<double>() == doctest::Approx(logprob).epsilon(1e-5));
  CHECK(score["count"] == count);
}

std::string line(const json& object) { return object.dump() + "\n"; }

TEST_CASE_FIXTURE(Scores,
                  "an FP8 cache moves a score a little, and fails one that it cannot hold") {
  const std::string file = line({{"text", "of shoes and ships"}});
  const Words fp8 = {"--cache-dtype", "fp8"};
  const double exact = scores_of("a.jsonl", file)[0]["logprob"];
  const double rounded = scores_of("a.jsonl", file, fp8)[0]["logprob"];
  CHECK(rounded != exact);
  CHECK(rounded == doctest::Approx(exact).epsilon(5e-3));
  const auto set_key_bias = [&](double bias) {
    const auto is_bias = [](const auto& each) { return each.first.ends_with("c_attn.bias"); };
    std::ranges::find_if(weights, is_bias)->second.set(64, bias);
    write_safetensors(at("tiny/model.safetensors"), weights);
  };
  set_key_bias(7000);
  CHECK(scores_of("a.jsonl", file, fp8)[0].contains("logprob"));
  set_key_bias(7200);
  const Outcome outcome = tinyfuse({"score", "tiny", "a.jsonl", "--cache-dtype", "fp8"});
  CHECK(outcome.status == 1);
  CHECK(contains(outcome.err, "a key passed 7168"));
  refuses({"dump", "identity.json", "--cache-dtype", "fp8"},
          {"--cache-dtype", "no language model"});
  refuses({"dump", "tiny", "--cache-dtype", "fp8", "--disable", "cache"}, {"there is none"});
}

TEST_CASE_FIXTURE(Scores, "lines of every length are scored in one go, and come out in order") {
  const std::vector<std::string> texts = {
      "ab", "a longer one than most", "hello", "hello you", "walrus", "carpenter"};
  std::string file;
  for (const std::string& text : texts) file += line({{"text", text}, {"id", 7}});
  file += line({{"context", "the time"}, {"continuation", " has"}});
  file += line({{"text", ""}}) + line({{"text", "a"}});
  file += line({{"context", "the"}, {"continuation", ""}});
  file += line({{"context", ""}, {"continuation", "a"}});
  for (const Words& options : {Words{}, Words{"--max-batch", "2"}}) {
    const std::vector<json> scores = scores_of("lines.jsonl", file, options);
    REQUIRE(scores.size() == 11);
    for (size_t i = 0; i < texts.size(); ++i)
      check_score(scores[i], logprob(texts[i]), texts[i].size() - 1);
    check_score(scores[6], logprob("the time has", 8), 4);
    for (const int empty : {7, 8, 9})
      CHECK(scores[empty] == json{{"logprob", 0}, {"count", 0}, {"greedy", true}});
    check_score(scores[10], logprobs({kEndOfText, 'a'})[0], 1);
  }
}

TEST_CASE_FIXTURE(Scores, "a line is greedy when every one of its tokens is") {
  write_file(at("uncached.json"), kUncachedGraph);
  const auto after_a = [](const char* text) {
    return line({{"context", "a"}, {"continuation", text}});
  };
  const Outcome outcome =
      succeeds({"score", "uncached.json", "-", "--tokenizer", "tiny", "--json"},
               after_a("b") + after_a("c") + line({{"context", "bca"}, {"continuation", "d"}}) +
                   after_a("bc") + after_a(""));
  const std::vector<json> scores = json_lines(outcome.out);
  REQUIRE(scores.size() == 5);
  CHECK(scores[0]["greedy"] == true);
  CHECK(scores[1]["greedy"] == false);
  CHECK(scores[2]["greedy"] == true);
  CHECK(scores[3]["greedy"] == false);  // the model wants "c" at both places
  check_score(scores[0], 1 - std::log(256 + std::exp(1)), 1);
  CHECK(contains(outcome.err, "0.5000"));  // the empty one counts for nothing
  CHECK(contains(outcome.err, "The first is stdin: line 5"));
}

TEST_CASE_FIXTURE(Scores, "a long text is scored in windows, each token once") {
  const auto windows = [&](size_t span, size_t stride) {
    double sum = logprob(kLong.substr(0, span));
    for (size_t start = stride; start + span - stride < kLong.size(); start += stride)
      sum += logprob(kLong.substr(start, span), span - stride);
    return sum;
  };
  check_score(scores_of("long.txt", kLong).at(0), windows(24, 12), kLong.size() - 1);
  check_score(scores_of("long.txt", kLong, {"--stride", "17"}).at(0), windows(24, 17),
              kLong.size() - 1);
  check_score(scores_of("long.txt", kLong, {"--stride", "24"}).at(0), windows(25, 24),
              kLong.size() - 1);
  refuses({"score", "tiny", "long.txt", "--stride", "25"}, {"--stride", "24 tokens"});
  refuses({"score", "tiny", "long.txt", "--stride", "0"}, {"--stride"}, 2);
}

TEST_CASE_FIXTURE(Scores, "a context that is too long loses its start, with a note") {
  const Outcome outcome = succeeds({"score", "tiny", "-", "--json"},
                                   line({{"context", kLong}, {"continuation", " So"}}));
  check_score(json::parse(outcome.out), logprob(kLong.substr(kLong.size() - 21) + " So", 21), 3);
  CHECK(contains(outcome.err, "lost their start"));
}

TEST_CASE_FIXTURE(Scores, "the summary gives the perplexity, on stderr under --json") {
  const double sum = logprob("hello you");
  const std::string perplexity = fmt::format("{:.1f}", std::floor(std::exp(-sum / 8) * 10) / 10);
  CHECK(contains(succeeds({"score", "tiny", "-"}, "hello you").out, perplexity));
  const Outcome outcome = succeeds({"score", "tiny", "-", "--json"}, "hello you");
  CHECK(contains(outcome.err, perplexity));
  check_score(json::parse(outcome.out), sum, 8);
}

TEST_CASE_FIXTURE(Scores, "files give the same scores however they were saved") {
  const std::vector<json> clean = scores_of("a.jsonl", "{\"text\": \"ab\"}\n{\"text\": \"cd\"}\n");
  CHECK(scores_of("b.txt", "\xEF\xBB\xBF{\"text\": \"ab\"}\r\n\r\n{\"text\": \"cd\"}") == clean);
  CHECK(scores_of("b.txt", "{\"text\": \"ab\"}\r{\"text\": \"cd\"}\r") == clean);
  const std::vector<json> plain = scores_of("c.jsonl", line({{"text", "one\ntwo"}}));
  for (const char* saved : {"\xEF\xBB\xBFone\r\ntwo", "one\rtwo\r", "one\ntwo\n\n"})
    CHECK(scores_of("d.txt", saved) == plain);
  CHECK(scores_of("e.txt", "{braces}").at(0)["count"] == 7);
}

TEST_CASE_FIXTURE(Scores, "a bad file is refused, with its line") {
  for (const auto& [second, cause] : std::map<std::string, std::string>{
           {R"({"text": "a")", "column"},
           {R"(["a"])", "array"},
           {R"({"text": 5})", "must be a string"},
           {R"({"prompt": "a"})", "\"prompt\""},
           {R"({"context": "a"})", "\"continuation\""},
           {R"({"text": "a", "context": "b", "continuation": "c"})", "and no \"text\""},
           {R"({"text": null})", "\"text\" (null)"},
           {R"({"text": "a", "text": "b"})", "duplicate key"}}) {
    write_file(at("bad.jsonl"), "{\"text\": \"fine\"}\n" + second);
    refuses({"score", "tiny", "bad.jsonl", "--json"}, {"bad.jsonl: line 2", cause});
  }
  write_file(at("array.txt"), "[\n  {\"text\": \"a\"}\n]");
  refuses({"score", "tiny", "array.txt"}, {"array.txt is a JSON array"});
  write_file(at("python.txt"), "{'text': 'a'}");
  refuses({"score", "tiny", "python.txt"}, {"python.txt: line 1", "JSON object"});
  write_file(at("wide.txt"), std::string("\xFF\xFEh\0i\0", 6));
  refuses({"score", "tiny", "wide.txt"}, {"wide.txt", "UTF-16"});
  write_file(at("latin.txt"), "caf\xE9 au lait");
  refuses({"score", "tiny", "latin.txt"}, {"latin.txt", "UTF-8"});
  write_file(at("empty.txt"), "");
  refuses({"score", "tiny", "empty.txt"}, {"empty.txt", "empty"});
  refuses({"score", "tiny", "absent.txt"}, {"absent.txt"});
  refuses({"score", "identity.json", "latin.txt"}, {"language model"});
}

// Whole, its logits would take 410 MB and each step of its attention 270.
TEST_CASE_FIXTURE(Cpu, "a long text is scored in little memory") {
  if (kIsSanitized) return;
  write_file(at("long.txt"), std::string(2048, 'a'));
  variables["OPENBLAS_NUM_THREADS"] = "1";
  meanwhile = [](pid_t child) { cap_process(child, 500, 60); };
  const std::string graph = TINYFUSE_SOURCE_DIR "/models/gpt2.json";
  CHECK(result_of({"score", graph, "long.txt", "--weights", "random", "--tokenizer", "tiny",
                   "--set", "n_layer=1", "--set", "n_embd=32", "--set", "n_head=16", "--set",
                   "n_positions=2048"})["count"] == 2047);
}

}  // namespace
}  // namespace tinyfuse::testing
