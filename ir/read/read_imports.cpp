// Finds a graph's imports, on disk or in the built-in library, and merges their entries.
#include "ir/read/read_imports.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "ir/read/read_form.h"
#include "ir/read/read_limits.h"
#include "support/embedded.h"
#include "support/io/text_file.h"

namespace tinyfuse {

std::span<const EmbeddedFile> embedded_library();

namespace reader {
namespace {

struct GraphFile {
  std::string name;  // for messages; empty for the graph itself
  Path path;         // on disk, or else among the built-in files
  bool is_on_disk = false;
  Json json;
};

const EmbeddedFile* find_in_library(const Path& path) {
  const auto files = embedded_library();
  const auto found =
      std::ranges::find(files, path.lexically_normal().string(), &EmbeddedFile::name);
  return found == files.end() ? nullptr : &*found;
}

GraphFile locate_import(const std::string& written, const GraphFile& importer) {
  if (Path(written).is_absolute())
    fail("the import {} must be a path from the importing file's folder.", in_quotes(written));
  const Path beside = importer.path.parent_path() / written;
  if (importer.is_on_disk && is_present(beside)) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(beside, ignored))
      fail("the import {} is not a file.", in_quotes(written));
    return {beside.string(), beside, true};
  }
  if (const EmbeddedFile* file = find_in_library(importer.is_on_disk ? Path(written) : beside))
    return {std::string(file->name), file->name, false};
  Names built_in;
  for (const EmbeddedFile& file : embedded_library()) built_in.emplace_back(file.name);
  fail("the import {} is neither beside this file nor built in. {}", in_quotes(written),
       suggest(written, built_in));
}

bool is_same_file(const GraphFile& a, const GraphFile& b) {
  if (a.is_on_disk != b.is_on_disk) return false;
  std::error_code ignored;
  return a.is_on_disk ? std::filesystem::equivalent(a.path, b.path, ignored) : a.path == b.path;
}

// Lists each file once, after those that it imports.
class ImportWalker {
 public:
  explicit ImportWalker(size_t bytes) : bytes_(bytes) {}

  std::vector<GraphFile> walk(GraphFile graph) && {
    visit(std::move(graph));
    return std::move(done_);
  }

 private:
  void visit(GraphFile file) {
    open_.push_back(&file);
    const Names imports = file.json.names_at("import");
    if (imports.size() > kMaxImports) fail("the imports are over the limit of {}.", kMaxImports);
    for (const std::string& written : imports) {
      GraphFile next = locate_import(written, file);
      const auto is_next = [&](const GraphFile& other) { return is_same_file(other, next); };
      if (std::ranges::any_of(done_, is_next)) continue;
      if (std::ranges::any_of(open_, [&](const GraphFile* other) { return is_next(*other); }))
        fail("the import {} leads back to this file. Break the cycle.", in_quotes(written));
      if (done_.size() + open_.size() > kMaxImports)
        fail("the imports are over the limit of {}.", kMaxImports);
      with_error_context(std::string(next.name), [&] {
        parse(next);
        visit(std::move(next));
      });
    }
    open_.pop_back();
    done_.push_back(std::move(file));
  }

  void parse(GraphFile& file) {
    const std::string text =
        file.is_on_disk ? read_text_file(file.path) : std::string(find_in_library(file.path)->text);
    if ((bytes_ += text.size()) > kLargestJsonFile)
      fail("with it, the graph's files are over the limit of {} MiB.", kLargestJsonFile >> 20);
    file.json = parse_json(text);
    check_imported_form(file.json);
  }

  size_t bytes_;
  std::vector<const GraphFile*> open_;
  std::vector<GraphFile> done_;
};

void find_ops(const Json& json, Names& ops) {
  if (const auto* op = json["op"].get_if<std::string>()) ops.push_back(*op);
  if (const auto* list = json.get_if<Json::List>()) {
    for (const Json& item : *list) find_ops(item, ops);
  } else if (const auto* object = json.get_if<Json::Object>()) {
    for (const Json::Member& member : *object) find_ops(member.value, ops);
  }
}

// A graph may replace a function by one of other attributes, or never define one that a library
// expects. That is a fault only in the imported functions that it calls.
void drop_uncalled(Json::Object& functions, const Json& graph, const Json& task) {
  std::map<std::string, const Json*> uncalled;
  for (const auto& [name, function] : functions) uncalled[name] = &function;
  for (const Json::Member& own : graph.object_at("functions")) uncalled.erase(own.key);
  Names ops;
  find_ops(graph, ops);
  find_ops(task, ops);
  while (!ops.empty()) {
    const auto called = uncalled.extract(ops.back());
    ops.pop_back();
    if (called) find_ops(*called.mapped(), ops);
  }
  std::erase_if(functions, [&](const Json::Member& each) { return uncalled.contains(each.key); });
}

// Of entries with one name, that of the last file wins. `config` and `let` share their names.
WholeGraph merge_files(const std::vector<GraphFile>& files) {
  WholeGraph whole{.had_imports = true};
  std::map<std::string, Json::Object> sections;
  std::map<std::pair<std::string, std::string>, const GraphFile*> owners;
  std::optional<Names> ignored;
  Json task;
  for (size_t left = files.size(); left > 0; --left) {
    const GraphFile& file = files[left - 1];
    if (file.is_on_disk && left < files.size()) whole.on_disk.push_back(file.path);
    if (task.is_null()) task = file.json["task"];
    for (const std::string section : {"config", "let", "require", "functions"}) {
      for (const Json::Member& entry : file.json.object_at(section)) {
        const std::pair name(section == "let" ? "config" : section, entry.key);
        if (owners.emplace(name, &file).first->second != &file) continue;
        sections[section].push_back(entry);
        whole.files[{section, entry.key}] = file.name;
      }
    }
    if (!file.json.find("ignored_weights")) continue;
    if (!ignored) ignored.emplace();
    std::ranges::copy(file.json.names_at("ignored_weights"), std::back_inserter(*ignored));
  }
  const Json& graph = files.back().json;
  drop_uncalled(sections["functions"], graph, task);
  Json::Object members;
  for (const Json::Member& member : graph.object("the file")) {
    const bool is_merged = sections.contains(member.key) || member.key == "ignored_weights";
    if (!is_merged && member.key != "import") members.push_back(member);
  }
  for (const auto& [section, entries] : sections) members.emplace_back(section, entries);
  if (!task.is_null() && !graph.find("task")) members.emplace_back("task", task);
  if (ignored) members.emplace_back("ignored_weights", *ignored);
  whole.json = {std::move(members)};
  return whole;
}

}  // namespace

WholeGraph read_with_imports(const GraphSource& source) {
  Json json = parse_json(source.text);
  if (!json.find("import")) return {std::move(json)};
  check_format(json);
  GraphFile graph{"", source.path, !source.path.empty(), std::move(json)};
  return merge_files(ImportWalker(source.text.size()).walk(std::move(graph)));
}

}  // namespace reader
}  // namespace tinyfuse
