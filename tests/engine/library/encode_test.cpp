// The library's embed, classify and rerank, on the CPU and on the simulator or a GPU.
#include <future>

#include "tests/cli/encoders.h"
#include "tests/engine/library/loading.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE_FIXTURE(Loading, "threads that embed with one model get the CPU's vectors") {
  write_bert(at("bert"), "Model");
  const Words texts = varied_texts(4);
  const std::vector<std::vector<float>> expected = load("cpu", "bert").embed(texts);
  Words notes;
  const Model model = Model::load(
      at("bert"), {.device = "cuda", .max_context = 32, .note = [&](const std::string& note) {
                     notes.push_back(note);
                   }});
  auto all = std::async(std::launch::async, [&] { return model.embed(texts); });
  CHECK(largest_gap(model.embed({texts[2]}).at(0), expected[2]) < 1e-2);
  const std::vector<std::vector<float>> rows = all.get();
  for (size_t i = 0; i < texts.size(); ++i) CHECK(largest_gap(rows.at(i), expected[i]) < 1e-2);
  CHECK(model.embed({}).empty());
  CHECK_THROWS_WITH_AS(model.embed({"a", "\xff"}), doctest::Contains("text 1: "), Error);
  CHECK_THROWS_WITH_AS(model.classify({"a"}), doctest::Contains("It can embed"), Error);
  model.embed({std::string(50, 'a')});
  CHECK(notes == Words{"1 text was cut to 32 tokens"});
}

TEST_CASE_FIXTURE(Loading, "the library classifies and reranks as the commands do") {
  write_bert(at("ranker"), "ForSequenceClassification", {"fit"});
  const Model model = load("cpu", "ranker");
  const Words texts = varied_texts(4);
  write_file(at("in.txt"), as_lines(texts));
  const std::vector<json> ranks =
      json_lines(succeeds({"rerank", "ranker", "wax", "in.txt", "--json", "--device", "cpu"}).out);
  const std::vector<RankedText> ranked = model.rerank("wax", texts);
  const std::vector<json> lines =
      json_lines(succeeds({"classify", "ranker", "in.txt", "--json", "--device", "cpu"}).out);
  const std::vector<Classification> classes = model.classify(texts);
  CHECK(model.labels() == Words{"fit"});
  for (size_t i = 0; i < texts.size(); ++i) {
    CHECK(ranked.at(i).index == ranks.at(i)["index"]);
    CHECK(classes.at(i).label == "fit");
    CHECK(classes.at(i).scores.at(0) ==
          doctest::Approx(lines.at(i)["scores"]["fit"].get<double>()));
  }
}

}  // namespace
}  // namespace tinyfuse::testing
