// Most changes to bytes only break JSON's syntax, so this changes whole values most of the time.
#include <algorithm>
#include <array>
#include <random>

#include "support/error.h"
#include "support/json.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace tinyfuse {
namespace {

// A value, and the key that it or its list stands under.
struct Place {
  std::string key;
  Json* json;
};

void collect(const std::string& key, Json& json, std::vector<Place>& places) {
  places.push_back({key, &json});
  if (auto* list = std::get_if<Json::List>(&json.value)) {
    for (Json& item : *list) collect(key + "[]", item, places);
  } else if (auto* object = std::get_if<Json::Object>(&json.value)) {
    for (Json::Member& member : *object) collect(member.key, member.value, places);
  }
}

void mutate(Json& root, std::minstd_rand& random) {
  const auto pick = [&](const auto& items) { return items[random() % items.size()]; };
  std::vector<Place> places;
  collect("", root, places);
  const Place place = pick(places);
  Json& json = *place.json;
  std::erase_if(places, [&](const Place& other) { return other.key != place.key; });
  const Json sibling = *pick(places).json;
  const int64_t power = int64_t{1} << random() % 63;
  const int64_t number = pick(std::array<int64_t, 6>{0, 1, -1, power % 7, power, -power});
  auto* list = std::get_if<Json::List>(&json.value);
  auto* text = std::get_if<std::string>(&json.value);
  if (random() % 2 == 0) {
    json = sibling;
  } else if (list != nullptr && !list->empty()) {
    random() % 2 == 0 ? list->pop_back() : list->push_back(pick(*list));
  } else if (text != nullptr) {
    *text = fmt::format("({}) {} {}", *text, pick(std::array{"+", "*", "//", "%"}), number);
  } else {
    json = {number};
  }
}

}  // namespace
}  // namespace tinyfuse

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  using namespace tinyfuse;
  std::minstd_rand random(seed);
  if (random() % 4 == 0) return LLVMFuzzerMutate(data, size, most);
  try {
    Json json = parse_json({reinterpret_cast<const char*>(data), size});
    mutate(json, random);
    const std::string text = to_string(json);
    return std::copy_n(text.begin(), std::min(text.size(), most), data) - data;
  } catch (const Error&) {
    return LLVMFuzzerMutate(data, size, most);
  }
}
