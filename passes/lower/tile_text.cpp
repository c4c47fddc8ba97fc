// Prints and parses tile settings.
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "passes/lower/tiles.h"
#include "support/error.h"
#include "support/names.h"

namespace tinyfuse {
namespace {

// Whether `text` is `before` and then a positive number, and `number` had none.
bool read_number(std::string_view text, std::string_view before, int& number) {
  if (number != 0 || !text.starts_with(before)) return false;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data() + before.size(), end, number);
  return parsed.ec == std::errc() && parsed.ptr == end && number > 0;
}

// False too if the tile already has that part.
bool read_part(std::string_view text, Tile& tile) {
  if (text == "ping-pong") return !std::exchange(tile.ping_pong, true);
  if (text == "pairs") return !std::exchange(tile.pairs, true);
  if (text == "norm") return !std::exchange(tile.norm, true);
  const size_t times = std::min(text.find('x'), text.size());
  return read_number(text, "stages=", tile.stages) || read_number(text, "split=", tile.splits) ||
         (read_number(text.substr(0, times), "", tile.rows) &&
          read_number(text.substr(times), "x", tile.columns));
}

}  // namespace

std::string to_string(const Tile& tile) {
  std::vector<std::string> parts;
  if (tile.rows > 0) parts.push_back(fmt::format("{}x{}", tile.rows, tile.columns));
  if (tile.ping_pong) parts.emplace_back("ping-pong");
  if (tile.pairs) parts.emplace_back("pairs");
  if (tile.stages > 0) parts.push_back(fmt::format("stages={}", tile.stages));
  if (tile.splits > 0) parts.push_back(fmt::format("split={}", tile.splits));
  if (tile.norm) parts.emplace_back("norm");
  return fmt::format("{}", fmt::join(parts, ","));
}

Tile parse_tile(std::string_view text) {
  Tile tile;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    const std::string_view part = text.substr(start, end - start);
    if (!read_part(part, tile)) {
      fail(
          "\"{}\" is not a tile, because of \"{}\". Its parts are ROWSxCOLUMNS, ping-pong, pairs, "
          "stages=N, split=N and norm, each at most once and with commas between",
          text, part);
    }
    start = end + 1;
  }
  if ((tile.ping_pong || tile.pairs) && tile.rows == 0) {
    fail("\"{0}\" is not a tile: {1} needs a size, as in 128x192,{1}", text,
         tile.pairs ? "pairs" : "ping-pong");
  }
  if (tile.norm && tile.splits > 1)
    fail("\"{}\" is not a tile: a split matmul has no whole sums for a norm", text);
  return tile;
}

void add_tile_setting(std::map<std::string, Tile>& by_hand, std::string_view text) {
  const std::string_view name = text.substr(0, text.find('='));
  // A bare number follows a part's name, and never a kernel's.
  const bool is_named =
      text.find_first_not_of("=0123456789", name.size()) != std::string_view::npos &&
      !name.empty() && name != "stages" && name != "split" &&
      name.find(',') == std::string_view::npos;
  by_hand[is_named ? identifier_of(name) : ""] =
      parse_tile(text.substr(is_named ? name.size() + 1 : 0));
}

}  // namespace tinyfuse
