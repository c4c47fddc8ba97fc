// Reads a file of prompts, texts, passages or results. The first line is the file's name, which
// says which it is.
#include "cli/commands/json_lines.h"
#include "cli/commands/passages.h"
#include "cli/commands/prompts_file.h"
#include "cli/commands/results_file.h"
#include "tests/libfuzzer/harness.h"
#include "tests/testing.h"

namespace tinyfuse::harness {
namespace {

// Embedding, classifying and reranking read their texts and ids with the same InputLines.
void read_prompts(const Path& path) {
  PromptsFile file(path, {});
  int64_t count = 0;
  while (const std::optional<Prompt> prompt = file.next()) {
    if (prompt->label.index != count++) internal_error("an index is skipped");
    const std::string result = to_json_line({prompt->label}, 0, 0);
    if (testing::error_of([&] { parse_line(result); }) != "no error")
      internal_error("a result is not JSON: {}", result);
  }
  file.notes();
  file.rewind();
  while (file.next()) --count;
  if (count != 0) internal_error("a second reading gives other prompts");
}

void resume(const Path& path) {
  int64_t count = 0;
  {
    ResultsFile file(path, true);
    const PromptSet& earlier = file.earlier().prompts;
    count = earlier.size();
    const auto records = file.read_records();
    if (std::ssize(records) != count) internal_error("a second reading gives other results");
    for (const auto& [index, record] : records) {
      if (!earlier.contains(index)) internal_error("the result {} is lost", index);
    }
    int64_t next = 0;
    while (earlier.contains(next)) ++next;
    if (records.contains(next)) internal_error("the result {} is made again", next);
    file.append(to_json_line({{next}}, 1, 2));
  }
  const std::string error = testing::error_of([&] {
    if (ResultsFile(path, true).earlier().prompts.size() != count + 1) fail("a result is lost");
  });
  if (error != "no error") internal_error("after a resumed run: {}", error);
}

}  // namespace

std::vector<std::string> seeds() {
  return {"prompts.txt\n\xEF\xBB\xBFone\r\n\ntwo é\r{\"prompt\": 3}",
          R"(prompts.jsonl
{"prompt": "a\u00e9", "id": "x", "max_tokens": 16.0, "top_k": 3, "seed": 7, "stop": ["b"], "z": {}}
{"prompt": "", "id": 1.5, "temperature": 0.5, "top_p": 0.9, "min_p": 0.1, "stop": "c"}
{"prompt": "b", "id": null, "repetition_penalty": 1.1, "truncate": "left"}
)",
          "passages.txt\none\r\ntwo\n",
          R"(passages.jsonl
{"text": "a", "context": null}

{"context": "b", "continuation": "c"}
)",
          R"(results.jsonl
{"index":3,"id":"x","tokens":[1],"prompt_hash":"8cd5a76d","model_hash":"0f","settings_hash":"1e"}
{"index":0,"text":"a","prompt_hash":"531c751a"}

{"index":2,"prompt_hash":"00000000"}
{"index":1,"te)"};
}

void read(std::string_view bytes) {
  static const testing::TemporaryFolder folder;
  const std::string name(bytes.substr(0, bytes.find('\n')));
  const std::string stem = Path(name).stem();
  if (name.size() > 20 || name.find_first_of("/\0", 0, 2) != std::string::npos ||
      (stem != "prompts" && stem != "passages" && stem != "results"))
    fail("no reader takes that name");
  const Path path = folder.path / name;
  write_file(path, bytes.substr(std::min(name.size() + 1, bytes.size())));
  if (stem == "prompts") read_prompts(path);
  if (stem == "passages") read_passages(path);
  if (stem == "results") resume(path);
}

}  // namespace tinyfuse::harness
