// Cuts the templates down to what a kernel uses. A template is a list of paragraphs, with blank
// lines between them, and a paragraph is kept if a name that it declares is used. That takes no
// parser, since the templates are laid out by clang-format: a declaration starts in the first
// column, and all that belongs to it is indented.
#include "codegen/templates.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "support/embedded.h"
#include "support/error.h"
#include "support/names.h"

namespace tinyfuse {

std::span<const EmbeddedFile> template_files();

namespace {

using Words = std::set<std::string>;

const std::string kGuard = "#ifdef __CUDACC__";  // it ends where its file does

constexpr std::array kCommonTemplates = {"scalar.cuh", "integer.cuh"};  // that any kernel may use

struct Paragraph {
  std::string text;
  Words declared;  // none in a comment or a guard, which stay as long as their file does
  Words used;
  std::string type;  // of storage, that it is an overload for
};

struct TemplateFile {
  std::string path;  // within codegen/kernels
  std::vector<std::string> includes;
  std::vector<Paragraph> paragraphs;
};

std::vector<std::string> words_of(std::string_view line) {
  line = line.substr(0, line.find("//"));
  std::vector<std::string> words;
  for (const char* at = line.begin();
       (at = std::find_if(at, line.end(), is_word_character)) != line.end();) {
    const char* end = std::find_if_not(at, line.end(), is_word_character);
    words.emplace_back(at, end);
    at = end;
  }
  return words;
}

// A macro's body declares the functions in it too.
std::optional<std::string> name_declared_by(const std::string& line, bool in_macro) {
  const std::vector<std::string> words = words_of(line);
  if (words.size() < 2 || words[0] == "template") return std::nullopt;
  if (line.starts_with("#")) return words[0] == "define" ? std::optional(words[1]) : std::nullopt;
  if (line.starts_with(" ") && !(in_macro && words[0] == "DEVICE")) return std::nullopt;
  // The name is the last word before the parameters, the value or the members.
  std::string outside;
  int depth = 0;
  for (const char c : line) {
    if (c == '<' || (c == '(' && (depth > 0 || outside.ends_with("alignas")))) ++depth;
    if (depth == 0 && std::string_view("(={").find(c) != std::string_view::npos) break;
    if (depth == 0 && line.compare(outside.size(), 3, " : ") == 0) break;  // a base class
    if (depth == 0) outside += c;
    if (depth > 0 && (c == '>' || c == ')')) --depth;
  }
  const std::vector<std::string> head = words_of(outside);
  return head.empty() ? std::nullopt : std::optional(head.back());
}

// A function that takes or gives one of these types can only be called if a kernel names the type.
std::string type_in(const std::string& declaration) {
  const std::vector<std::string> words = words_of(declaration.substr(0, declaration.find('{')));
  const bool is_function = words[0] == "DEVICE" || words[0].starts_with("DEFINE_");
  for (const char* type : {"f16", "bf16", "i8", "f8"}) {
    if (is_function && std::ranges::count(words, type) > 0) return type;
  }
  return "";
}

// A use of a macro declares what the paragraph of macros before it does.
void add_line(const std::string& line, Words& of_macros, Paragraph& paragraph) {
  if (const auto name = name_declared_by(line, paragraph.text.ends_with("\\\n"))) {
    paragraph.declared.insert(*name);
    if (line.starts_with("DEFINE_")) paragraph.declared = of_macros;
    if (paragraph.text.find("#define") != std::string::npos) of_macros = paragraph.declared;
    paragraph.type = type_in(line);
  }
  for (std::string& word : words_of(line)) paragraph.used.insert(std::move(word));
  paragraph.text += line + "\n";
}

// Templates go by the names of their files, which are unique.
std::string name_in(std::string_view path) { return std::string(path.substr(path.rfind('/') + 1)); }

TemplateFile parse(const EmbeddedFile& file) {
  constexpr std::string_view kInclude = "#include \"";
  TemplateFile parsed{std::string(file.name)};
  Paragraph open;
  Words of_macros;
  const auto close = [&] {
    if (!open.text.empty()) parsed.paragraphs.push_back(std::exchange(open, {}));
  };
  std::istringstream lines{std::string(file.text)};
  int conditions = 0;
  bool after_blank = false;
  for (std::string line; std::getline(lines, line);) {
    conditions += line.starts_with("#if") ? 1 : line.starts_with("#endif") ? -1 : 0;
    const bool is_guard =
        line == kGuard || (line == "#endif" && conditions == 0 && lines.peek() == EOF);
    if (line.starts_with(kInclude)) {
      parsed.includes.push_back(
          name_in(line.substr(kInclude.size(), line.size() - kInclude.size() - 1)));
    } else if (line.empty() || line == "#pragma once") {
      after_blank = true;
    } else {
      const bool is_inside = line.starts_with(" ") || line.starts_with("#pragma");
      if (is_guard || (after_blank && !is_inside)) close();
      if (std::exchange(after_blank, false) && !open.text.empty()) open.text += "\n";
      add_line(line, of_macros, open);
      if (is_guard) close();
    }
  }
  close();
  return parsed;
}

const TemplateFile& find_template(const std::string& name) {
  static const std::map<std::string, TemplateFile> all = [] {
    std::map<std::string, TemplateFile> parsed;
    for (const EmbeddedFile& file : template_files())
      parsed.emplace(name_in(file.name), parse(file));
    return parsed;
  }();
  const auto found = all.find(name);
  if (found == all.end()) internal_error("there is no template {}", name);
  return found->second;
}

// Appends an empty listing for a template, after those for what it includes.
void add_in_order(const std::string& name, Words& done, std::vector<Listing>& listings) {
  if (!done.insert(name).second) return;
  for (const std::string& included : find_template(name).includes)
    add_in_order(included, done, listings);
  listings.push_back({name});
}

std::set<const Paragraph*> find_used(const std::vector<Listing>& listings) {
  Words generated;
  for (const Listing& listing : listings) {
    std::istringstream lines(listing.text);
    for (std::string line; std::getline(lines, line);) {
      for (std::string& word : words_of(line)) generated.insert(std::move(word));
    }
  }
  if (generated.contains("f8")) generated.insert("f16");  // through which it is widened
  std::multimap<std::string_view, const Paragraph*> unreached;
  for (const Listing& listing : listings) {
    if (!listing.template_file.empty()) continue;
    for (const Paragraph& paragraph : find_template(listing.name).paragraphs) {
      const std::string& type = paragraph.type;
      if (!type.empty() && !generated.contains(type) && !generated.contains("to_" + type)) continue;
      for (const std::string& name : paragraph.declared) unreached.emplace(name, &paragraph);
    }
  }
  std::vector<std::string> pending(generated.begin(), generated.end());
  std::set<const Paragraph*> used;
  while (!pending.empty()) {
    const auto [first, last] = unreached.equal_range(pending.back());
    pending.pop_back();
    for (auto each = first; each != last; ++each) {
      if (used.insert(each->second).second)
        pending.insert(pending.end(), each->second->used.begin(), each->second->used.end());
    }
    unreached.erase(first, last);
  }
  return used;
}

// Empty if nothing of it is used.
std::string print(const TemplateFile& whole, const std::set<const Paragraph*>& used) {
  std::string text;
  bool is_used = false;
  for (const Paragraph& paragraph : whole.paragraphs) {
    if (!paragraph.declared.empty() && !used.contains(&paragraph)) continue;
    is_used = is_used || !paragraph.declared.empty();
    const bool touches =
        text.empty() || text.ends_with(kGuard + "\n") || paragraph.text == "#endif\n";
    text += (touches ? "" : "\n") + paragraph.text;
  }
  return is_used ? text : "";
}

}  // namespace

std::vector<Listing> with_templates(const std::vector<Listing>& kernels) {
  std::vector<Listing> listings;
  Words done;
  for (const Listing& kernel : kernels) {
    const bool is_template = kernel.template_file.empty();
    for (const char* common : kCommonTemplates) add_in_order(common, done, listings);
    add_in_order(is_template ? kernel.name : kernel.template_file, done, listings);
    if (!is_template) listings.push_back(kernel);
  }
  const std::set<const Paragraph*> used = find_used(listings);
  for (Listing& listing : listings) {
    if (listing.template_file.empty()) listing.text = print(find_template(listing.name), used);
  }
  std::erase_if(listings, [](const Listing& listing) { return listing.text.empty(); });
  return listings;
}

std::string includes_for(const std::vector<Listing>& kernels) {
  std::set<std::string> paths;
  for (const char* common : kCommonTemplates) paths.insert(find_template(common).path);
  for (const Listing& kernel : kernels) {
    if (!kernel.template_file.empty()) paths.insert(find_template(kernel.template_file).path);
  }
  std::string text;
  for (const std::string& path : paths) text += "#include \"" + path + "\"\n";
  return text;
}

}  // namespace tinyfuse
