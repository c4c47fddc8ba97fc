// The command on files as people save and name them, and on ones that are huge or have no end.
#include "tests/caps.h"
#include "tests/cli/command.h"

namespace tinyfuse::testing {
namespace {

// With a byte-order mark, CRLF, blank lines and no last line end.
std::string as_from_windows(const std::string& text) {
  std::string saved = "\xEF\xBB\xBF\r\n";
  for (const char c : text) saved += c == '\n' ? "\r\n\r\n" : std::string(1, c);
  return saved.substr(0, saved.find_last_not_of("\r\n") + 1);
}

std::string as_utf16(const std::string& ascii) {
  std::string saved = "\xFF\xFE";
  for (const char c : ascii) saved += {c, '\0'};
  return saved;
}

TEST_CASE_FIXTURE(Cpu, "a graph and a config give the same however they were saved") {
  const std::string graph = read_file(TINYFUSE_SOURCE_DIR "/models/gpt2.json");
  const Words words = {"generate", "my.json", "a", "--weights", "tiny", "-n", "3"};
  const json clean = result_of({"generate", "tiny", "a", "-n", "3"});
  write_file(at("my.json"), as_from_windows("/* é */\n" + graph + "// the end"));
  write_file(at("tiny/config.json"), as_from_windows(config.dump(2)));
  CHECK(result_of(words) == clean);
  write_file(at("my.json"), as_utf16(graph));
  refuses(words, {"my.json", "UTF-16"});
  write_file(at("my.json"), graph);
  write_file(at("tiny/config.json"), as_utf16(config.dump()));
  refuses(words, {"config.json", "UTF-16"});
}

TEST_CASE_FIXTURE(Cpu, "paths may hold spaces and any script") {
  const std::string odd = "my модель 模型 نموذج 🙂 {} 'é'";
  const auto in_odd = [&](const char* extension) { return odd + "/" + odd + extension; };
  std::filesystem::copy(at("tiny"), at(odd));
  std::filesystem::copy(at("identity.json"), at(in_odd(".json")));
  std::filesystem::copy(at("x.safetensors"), at(in_odd(".in")));
  succeeds({"run", "identity.json", "--input", "x.safetensors", "-o", "y"});
  succeeds({"run", in_odd(".json"), "--input", in_odd(".in"), "-o", in_odd(".out")});
  CHECK(read_file(at(in_odd(".out"))) == read_file(at("y")));

  const std::string text = "a b\n";
  write_file(at(in_odd(".txt")), text);
  CHECK(result_of({"score", odd, in_odd(".txt")}) ==
        json::parse(succeeds({"score", "tiny", "-", "--json"}, text).out));
  succeeds({"generate", odd, "--prompts", in_odd(".txt"), "-n", "2", "-o", in_odd(".jsonl")});
  CHECK(read_file(at(in_odd(".jsonl"))) ==
        succeeds({"generate", "tiny", "--prompts", "-", "-n", "2"}, text).out);

  succeeds({"explain", in_odd(".json"), "--html", in_odd(".html")});
  CHECK(contains(read_file(at(in_odd(".html"))), "модель 模型"));
  succeeds({"dump", in_odd(".json"), "-o", in_odd(" dump")});
  CHECK_FALSE(std::filesystem::is_empty(at(in_odd(" dump"))));
  refuses({"dump", in_odd(".txt")}, {in_odd(".txt") + ": line 1, column 1"});
}

TEST_CASE_FIXTURE(Cpu, "a table is not taken for lines of text") {
  for (const auto& [name, text, cause] :
       {std::tuple("in.csv", "id,prompt\n1,a\n", "is a table"),
        std::tuple("in.TSV", "id\tprompt\n1\ta\n", "is a table"),
        std::tuple("in.xlsx", "PK\3\4", "ZIP"), std::tuple("in.parquet", "PAR1\x15", "Parquet")}) {
    write_file(at(name), text);
    refuses({"generate", "tiny", "--prompts", name}, {name, cause});
    refuses({"score", "tiny", name}, {name, cause});
  }
}

TEST_CASE_FIXTURE(Cpu, "a GGUF file is named as one, wherever it is given") {
  std::filesystem::create_directory(at("gguf"));
  write_file(at("gguf/q4.gguf"), "GGUF\3");
  std::filesystem::resize_file(at("gguf/q4.gguf"), uintmax_t{4} << 30);  // which takes no disk
  for (const char* place : {"gguf", "gguf/q4.gguf"}) {
    refuses({"generate", place, "a"}, {place, "a GGUF file", "safetensors"});
    refuses({"generate", "tiny", "a", "--weights", place}, {place, "a GGUF file"});
  }
  refuses({"generate", "tiny", "--prompts", "gguf/q4.gguf"}, {"a GGUF file"});
  succeeds({"generate", "tiny", "--prompts", "-", "-n", "1"}, "GGUF is");
}

TEST_CASE_FIXTURE(Cpu, "an endless or a 100 GB file is refused within 1 GiB and 10 seconds") {
  variables["OPENBLAS_NUM_THREADS"] = "1";  // each of its threads maps memory of its own
  meanwhile = [](pid_t child) { cap_process(child, 1024, 10); };
  write_file(at("huge"), "");
  std::filesystem::resize_file(at("huge"), uintmax_t{100} << 30);  // which takes no disk
  for (const auto& [file, cause] :
       {std::pair{"/dev/zero", "NUL bytes"}, std::pair{"../huge", "over the limit"}}) {
    std::filesystem::remove(at("tiny/odd"));
    std::filesystem::create_symlink(file, at("tiny/odd"));
    refuses({"dump", "tiny/odd"}, {"tiny/odd: ", cause});
    refuses({"score", "tiny", "tiny/odd"}, {"tiny/odd: ", cause});
    refuses({"generate", "tiny", "--prompts", "tiny/odd"}, {"tiny/odd: ", "NUL bytes"});
    std::filesystem::rename(at("tiny/config.json"), at("kept"));
    std::filesystem::create_symlink(file, at("tiny/config.json"));
    refuses({"dump", "tiny"}, {"config.json: ", cause});
    std::filesystem::rename(at("kept"), at("tiny/config.json"));
  }
  std::filesystem::create_symlink("../huge", at("tiny/chat_template.jinja"));
  refuses({"generate", "tiny", "a"}, {"chat_template.jinja: ", "limit of 128 MiB"});
  write_folder(at("plan"), {{"plan.json", ""}});
  std::filesystem::rename(at("huge"), at("plan/manifest.json"));
  refuses({"dump", "plan"}, {"manifest.json: ", "limit of 64 MiB"});
}

TEST_CASE_FIXTURE(Cpu, "a line of JSON may hold long lists, within limits") {
  meanwhile = [](pid_t child) { cap_process(child, 1 << 20, 10); };
  const json line = {{"text", "ab"}, {"spans", std::vector<json>(150'000, json::object())}};
  CHECK(json::parse(succeeds({"score", "tiny", "-", "--json"}, line.dump()).out)["count"] == 1);
  write_file(at("deep.jsonl"), "{\"spans\": " + std::string(1000, '['));
  refuses({"score", "tiny", "deep.jsonl"}, {"line 1", "limit of 64 levels"});
  std::string zeros = "{\"spans\": [";
  for (int i = 0; i <= 8'000'000; ++i) zeros += "0,";
  write_file(at("wide.jsonl"), zeros);
  refuses({"score", "tiny", "wide.jsonl"}, {"line 1", "limit of 8000000 values"});
}

}  // namespace
}  // namespace tinyfuse::testing
