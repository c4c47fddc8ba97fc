// Chooses each kernel's tile, by matching the settings with the tiles that fit.
#include "passes/lower/tiles.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "passes/fusion/reduce_in_tiles.h"
#include "support/error.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

bool has_shape_of(const Tile& tile, const Tile& setting) {
  return setting.rows == 0 || (tile.rows == setting.rows && tile.columns == setting.columns &&
                               tile.ping_pong == setting.ping_pong && tile.pairs == setting.pairs);
}

bool obeys(const Tile& tile, const Tile& setting) {
  return has_shape_of(tile, setting) && (setting.stages == 0 || tile.stages == setting.stages) &&
         (setting.splits == 0 || std::max(tile.splits, 1) == setting.splits) &&
         (tile.norm || !setting.norm);
}

constexpr const char* kNormNeeds =
    "That needs a layer_norm or rms_norm in f32 straight after a matmul, over a multiple of 64 "
    "columns, which only tiled matmuls read and whose gain folds into their 16-bit or FP8 weights. "
    "A few "
    "rows take no tiles";

// The part of a setting that a kernel cannot take.
std::string why_not(const TileChoice& choice, const Tile& setting) {
  std::map<bool, std::set<std::pair<int, int>>> sizes;  // without ping-pong, and with it
  int most_stages = 0;
  for (const Tile& tile : choice.tiles) {
    sizes[tile.ping_pong].emplace(tile.rows, tile.columns);
    if (has_shape_of(tile, setting)) most_stages = std::max(most_stages, tile.stages);
  }
  if (!sizes.contains(setting.ping_pong)) return "has no ping-pong, which needs the wgmma tier";
  if (setting.pairs && std::ranges::count(choice.tiles, true, &Tile::pairs) == 0)
    return "has no pairs, which need a wgmma matmul";
  if (most_stages == 0) {
    std::string text = choice.chosen.norm ? "with a norm takes" : "takes";
    for (const auto& [ping_pong, of_kind] : sizes) {
      if (ping_pong) text += ", or with ping-pong";
      for (const auto& [rows, columns] : of_kind) text += " " + to_string(Tile{rows, columns});
    }
    return text;
  }
  if (setting.stages == 1 || setting.stages > most_stages)
    return most_stages == 2 ? "takes 2 stages"
                            : fmt::format("takes from 2 to {} stages", most_stages);
  if (setting.norm) return fmt::format("has no norm to take. {}", kNormNeeds);
  if (choice.finishes_norm) return "cannot be split, since it finishes a norm";
  const std::set<int> splits(choice.splits.begin(), choice.splits.end());
  if (splits.size() <= 1)
    return "cannot be split, which needs a matmul of more than a few rows, a small result and a "
           "fixed matrix whose depth is a multiple of 128";
  return fmt::format("takes a split of {}, since each part's depth is a multiple of 64",
                     fmt::join(splits, ", "));
}

}  // namespace

TileChoice& TileChooser::choice_for(const std::string& name, const std::vector<int64_t>& sizes) {
  const std::string key =
      fmt::format("{}: {} {}", program_, identifier_of(name), fmt::join(sizes, "x"));
  const auto [place, is_new] = places_.try_emplace(key, choices.size());
  return is_new ? choices.emplace_back(TileChoice{key}) : choices[place->second];
}

// The settings that may apply to a kernel, highest priority first.
std::vector<const Tile*> TileChooser::settings_for(const std::string& name,
                                                   const std::string& key) const {
  std::vector<const Tile*> found;
  for (const std::string& each : {identifier_of(name), std::string()}) {
    if (settings_.by_hand.contains(each)) found.push_back(&settings_.by_hand.at(each));
  }
  if (settings_.tuned.contains(key)) found.push_back(&settings_.tuned.at(key));
  return found;
}

bool TileChooser::is_by_hand(const std::string& name, const Tile* setting) const {
  return std::ranges::count(settings_for(name, ""), setting) > 0;
}

Tile TileChooser::choose(const std::string& name, const std::vector<int64_t>& sizes,
                         std::vector<Tile> ranked) {
  TileChoice& choice = choice_for(name, sizes);
  Tile tile = ranked.front();
  for (const Tile* setting : settings_for(name, choice.key)) {
    if (setting->rows == 0 && setting->stages == 0) continue;
    const auto fits = std::ranges::find_if(ranked, [&](const Tile& each) {
      return has_shape_of(each, *setting) && setting->stages != 1 && setting->stages <= each.stages;
    });
    if (fits == ranked.end()) continue;
    tile = *fits;
    if (setting->stages > 0) tile.stages = setting->stages;
    choice.is_by_hand |= is_by_hand(name, setting);
    break;
  }
  // Kernels are built last first, so the name that remains is the first launch's.
  choice.name = name;
  choice.tiles = std::move(ranked);
  tile.splits = choice.chosen.splits;
  tile.norm = choice.chosen.norm;
  return choice.chosen = tile;
}

int TileChooser::choose_splits(const std::string& name, const std::vector<int64_t>& sizes,
                               std::vector<int> ranked) {
  TileChoice& choice = choice_for(name, sizes);
  if (choice.finishes_norm) ranked = {1};
  int splits = ranked.front();
  for (const Tile* setting : settings_for(name, choice.key)) {
    if (std::ranges::count(ranked, setting->splits) == 0) continue;
    splits = setting->splits;
    choice.is_by_hand |= is_by_hand(name, setting);
    break;
  }
  choice.splits = std::move(ranked);
  return choice.chosen.splits = choice.chosen.norm ? 1 : splits;
}

bool TileChooser::choose_norm(const Splittable& maker, const std::vector<int64_t>& sizes,
                              const std::vector<Splittable>& readers, bool usual) {
  const auto is_split_by_hand = [&](const Splittable& reader) {
    return std::ranges::any_of(settings_for(reader.name, ""), [&](const Tile* by_hand) {
      return by_hand->splits > 1 && std::ranges::count(reader.splits, by_hand->splits) > 0;
    });
  };
  const std::string& name = maker.name;
  TileChoice& choice = choice_for(name, sizes);
  choice.has_norm = std::ranges::none_of(readers, is_split_by_hand);
  for (const Tile* setting : settings_for(name, choice.key)) {
    const bool has_split = std::ranges::count(maker.splits, setting->splits) > 0;
    if (!setting->norm && !has_split && setting->columns % kPartColumns == 0) continue;
    if (!choice.has_norm && !is_by_hand(name, setting)) break;
    choice.is_by_hand |= setting->norm && is_by_hand(name, setting);
    return choice.chosen.norm = setting->norm;
  }
  return choice.chosen.norm = usual && choice.has_norm;
}

void TileChooser::finish_norm_in(const std::string& name, const std::vector<int64_t>& sizes) {
  choice_for(name, sizes).finishes_norm = true;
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
        // Report the kernel that came closest to taking the setting.
        if (named == nullptr || (setting.norm && choice.has_norm && !named->has_norm) ||
            (setting.splits > 1 && choice.splits.size() > named->splits.size()))
          named = &choice;
        is_used = is_used || obeys(choice.chosen, setting);
      }
    }
    if (is_used) continue;
    const std::string option =
        phrase("[[tile={}{}{}]]", name, name.empty() ? "" : "=", to_string(setting));
    if (name.empty() && setting.norm && named != nullptr && !named->has_norm)
      fail("{}: no kernel has a norm to take. {}.", option, kNormNeeds);
    if (named != nullptr)
      fail("{} fits no kernel. {} {}.", option, named->key, why_not(*named, setting));
    if (names.empty())
      fail("{}: no kernel has a choice of tile, which needs tensor cores and many rows", option);
    fail("{}: no kernel of that name has a choice of tile. These do: {}", option,
         fmt::join(names, ", "));
  }
}

}  // namespace tinyfuse
