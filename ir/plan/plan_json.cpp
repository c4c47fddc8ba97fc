// Saves and loads a plan. Each struct lists its fields once, and a Writer or a Reader visits them.
#include "ir/plan/plan_json.h"

#include <algorithm>
#include <charconv>
#include <type_traits>
#include <utility>

#include "ir/plan/plan_verify.h"
#include "ir/plan/select_program.h"
#include "support/error.h"
#include "support/json.h"
#include "support/work.h"

namespace tinyfuse {
namespace {

// Simplifying a size can cost far more than its text, but not one that was simplified before.
constexpr int64_t kStepsForEachByte = 20;

// The names of each enum's values, in order. They are part of the format.
template <class Enum>
Names names_up_to(Enum last) {
  Names names;
  for (int k = 0; k <= static_cast<int>(last); ++k)
    names.emplace_back(name_of(static_cast<Enum>(k)));
  return names;
}
Names spellings(DType) { return names_up_to(DType::f8); }
Names spellings(Op) { return names_up_to(Op::encode); }
Names spellings(Code) { return names_up_to(Code::fp8); }
Names spellings(Reduction) { return names_up_to(Reduction::argmax); }
Names spellings(Tier) { return names_up_to(Tier::wgmma); }
Names spellings(DecodeMode) { return names_up_to(DecodeMode::persistent); }
Names spellings(Role) { return names_up_to(Role::encode); }
Names spellings(Storage) { return names_up_to(Storage::exchange); }
Names spellings(Pointwise) {
  Names names;
  for (int k = 0; k <= static_cast<int>(Pointwise::binade); ++k)
    names.emplace_back(info_of(static_cast<Pointwise>(k)).name);
  return names;
}

// visit(key, field) is a field that is always written. visit.unless(key, field, usual) is left out
// when it has its usual value. visit.unless_empty(key, list) is too, when it is empty.
// visit.with_symbols(fields) gives some fields a table of the bounds of their symbols, since
// programs bound the same symbol differently.

void fields(auto& visit, TensorType& type) {
  visit("dtype", type.dtype);
  visit("shape", type.shape);
  constexpr int kMostAxes = 32;  // passes add a few to a graph's
  if (type.rank() > kMostAxes) fail("a shape has {} axes.", type.rank());
}

void fields(auto& visit, Declared& input) {
  visit("name", input.name);
  visit.with_symbols([&] { fields(visit, input.type); });
}

void fields(auto& visit, Requirement& requirement) {
  visit.with_symbols([&] { visit("nonnegative", requirement.nonnegative); });
  visit("message", requirement.message);
}

void fields(auto& visit, WeightEncoding& encoding) {
  visit("code", encoding.code);
  visit("group", encoding.group);
}

void fields(auto& visit, Node& node) {
  const Node usual;
  visit("op", node.op);
  visit("name", node.name);
  fields(visit, node.type);
  visit.unless("inputs", node.inputs, usual.inputs);
  visit.unless("source_op", node.source_op, usual.source_op);
  visit.unless("value", node.value, usual.value);
  visit.unless("function", node.function, usual.function);
  visit.unless("reduction", node.reduction, usual.reduction);
  visit.unless("axis", node.axis, usual.axis);
  visit.unless("axes", node.axes, usual.axes);
  visit.unless("from_end", node.from_end, usual.from_end);
  visit.unless("combines", node.combines, usual.combines);
  visit.unless("any_order", node.any_order, usual.any_order);
  visit.unless("low", node.band.low, usual.band.low);
  visit.unless("high", node.band.high, usual.band.high);
  visit.unless("zero_if_masked", node.zero_if_masked, usual.zero_if_masked);
  visit.unless("encoding", node.encoding, usual.encoding);
  visit.index_map("map", node);
}

void fields(auto& visit, Output& output) {
  visit("name", output.name);
  visit("node", output.node);
}

// The work on weights, which has no symbols.
void fields(auto& visit, Graph& graph) {
  visit("nodes", graph.nodes);
  visit("outputs", graph.outputs);
}

void fields(auto& visit, Buffer& buffer) {
  visit("name", buffer.name);
  visit("storage", buffer.storage);
  fields(visit, buffer.type);
  visit.unless("offset", buffer.offset, Size(0));
  visit.unless("per_word", buffer.per_word, 1);
}

void fields(auto& visit, BufferArgument& argument) { visit("buffer", argument.buffer); }

void fields(auto& visit, SizeArgument& argument) {
  visit("size", argument.value);
  visit.unless("wide", argument.wide, false);
}

void fields(auto& visit, TensorMapArgument& argument) {
  visit("tensor_map", argument.buffer);
  visit("extents", argument.extents);
  visit("byte_strides", argument.byte_strides);
  visit("box", argument.box);
  visit.unless("byte_offset", argument.byte_offset, Size(0));
}

void fields(auto& visit, Launch& launch) {
  visit("name", launch.name);
  visit("kernel", launch.kernel);
  visit("blocks", launch.blocks);
  visit("arguments", launch.arguments);
  visit("writes", launch.writes);
  visit("ops", launch.ops);
  visit("bytes", launch.bytes);
  visit("flops", launch.flops);
  visit.unless_empty("stages", launch.stages);
}

void fields(auto& visit, KernelCode& kernel) {
  visit("name", kernel.name);
  visit("kind", kernel.kind);
  visit("schedule", kernel.schedule);
  visit("tier", kernel.tier);
  visit("threads", kernel.threads);
  visit("shared_bytes", kernel.shared_bytes);
  visit.unless("prefers_l1", kernel.prefers_l1, false);
  visit.unless_empty("bodies", kernel.bodies);
}

void fields(auto& visit, Program& program) {
  visit("name", program.name);
  visit("role", program.role);
  visit.unless("schedule", program.schedule, DecodeMode::launches);
  visit.unless("reason", program.reason, std::string());
  visit.unless("predicted_microseconds", program.predicted_microseconds, int64_t{0});
  visit("typical", program.typical);
  // A condition says which sizes the program handles, so the program's bounds must not simplify it.
  visit.with_symbols([&] { visit("conditions", program.conditions); }, "condition_symbols");
  visit.with_symbols([&] {
    visit("arena_bytes", program.arena_bytes);
    visit.unless("exchange_bytes", program.exchange_bytes, Size(0));
    visit("buffers", program.buffers);
    visit("launches", program.launches);
  });
}

void fields(auto& visit, LanguageModel& model) {
  visit("input", model.input);
  visit("vocabulary", model.vocabulary);
  visit("capacity", model.capacity);
  visit("max_batch", model.max_batch);
  visit("cache_obstacle", model.cache_obstacle);
  visit("nan_causes", model.nan_causes);
  visit("packs_rows", model.packs_rows);
  visit("page_bytes", model.page_bytes);
  visit("max_pages", model.max_pages);
  visit.unless("window", model.window, int64_t{0});
  visit.unless("window_page_bytes", model.window_page_bytes, int64_t{0});
}

void fields(auto& visit, Plan& plan) {
  visit("capability", plan.target.capability);
  visit("tier", plan.target.tier);
  visit("dtype", plan.dtype);
  visit.unless("quantize", plan.quantize, std::optional<Code>());
  visit.unless("schedule", plan.schedule, DecodeMode::automatic);
  visit("inputs", plan.inputs);
  visit("requirements", plan.requirements);
  visit("language_model", plan.language_model);
  visit("notes", plan.notes);
  visit("kernels", plan.kernels);
  visit("programs", plan.programs);
  visit("weights", plan.weights);
}

class Writer {
 public:
  template <class T>
  void operator()(const char* key, T& field) {
    Json json = write(field);
    object_.push_back({key, std::move(json)});
  }

  template <class T>
  void unless(const char* key, T& field, const T& usual) {
    if (field != usual) (*this)(key, field);
  }

  template <class T>
  void unless_empty(const char* key, std::vector<T>& field) {
    if (!field.empty()) (*this)(key, field);
  }

  void index_map(const char* key, Node& node) { unless(key, node.map, {}); }

  void with_symbols(const auto& visit_fields, const char* key = "symbols") {
    const auto position = static_cast<ptrdiff_t>(object_.size());
    visit_fields();
    Json::Object table;
    for (const auto& [name, range] : std::exchange(symbols_, {})) {
      table.push_back({name, Json{Json::List{{range.min}, {range.max}}}});
    }
    if (!table.empty()) object_.insert(object_.begin() + position, {key, Json{std::move(table)}});
  }

  template <class T>
  Json write(T& value) {
    if constexpr (std::is_enum_v<T>) {
      return {spellings(value).at(static_cast<size_t>(value))};
    } else if constexpr (std::is_same_v<T, bool> || std::is_same_v<T, std::string>) {
      return {value};
    } else if constexpr (std::is_integral_v<T>) {
      return {int64_t{value}};
    } else {
      Json::Object outer = std::exchange(object_, {});
      fields(*this, value);
      return {std::exchange(object_, std::move(outer))};
    }
  }

 private:
  template <class T>
  Json write(std::vector<T>& values) {
    Json::List list;
    for (T& value : values) list.push_back(write(value));
    return {std::move(list)};
  }

  template <class T>
  Json write(std::optional<T>& value) {
    return value ? write(*value) : Json{};
  }

  Json write(Argument& argument) {
    return std::visit([this](auto& kind) { return this->write(kind); }, argument);
  }

  static Json write(Bindings& bindings) { return json_of(bindings); }

  // A float is a string, since JSON has no number for "inf" or "nan".
  static Json write(Scalar& value) {
    if (const auto* integer = std::get_if<int64_t>(&value)) return {*integer};
    return {fmt::format("{}", std::get<double>(value))};
  }

  Json write(Size& size) {
    if (const auto constant = size.constant()) return {*constant};
    for (const auto& [name, variable] : variables_of(size)) {
      if (variable.atom()->kind != Atom::Kind::symbol) continue;
      const Range range = variable.atom()->range;
      Range& widest = symbols_.try_emplace(name, range).first->second;
      widest = {std::min(widest.min, range.min), std::max(widest.max, range.max)};
    }
    return {to_string(size)};
  }

  Json::Object object_;
  std::map<std::string, Range> symbols_;
};

class Reader {
 public:
  template <class T>
  void operator()(const char* key, T& field) {
    const Json& json = object_->at(key);
    with_error_context(key, [&] { read(json, field); });
  }

  template <class T>
  void unless(const char* key, T& field, const T& usual) {
    field = usual;
    if (object_->find(key)) (*this)(key, field);
  }

  template <class T>
  void unless_empty(const char* key, std::vector<T>& field) {
    if (object_->find(key)) (*this)(key, field);
  }

  void index_map(const char* key, Node& node) {
    const Index axes = identity_index(node.shape());
    for (int axis = 0; axis < axes.size(); ++axis) variables_[axis_name(axis)] = axes[axis];
    unless(key, node.map, {});
    variables_.clear();
  }

  void with_symbols(const auto& visit_fields, const char* key = "symbols") {
    for (const auto& [name, json] : object_->object_at(key)) {
      std::vector<int64_t> bounds;
      read(json, bounds);
      if (bounds.size() != 2 || bounds[0] > bounds[1] || bounds[0] < -kUnbounded ||
          bounds[1] > kUnbounded) {
        fail("the symbol {} has no valid bounds.", name);
      }
      variables_[name] = Size::symbol(name, bounds[0], bounds[1]);
    }
    visit_fields();
    variables_.clear();
  }

  template <class T>
  void read(const Json& json, T& value) {
    if constexpr (std::is_enum_v<T>) {
      const Names names = spellings(value);
      const auto found = std::find(names.begin(), names.end(), json.text("it"));
      if (found == names.end()) fail("{} is unknown.", to_string(json));
      value = static_cast<T>(found - names.begin());
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = json.text("it");
    } else if constexpr (std::is_same_v<T, bool>) {
      value = json.flag("it");
    } else if constexpr (std::is_integral_v<T>) {
      const auto* integer = json.get_if<int64_t>();
      if (!integer || !std::in_range<T>(*integer)) fail("it must be a whole number in range.");
      value = static_cast<T>(*integer);
    } else {
      json.object("it");
      const Json* outer = std::exchange(object_, &json);
      fields(*this, value);
      object_ = outer;
    }
  }

 private:
  template <class T>
  void read(const Json& json, std::vector<T>& values) {
    for (const Json& item : json.list("it")) {
      T value{};
      read(item, value);
      values.push_back(std::move(value));
    }
  }

  template <class T>
  void read(const Json& json, std::optional<T>& value) {
    if (json.is_null()) return;
    value = T{};
    read(json, *value);
  }

  void read(const Json& json, Argument& argument) {
    if (json.find("size")) argument = SizeArgument{};
    if (json.find("tensor_map")) argument = TensorMapArgument{};
    std::visit([&](auto& kind) { this->read(json, kind); }, argument);
  }

  void read(const Json& json, Bindings& bindings) {
    for (const auto& [name, value] : json.object("it")) read(value, bindings[name]);
  }

  void read(const Json& json, Scalar& value) {
    const auto* text = json.get_if<std::string>();
    if (text == nullptr) return read(json, value.emplace<int64_t>());
    const char* end = text->data() + text->size();
    const auto parsed = std::from_chars(text->data(), end, value.emplace<double>());
    if (parsed.ec != std::errc() || parsed.ptr != end)
      fail("{} is not a number.", in_quotes(*text));
  }

  void read(const Json& json, Size& size) {
    if (const auto* constant = json.get_if<int64_t>()) {
      size = *constant;
      return;
    }
    size = parse_size(json.text("a size"), [&](const std::string& name) {
      if (!variables_.contains(name)) fail("the symbol {} has no bounds.", name);
      return variables_.at(name);
    });
  }

  const Json* object_ = nullptr;
  Substitution variables_;
};

}  // namespace

std::string plan_to_json(const Plan& plan) {
  Plan copy = plan;  // the field lists are also for reading, so they take nothing const
  Json json = Writer().write(copy);
  auto& members = std::get<Json::Object>(json.value);
  members.insert(members.begin(), {{"format", Json{int64_t{1}}}, {"layout", Json{kPlanLayout}}});
  return to_string(json) + "\n";
}

std::optional<Plan> plan_from_json(std::string_view text) {
  const auto unless_damaged = [](const auto& work) {
    try {
      return work();
    } catch (const Error& error) {
      fail("the plan is damaged: {} Compile it again.", error.what());
    }
  };
  const Json json = unless_damaged([&] { return parse_json(text); });
  check_format(json);
  const Json* layout = json.find("layout");
  const int64_t* number = layout ? layout->get_if<int64_t>() : nullptr;
  if (number == nullptr || *number != kPlanLayout) return std::nullopt;
  return unless_damaged([&] {
    const WorkLimit limit(kStepsForEachByte * std::ssize(text));
    Plan plan;
    Reader().read(json, plan);
    verify(plan);
    return plan;
  });
}

WeightOffsets offsets_from_json(std::string_view text) {
  const Json saved = parse_json(text);
  WeightOffsets offsets;
  for (const auto& [name, offset] : saved.object("the file")) offsets[name] = offset.integer(name);
  return offsets;
}

Graph weights_from_json(std::string_view text) {
  const WorkLimit limit(kStepsForEachByte * std::ssize(text));
  Graph weights;
  Reader().read(parse_json(text).at("weights"), weights);
  verify_weights(weights);
  return weights;
}

}  // namespace tinyfuse
