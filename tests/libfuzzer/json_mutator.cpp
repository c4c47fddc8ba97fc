// Most changes to bytes only break JSON's syntax, so this changes whole values most of the time.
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
  static const Json::List odd_values =
      parse_json(R"([null, true, false, "", "..", "\u0000", "é", [], {}, 0.5, 1e39, -1e308,
                     9223372036854775807, 18446744073709551615])")
          .list("it");
  const auto pick = [&](const auto& items) { return items[random() % items.size()]; };
  std::vector<Place> places;
  collect("", root, places);
  const Place place = pick(places);
  Json& json = *place.json;
  const Place anywhere = pick(places);
  const Json::Member stranger(anywhere.key, *anywhere.json);
  std::erase_if(places, [&](const Place& other) { return other.key != place.key; });
  const Json sibling = *pick(places).json;
  const int64_t power = int64_t{1} << random() % 63;
  const int64_t number = pick(std::array<int64_t, 6>{0, 1, -1, power % 7, power, -power});
  auto* list = std::get_if<Json::List>(&json.value);
  auto* object = std::get_if<Json::Object>(&json.value);
  auto* text = std::get_if<std::string>(&json.value);
  if (random() % 4 == 0) {
    json = random() % 2 == 0 ? stranger.value : pick(odd_values);
  } else if (places.size() > 1 && random() % 2 == 0) {
    json = sibling;
  } else if (list != nullptr && !list->empty()) {
    random() % 2 == 0 ? list->pop_back() : list->push_back(pick(*list));
  } else if (object != nullptr && !object->empty()) {
    const auto member = object->begin() + std::ssize(*object) * (random() % 256) / 256;
    json.find(stranger.key) || random() % 2 == 0 ? object->erase(member)
                                                 : object->insert(member, stranger);
  } else if (text != nullptr) {
    *text = fmt::format("({}) {} {}", *text, pick(std::array{"+", "*", "//", "%"}), number);
  } else {
    json = {number};
  }
}

// Changes one of the parts between separators, and says whether that was JSON.
bool mutate(std::string& text, std::string_view separators, std::minstd_rand& random) try {
  const size_t at = random() % (text.size() + 1);
  const size_t start = text.substr(0, at).find_last_of(separators) + 1;
  const size_t length = text.find_first_of(separators, at) - start;
  Json json = parse_json(text.substr(start, length));
  mutate(json, random);
  text.replace(start, length, to_line(json));
  return true;
} catch (const Error&) {
  return false;
}

}  // namespace
}  // namespace tinyfuse

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  using namespace tinyfuse;
  std::minstd_rand random(seed);
  std::string text(data, data + size);
  if (random() % 4 == 0 || !(mutate(text, {"\0", 1}, random) || mutate(text, "\n", random)))
    return LLVMFuzzerMutate(data, size, most);
  return text.copy(reinterpret_cast<char*>(data), most);
}
