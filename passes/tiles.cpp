// Reading and printing tiles, and matching settings with what a kernel can take.
#include "passes/tiles.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "support/error.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

// Whether `text` is `before` and then a positive number.
bool read_number(std::string_view text, std::string_view before, int& number) {
  if (!text.starts_with(before)) return false;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data() + before.size(), end, number);
  return parsed.ec == std::errc() && parsed.ptr == end && number > 0;
}

bool read_part(std::string_view text, Tile& tile) {
  if (text == "ping-pong") return tile.ping_pong = true;
  const size_t times = std::min(text.find('x'), text.size());
  return read_number(text, "stages=", tile.stages) || read_number(text, "split=", tile.splits) ||
         (read_number(text.substr(0, times), "", tile.rows) &&
          read_number(text.substr(times), "x", tile.columns));
}

bool has_shape_of(const Tile& tile, const Tile& setting) {
  return setting.rows == 0 || (tile.rows == setting.rows && tile.columns == setting.columns &&
                               tile.ping_pong == setting.ping_pong);
}

bool obeys(const Tile& tile, const Tile& setting) {
  return has_shape_of(tile, setting) && (setting.stages == 0 || tile.stages == setting.stages) &&
         (setting.splits == 0 || std::max(tile.splits, 1) == setting.splits);
}

std::string describe(const TileChoice& choice) {
  std::map<std::tuple<bool, int, int>, int> most_stages;
  for (const Tile& tile : choice.tiles) {
    int& most = most_stages[{tile.ping_pong, tile.rows, tile.columns}];
    most = std::max(most, tile.stages);
  }
  std::string text = choice.key + " takes these, or them with fewer stages, down to 2:";
  for (const auto& [shape, stages] : most_stages) {
    const auto [ping_pong, rows, columns] = shape;
    text += " " + to_string({rows, columns, ping_pong, stages});
  }
  const std::set<int> splits(choice.splits.begin(), choice.splits.end());
  return text + (splits.size() > 1 ? fmt::format(". Its split may be {}.", fmt::join(splits, ", "))
                                   : ". It cannot be split.");
}

}  // namespace

std::string to_string(const Tile& tile) {
  std::vector<std::string> parts;
  if (tile.rows > 0) parts.push_back(fmt::format("{}x{}", tile.rows, tile.columns));
  if (tile.ping_pong) parts.emplace_back("ping-pong");
  if (tile.stages > 0) parts.push_back(fmt::format("stages={}", tile.stages));
  if (tile.splits > 0) parts.push_back(fmt::format("split={}", tile.splits));
  return fmt::format("{}", fmt::join(parts, ","));
}

Tile parse_tile(std::string_view text) {
  Tile tile;
  bool is_read = true;
  for (size_t start = 0; start <= text.size() && is_read;) {
    const size_t end = std::min(text.find(',', start), text.size());
    is_read = read_part(text.substr(start, end - start), tile);
    start = end + 1;
  }
  if (!is_read || (tile.ping_pong && tile.rows == 0))
    fail("\"{}\" is not a tile, such as 128x192 or 128x192,ping-pong,stages=4,split=2", text);
  return tile;
}

void add_tile_setting(std::map<std::string, Tile>& by_hand, std::string_view text) {
  const std::string_view name = text.substr(0, text.find('='));
  const bool is_named = name.size() < text.size() && name != "stages" && name != "split" &&
                        name.find(',') == std::string_view::npos;
  by_hand[is_named ? identifier_of(name) : ""] =
      parse_tile(text.substr(is_named ? name.size() + 1 : 0));
}

TileChoice& TileChooser::choice_for(const std::string& name, const std::vector<int64_t>& sizes) {
  const std::string key =
      fmt::format("{}: {} {}", program_, identifier_of(name), fmt::join(sizes, "x"));
  const auto found = std::ranges::find(choices, key, &TileChoice::key);
  return found != choices.end() ? *found : choices.emplace_back(TileChoice{key});
}

// Those that may hold for a kernel, the strongest first.
std::vector<const Tile*> TileChooser::settings_for(const std::string& name,
                                                   const std::string& key) const {
  std::vector<const Tile*> found;
  for (const std::string& each : {identifier_of(name), std::string()}) {
    if (settings_.by_hand.contains(each)) found.push_back(&settings_.by_hand.at(each));
  }
  if (settings_.tuned.contains(key)) found.push_back(&settings_.tuned.at(key));
  return found;
}

Tile TileChooser::choose(const std::string& name, const std::vector<int64_t>& sizes,
                         std::vector<Tile> ranked) {
  TileChoice& choice = choice_for(name, sizes);
  Tile tile = ranked.front();
  for (const Tile* setting : settings_for(name, choice.key)) {
    const auto fits = std::ranges::find_if(ranked, [&](const Tile& each) {
      return has_shape_of(each, *setting) && setting->stages != 1 && setting->stages <= each.stages;
    });
    if (fits == ranked.end()) continue;
    tile = *fits;
    if (setting->stages > 0) tile.stages = setting->stages;
    break;
  }
  // Kernels are built last first, so the first launch has the last word.
  choice.name = name;
  choice.tiles = std::move(ranked);
  choice.chosen = {tile.rows, tile.columns, tile.ping_pong, tile.stages, choice.chosen.splits};
  choice.is_by_hand = std::ranges::any_of(
      settings_for(name, ""), [&](const Tile* setting) { return obeys(choice.chosen, *setting); });
  return tile;
}

int TileChooser::choose_splits(const std::string& name, const std::vector<int64_t>& sizes,
                               std::vector<int> ranked) {
  TileChoice& choice = choice_for(name, sizes);
  int splits = ranked.front();
  for (const Tile* setting : settings_for(name, choice.key)) {
    if (std::ranges::count(ranked, setting->splits) == 0) continue;
    splits = setting->splits;
    break;
  }
  choice.splits = std::move(ranked);
  return choice.chosen.splits = splits;
}

void check_tiles_were_used(const TileSettings& settings,
                           const std::vector<std::vector<TileChoice>>& choices) {
  for (const auto& [name, setting] : settings.by_hand) {
    std::set<std::string> names;
    const TileChoice* named = nullptr;
    bool is_used = false;
    for (const std::vector<TileChoice>& of_program : choices) {
      for (const TileChoice& choice : of_program) {
        names.insert(identifier_of(choice.name));
        if (!name.empty() && name != identifier_of(choice.name)) continue;
        if (named == nullptr) named = &choice;
        is_used = is_used || obeys(choice.chosen, setting);
      }
    }
    if (is_used) continue;
    const std::string option =
        fmt::format("--tile {}{}{}", name, name.empty() ? "" : "=", to_string(setting));
    if (named != nullptr) fail("{} fits no kernel. {}", option, describe(*named));
    if (names.empty())
      fail("{}: no kernel has a choice of tile, which needs tensor cores and many rows", option);
    fail("{}: the kernels with a choice of tile are {}", option, fmt::join(names, ", "));
  }
}

}  // namespace tinyfuse
