// The JSON Schema has the reader's ops, keys and types. tests/python tries it on graphs.
#include "ir/read/read_form.h"
#include "support/json.h"
#include "tests/ir/read/reading.h"

namespace tinyfuse::testing {
namespace {

std::string sorted(Names names) {
  std::ranges::sort(names);
  std::string text;
  for (const std::string& name : names) text += name + " ";
  return text;
}

struct Schema {
  const Json file = parse_json(read_file(TINYFUSE_SOURCE_DIR "/docs/graph.schema.json"));
  const Json& definitions = file.at("definitions");
};

TEST_CASE_FIXTURE(Schema, "the schema describes each op once, with the reader's attributes") {
  Names described;
  for (const Json& op : definitions.at("op").list_at("anyOf"))
    described.push_back(op.at("const").text("an op"));
  CHECK(sorted(described) == sorted(keys_of(reader::keys_by_op())));
  Names ruled;
  for (const Json& rule : definitions.at("node").list_at("allOf")) {
    for (const std::string& op : rule.at("if").at("properties").at("op").at("enum").names("ops")) {
      ruled.push_back(op);
      CHECK_MESSAGE(sorted(keys_of(rule.at("then").object_at("properties"))) ==
                        sorted(reader::keys_by_op().at(op)),
                    op);
    }
  }
  CHECK(sorted(ruled) == sorted(described));
}

TEST_CASE_FIXTURE(Schema, "the schema has the reader's other keys, and its types") {
  for (const auto& [part, keys] : reader::keys_by_part()) {
    const Json& rule = part == "file" ? file : definitions.at(part);
    CHECK(sorted(keys_of(rule.object_at("properties"))) == sorted(keys));
  }
  Names types;
  for (int k = 0; k <= static_cast<int>(DType::i8); ++k) {
    const std::string name(name_of(static_cast<DType>(k)));
    if (find_dtype(name)) types.push_back(name);
  }
  CHECK(sorted(definitions.at("dtype").at("examples").names("types")) == sorted(types));
}

}  // namespace
}  // namespace tinyfuse::testing
