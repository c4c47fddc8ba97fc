// Describes the tiles of tensor-core kernels, and chooses them by hand, by tuning or by cost.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tinyfuse {

// For attention, rows are queries and columns are keys. In a setting, 0 leaves a number open.
struct Tile {
  int rows = 0;
  int columns = 0;
  bool ping_pong = false;  // two warpgroups take turns on tiles; in attention, on those of keys
  int stages = 0;
  int splits = 0;      // the split-K factor of a matmul
  bool norm = false;   // it sums for the norm after it, which the next matmul finishes
  bool pairs = false;  // two blocks, one above the other, share their loads of the right operand

  int blocks() const { return pairs ? 2 : 1; }
  bool operator==(const Tile&) const = default;
};

// Such as "128x192,ping-pong,pairs,stages=4,split=2" or "norm", in which any part may be left out.
std::string to_string(const Tile& tile);
Tile parse_tile(std::string_view text);  // throws an Error

struct TileSettings {
  // By the identifier of a kernel's name, or "" for all. Each holds wherever it fits.
  std::map<std::string, Tile> by_hand;
  std::map<std::string, Tile> tuned;  // by TileChoice::key
  bool operator==(const TileSettings&) const = default;
};

// Adds "TILE" or "NAME=TILE" to TileSettings::by_hand. Throws an Error for any other text.
void add_tile_setting(std::map<std::string, Tile>& by_hand, std::string_view text);

// The choices that the kernels of one name and size had in one program.
struct TileChoice {
  std::string key;
  std::string name;         // of the first such launch
  std::vector<Tile> tiles;  // all that fit, the cost model's choice first
  std::vector<int> splits;  // likewise; empty if split-K does not apply
  Tile chosen;
  bool is_by_hand = false;  // in any part
  bool has_norm = false;    // that it could take
  bool finishes_norm = false;
};

// A matmul, and the split-K factors that fit it.
struct Splittable {
  std::string name;
  std::vector<int> splits;
};

// Settles each choice of a program: by hand, else as tuned, else by the cost model.
class TileChooser {
 public:
  TileChooser(const TileSettings& settings, std::string program, int64_t multiprocessors)
      : multiprocessors(multiprocessors), settings_(settings), program_(std::move(program)) {}

  // `sizes` tell kernels of one name apart. A tile also fits with fewer stages, down to 2.
  Tile choose(const std::string& name, const std::vector<int64_t>& sizes, std::vector<Tile> ranked);
  int choose_splits(const std::string& name, const std::vector<int64_t>& sizes,
                    std::vector<int> ranked);
  // Whether `maker` computes the sums of the norm after it, which rules out split-K. Unless set by
  // hand, it yields to a hand-set tile that cannot sum, or a hand-set split of the norm's reader.
  bool choose_norm(const Splittable& maker, const std::vector<int64_t>& sizes,
                   const std::vector<Splittable>& readers, bool usual);
  // Marks a matmul that reads such a norm. It cannot use split-K either.
  void finish_norm_in(const std::string& name, const std::vector<int64_t>& sizes);

  const int64_t multiprocessors;  // of the card that the cost model counts waves over
  std::vector<TileChoice> choices;

 private:
  TileChoice& choice_for(const std::string& name, const std::vector<int64_t>& sizes);
  std::vector<const Tile*> settings_for(const std::string& name, const std::string& key) const;
  bool is_by_hand(const std::string& name, const Tile* setting) const;

  const TileSettings& settings_;
  std::string program_;
  std::map<std::string, size_t> places_;  // in `choices`, by key
};

// Throws an Error that lists the choices if a tile that was set by hand holds for no kernel.
void check_tiles_were_used(const TileSettings& settings,
                           const std::vector<std::vector<TileChoice>>& choices);

}  // namespace tinyfuse
