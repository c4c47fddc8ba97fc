// `embed`, `classify` and `rerank` on the CPU: their files, their output and what they refuse.
// tests/python/test_encoders.py compares their values with transformers'.
#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/caps.h"
#include "tests/cli/encoders.h"

namespace tinyfuse::testing {
namespace {

struct Encoders : Cpu {
  Encoders() {
    write_bert(at("plain"), "Model");
    write_bert(at("mood"), "ForSequenceClassification", {"sad", "so \"so\"", "sad"});
    write_bert(at("ranker"), "ForSequenceClassification", {"score"});
    write_bert(at("tagger"), "ForTokenClassification", {"O", "B-X", "I-X", "I-Y"});
    write_file(at("in.txt"), as_lines(varied_texts(9)));
  }

  std::vector<float> vector_of(const std::string& text, Words words = {}) const {
    words.insert(words.begin(), {"embed", "plain", "-"});
    return json::parse(succeeds(words, text).out)["embedding"];
  }
};

TEST_CASE_FIXTURE(Encoders, "embed keeps the order of a file of many chunks, in both formats") {
  constexpr int kCount = 16400;
  std::string lines;
  for (int i = 0; i < kCount; ++i)
    lines += std::string(1 + i % 3, static_cast<char>('a' + i % 2)) + "\r\n";
  write_file(at("many.txt"), lines);
  succeeds({"embed", "plain", "many.txt", "-o", "out.npy", "--set", "num_hidden_layers=0"});
  const std::string array = read_file(at("out.npy"));
  REQUIRE(array.size() == 128 + kCount * 32 * 4);
  CHECK(contains(array.substr(0, 128), "'shape': (16400, 32)"));
  const std::vector<json> first = json_lines(
      succeeds({"embed", "plain", "-", "--set", "num_hidden_layers=0"}, "a\nbb\naaa\nb\naa\nbbb")
          .out);
  double gap = 0;
  for (size_t i = 0; i < kCount; i += 41) {
    std::vector<float> row(32);
    std::memcpy(row.data(), &array[128 + i * 128], 128);
    gap = std::max(gap, largest_gap(row, first.at(i % 6)["embedding"]));
  }
  CHECK(gap < 1e-5);
  CHECK(!has("out.npy.partial"));
}

TEST_CASE_FIXTURE(Encoders, "a bad line is named, and loses no other") {
  json added = {{"<new>", 57}};
  write_file(at("plain/added_tokens.json"), added.dump());
  write_file(at("in.jsonl"),
             "{\"text\": \"ab\", \"id\": \"k\"}\n\n{\"txt\": 1}\n{\"text\": \"\xff\"}\n"
             "{\"text\": \"a <new>\"}\n{\"text\": \"" +
                 std::string(90, 'z') + "\"}\n");
  const Outcome outcome = tinyfuse({"embed", "plain", "in.jsonl", "-o", "out.jsonl"});
  CHECK(outcome.status == 1);
  for (const char* part : {"line 3: a line must be an object with \"text\"", "line 4: ",
                           "line 5: the token 57 is outside", "1 text was cut to 40 tokens",
                           "1 blank line", "3 of 5 texts had a bad line"})
    CHECK_MESSAGE(contains(outcome.err, part), outcome.err);
  const std::map<int, json> results = by_index(read_file(at("out.jsonl")));
  REQUIRE(results.size() == 2);
  CHECK(results.at(0)["id"] == "k");
  CHECK(largest_gap(results.at(0)["embedding"], vector_of("ab")) < 1e-5);
  CHECK(largest_gap(results.at(4)["embedding"], vector_of(std::string(38, 'z'))) < 1e-5);

  CHECK(tinyfuse({"embed", "plain", "in.jsonl", "-o", "out.npy"}).status == 1);
  std::vector<float> rows(size_t{5} * 32);
  std::memcpy(rows.data(), read_file(at("out.npy")).data() + 128, rows.size() * 4);
  for (size_t row = 0; row < 5; ++row) CHECK(std::isnan(rows[32 * row]) == !results.contains(row));
}

TEST_CASE_FIXTURE(Encoders, "embed follows the files of sentence-transformers, or refuses them") {
  const std::vector<float> first =
      vector_of("q abc", {"--set", "sentence_transformers.pooling=cls"});
  CHECK(largest_gap(first, vector_of("q abc")) > 0.1);
  write_sentence_files(at("plain"), {{"pooling_mode_cls_token", true}});
  write_file(at("plain/tokenizer_config.json"), R"({"do_lower_case": false})");
  write_file(at("plain/sentence_bert_config.json"),
             R"({"max_seq_length": 6, "do_lower_case": true})");
  write_file(at("plain/config_sentence_transformers.json"),
             R"({"prompts": {"query": "q "}, "default_prompt_name": "query"})");
  CHECK(largest_gap(first, vector_of("ABCdef")) < 1e-5);
  CHECK(largest_gap(first, vector_of("abcdef", {"--max-context", "7"})) > 1e-3);

  write_sentence_files(at("plain"), {{"pooling_mode", "max"}}, {"Normalize"});
  const std::vector<float> unit = vector_of("abc");
  CHECK(std::inner_product(unit.begin(), unit.end(), unit.begin(), 0.0) == doctest::Approx(1));
  write_file(at("plain/config_sentence_transformers.json"),
             R"({"prompts": {"query": "q "}, "default_prompt_name": "query", "truncate_dim": 5})");
  CHECK(largest_gap({unit.begin(), unit.begin() + 5}, vector_of("abc")) == 0);

  const Words embed = {"embed", "plain", "in.txt", "-o", "out.npy"};
  write_sentence_files(at("plain"), {{"pooling_mode", "mean"}, {"include_prompt", false}});
  refuses(embed, {"default prompt"});
  write_sentence_files(at("plain"), {{"pooling_mode", {"mean", "cls"}}});
  refuses(embed, {R"("mean", "cls")"});
  write_sentence_files(at("plain"), json::object());
  std::filesystem::remove(at("plain/sentence_bert_config.json"));
  json usual = {{"transformer_task", "feature-extraction"},
                {"processing_kwargs", json::object()},
                {"max_seq_length", 4}};
  usual["modality_config"]["text"] = {{"method", "forward"},
                                      {"method_output_name", "last_hidden_state"}};
  write_file(at("plain/sentence_roberta_config.json"), usual.dump());
  CHECK(contains(succeeds({"embed", "plain", "in.txt"}).err, "cut to 4 tokens"));
  usual["modality_config"]["message"] = {{"format", "flat"}};
  write_file(at("plain/sentence_roberta_config.json"), usual.dump());
  refuses(embed, {"modality_config.message"});
  write_sentence_files(at("plain"), json::object(), {"Dense"});
  refuses(embed, {"models.Dense"});
  succeeds({"dump", "plain", "--stage", "lowered"});
}

TEST_CASE_FIXTURE(Encoders, "embed replaces an output only with results, and never what it reads") {
  namespace fs = std::filesystem;
  write_sentence_files(at("plain"), json::object());
  write_file(at("in.jsonl"), R"({"sentence": "a"})");
  refuses({"embed", "plain", "in.jsonl", "-o", "in.jsonl"}, {"the file of texts"});
  refuses({"embed", "plain", "in.txt", "-o", "plain/1_Pooling/config.json"}, {"of the model"});
  refuses({"embed", "plain", "in.txt", "-o", "out.csv"}, {".jsonl or .npy"});
  write_file(at("part.json"), R"({"format": 1})");
  write_file(at("whole.json"), R"({"import": "part.json", )" + std::string(kIdentityGraph + 1));
  refuses({"embed", "whole.json", "in.txt", "-o", "part.json"}, {"imports"});

  write_file(at("out.jsonl"), "earlier");
  const fs::perms own = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(at("out.jsonl"), own);
  CHECK(tinyfuse({"embed", "plain", "in.jsonl", "-o", "out.jsonl"}).status == 1);
  CHECK(read_file(at("out.jsonl")) == "earlier");
  succeeds({"embed", "plain", "in.txt", "-o", "out.jsonl"});
  CHECK(by_index(read_file(at("out.jsonl"))).size() == 9);
  CHECK(fs::status(at("out.jsonl")).permissions() == own);
}

TEST_CASE_FIXTURE(Encoders, "classify prints labels, and spans by characters") {
  const std::vector<json> moods =
      json_lines(succeeds({"classify", "mood", "in.txt", "--json"}).out);
  REQUIRE(moods.size() == 9);
  std::string plain;
  for (const json& mood : moods) {
    const std::map<std::string, double> scores = mood["scores"];
    CHECK(scores.at("sad") + scores.at("so \"so\"") + scores.at("sad (2)") == doctest::Approx(1));
    const auto& [label, best] =
        *std::ranges::max_element(scores, {}, [](const auto& each) { return each.second; });
    CHECK(mood["label"] == label);
    plain += fmt::format("{}\t{}\t{:.4f}\n", mood["index"].get<int>(), label, best);
  }
  CHECK(succeeds({"classify", "mood", "in.txt"}).out == plain);

  const json spans = json::parse(
      succeeds({"classify", "tagger", "-", "--json"}, "é of shoes and ships and wax").out)["spans"];
  REQUIRE(spans.size() > 1);
  for (const json& span : spans) {
    const size_t start = span["start"];
    const size_t end = span["end"];
    if (start > 0)
      CHECK(span["text"] == std::string("e of shoes and ships and wax").substr(start, end - start));
    CHECK((span["label"] == "X" || span["label"] == "Y"));
  }
}

TEST_CASE_FIXTURE(Encoders, "many labels take time in proportion") {
  meanwhile = [](pid_t child) { cap_process(child, 1 << 20, 2); };
  json config = json::parse(read_file(at("mood/config.json")));
  for (int i = 0; i < 70'000; ++i) config["id2label"][std::to_string(i)] = "x";
  write_file(at("mood/config.json"), config.dump());
  CHECK(contains(succeeds({"classify", "mood", "-", "--weights", "random"}, "a").out, "\tx ("));
}

TEST_CASE_FIXTURE(Encoders, "rerank orders the scores that classify gives the pairs") {
  const std::vector<json> ranks =
      json_lines(succeeds({"rerank", "ranker", "wax", "in.txt", "--json"}).out);
  std::string pairs;
  for (const std::string& text : varied_texts(9))
    pairs += json({{"text", "wax"}, {"text_pair", text}}).dump() + "\n";
  const std::map<int, json> scored =
      by_index(succeeds({"classify", "ranker", "-", "--json"}, pairs).out);
  REQUIRE(ranks.size() == 9);
  CHECK(json_lines(succeeds({"rerank", "ranker", "-", "in.txt", "--json"}, "wax").out) == ranks);
  refuses({"rerank", "ranker", "-", "-"}, {"both", "stdin"});
  for (size_t i = 0; i < ranks.size(); ++i) {
    CHECK(ranks[i]["score"] == scored.at(ranks[i]["index"])["scores"]["score"]);
    CHECK(ranks[i]["score"] <= ranks[i == 0 ? 0 : i - 1]["score"]);
  }
}

TEST_CASE_FIXTURE(Encoders,
                  "an empty second text counts only in rerank, which takes no chat template") {
  const auto score_of = [&](const std::string& line) {
    return json::parse(
        succeeds({"classify", "ranker", "-", "--json"}, line).out)["scores"]["score"];
  };
  const json alone = score_of(R"({"text": "wax"})");
  CHECK(score_of(R"({"text": "wax", "text_pair": ""})") == alone);
  const Words rerank = {"rerank", "ranker", "wax", "-", "--json"};
  const json paired = json::parse(succeeds(rerank, R"({"text": ""})").out)["score"];
  CHECK(paired != alone);
  CHECK(paired == score_of(R"({"text": "wax", "text_pair": " "})"));

  write_file(at("ranker/tokenizer_config.json"), R"({"chat_template": "{{ messages }}"})");
  refuses({"rerank", "ranker", "wax", "in.txt"}, {"chat template", "classify"});
  std::filesystem::rename(at("ranker/tokenizer_config.json"), at("ranker/chat_template.jinja"));
  refuses({"rerank", "ranker", "wax", "in.txt"}, {"chat template"});
  CHECK(score_of(R"({"text": "wax"})") == alone);
}

TEST_CASE_FIXTURE(Encoders, "a model that is for another task says what it can do") {
  refuses({"classify", "plain", "in.txt"}, {"no classifier's head", "It can embed"});
  refuses({"embed", "mood", "in.txt"}, {"--set sentence_transformers.pooling=mean"});
  refuses({"rerank", "mood", "a", "in.txt"}, {"cross-encoder", "3 labels"});
  refuses({"embed", "tiny", "in.txt"}, {"--set sentence_transformers.pooling=lasttoken"});
  refuses({"classify", "identity.json", "in.txt"}, {"\"task\""});
  refuses({"generate", "mood", "a"}, {"`classify`"});
  CHECK(succeeds({"embed", "mood", "in.txt", "--set", "sentence_transformers.pooling=mean"}).out ==
        succeeds({"embed", "plain", "in.txt"}).out);
  const Outcome pooled =
      succeeds({"embed", "tiny", "-", "--set", "sentence_transformers.pooling=lasttoken"}, "a");
  CHECK(json::parse(pooled.out)["embedding"].size() == 64);
}

TEST_CASE_FIXTURE(Encoders, "offline, embed does not guess that a repository has no modules.json") {
  const std::string commit(40, 'a');
  const Path repository = at("hub/models--some--bert");
  for (const char* part : {"refs", "snapshots"})
    std::filesystem::create_directories(repository / part);
  write_file(repository / "refs/main", commit);
  write_bert(repository / "snapshots" / commit, "Model");
  refuses({"embed", "some/bert", "in.txt"}, {"modules.json", "offline"});
  std::filesystem::create_directories(repository / ".no_exist" / commit);
  write_file(repository / ".no_exist" / commit / "modules.json", "");
  CHECK(succeeds({"embed", "some/bert", "in.txt"}).out ==
        succeeds({"embed", "plain", "in.txt"}).out);
}

}  // namespace
}  // namespace tinyfuse::testing
