// The choice of a matmul's tile: by the cost model, by the tuner's record and by hand.
#include "ir/plan/select_program.h"
#include "passes/lower/matmul_tiles.h"
#include "passes/lower/schedule.h"
#include "tests/passes/graphs.h"

namespace tinyfuse::testing {
namespace {

Graph linear(int rows, int columns, int depth) {
  return graph_of(
      fmt::format("input x f16 {0}, {2};  weight w f16 {2}, {1};  up = matmul x w;  y = relu up;",
                  rows, columns, depth));
}

TileSettings by_hand(const std::vector<std::string>& texts) {
  TileSettings settings;
  for (const std::string& text : texts) add_tile_setting(settings.by_hand, text);
  return settings;
}

TileChoice choice_with(const TileSettings& settings) {
  return compile(linear(512, 512, 2048), {.tiles = settings}).choices.back().at(0);
}

// The share of the card's tile slots, over all waves, that holds results.
double filled(int64_t multiprocessors, int64_t rows, int64_t columns, int64_t depth) {
  const Tile tile = rank_tiles({Target{}, multiprocessors, 1, rows, columns, depth}).front();
  const int64_t tiles = int64_t{divide_up(rows, tile.rows)} * divide_up(columns, tile.columns);
  const int64_t slots = divide_up(tiles, multiprocessors) * multiprocessors;
  return static_cast<double>(rows * columns) /
         static_cast<double>(slots * tile.rows * tile.columns);
}

TEST_CASE("a tile is read as it is written") {
  for (const char* text :
       {"128x192", "64x64,ping-pong,pairs,stages=4,split=2", "stages=3", "split=1"})
    CHECK(to_string(parse_tile(text)) == text);
  for (const char* text :
       {"", "128", "128x", "0x64", "64x-64", "64x64,", "ping-pong", "pairs", "stages=two",
        "64x64x64", "64x64,64x32", "split=2,split=4", "99999999999x64"})
    CHECK_MESSAGE(contains(error_of([&] { parse_tile(text); }), "is not a tile"), text);
}

TEST_CASE("a matmul that finishes a norm gets a tile with registers to spare") {
  MatmulWork work{Target{}, 132, 1, 8192, 2304, 768, {.width = 8, .registers = 16}};
  const Tile widest = rank_tiles(work).front();
  work.row_values = 2;
  REQUIRE(fetch_ahead(work, widest) == 1);
  const std::vector<Tile> tiles = rank_tiles(work);
  CHECK(fetch_ahead(work, tiles.front()) > 1);
  CHECK(std::ranges::count(tiles, widest) == 1);  // it can still be set by hand
}

TEST_CASE("a size just past a boundary gets a tile that fills its waves") {
  for (const int multiprocessors : {114, 132}) {
    for (int size = 640; size <= 4096; size += 64) {
      for (const int past : {0, 1})
        CHECK_MESSAGE(filled(multiprocessors, size + past, size + past, size) > 0.55,
                      (size + past));
    }
  }
  // The best tiles for 1,024 and 1,792 would need a second wave here, for a sixth of the card.
  for (const int size : {1025, 1793}) {
    const Tile tile = rank_tiles({Target{}, 132, 1, size, size, size - 1}).front();
    CHECK(divide_up(size, tile.rows) * divide_up(size, tile.columns) <= 132);
  }
}

TEST_CASE("blocks go in pairs only where there is work enough to repay their start") {
  const auto pairs = [](int64_t rows, int64_t columns, int64_t depth) {
    return rank_tiles({Target{}, 132, 1, rows, columns, depth, {.width = 8}}).front().pairs;
  };
  CHECK(pairs(8192, 3072, 768));
  CHECK_FALSE(pairs(1024, 3072, 768));
  CHECK_FALSE(pairs(64, 50000, 4096));
}

TEST_CASE("each range of rows gets a program whose tiles suit it") {
  const Graph source =
      graph_of("input x f16 `rows`, 768;  weight w f16 768, 3072;  y = matmul x w;");
  const Plan plan = compile(source, {}).plan;
  std::set<std::string> schedules;
  for (const int64_t rows : {128, 512, 1024, 8192}) {
    const Bindings sizes{{"rows", rows}, {kMultiprocessors, 132}};
    const Launch& matmul = plan.programs[select_forward(plan, sizes).program].launches.back();
    CHECK(evaluate(matmul.blocks, sizes) >= 96);
    schedules.insert(plan.kernels[matmul.kernel].schedule);
  }
  CHECK(schedules.size() == 4);

  const Graph with_table = graph_of(
      "input x f16 `rows`, 64;  weight t f16 3000, 64;  weight w f16 64, 64;  "
      "p = slice t | `axis`: 0, `stop`: `rows`;  a = add x p;  y = matmul a w;");
  CHECK(compile(with_table, {}).plan.programs.back().typical.at("rows") == 2048);
}

TEST_CASE("every tile that is ranked fits its card") {
  for (const char* arch : {"sm_86", "sm_90a"}) {
    const MatmulWork work{make_target(arch), 132, 1, 1000, 1000, 1000};
    for (const Tile& tile : rank_tiles(work)) {
      CHECK(tile.stages >= 2);
      CHECK(shared_bytes(work, tile) <= work.target.max_shared_bytes());
    }
  }
}

TEST_CASE("only a deep product of few tiles is split") {
  const auto splits = [](int64_t rows, int64_t columns, int64_t depth) {
    return rank_splits({Target{}, 132, 1, rows, columns, depth}, false).front();
  };
  CHECK(splits(128, 768, 3072) > 1);
  CHECK(splits(128, 768, 768) == 1);
  CHECK(splits(8192, 768, 3072) == 1);
  const Graph source = graph_of("input x f16 5, 60, 256;  weight w f16 256, 40;  y = matmul x w;");
  const Compilation split = compile(source, {.tiles = by_hand({"split=4"})});
  CHECK(split.plan.programs.back().launches.size() == 2);
  CHECK(split.plan.kernels.front().schedule.ends_with("split 4 ways"));
  CHECK(error_against(source, split, {}) < 1e-3);
}

TEST_CASE("a tile by hand wins over a tuned one, and that over the cost model's") {
  const TileChoice untuned = choice_with({});
  CHECK(untuned.chosen.columns == untuned.tiles.front().columns);
  const Tile tuned = parse_tile("128x144,stages=3,split=2");
  TileSettings settings{.tuned = {{untuned.key, tuned}}};
  CHECK(choice_with(settings).chosen == tuned);
  settings.by_hand = by_hand({"256x96,stages=2,split=1"}).by_hand;
  CHECK(to_string(choice_with(settings).chosen) == "256x96,stages=2,split=1");
  CHECK(choice_with(by_hand({"128x64,stages=9,split=1"})).chosen.stages == 9);
  // A record that no longer fits is passed over.
  CHECK(choice_with({.tuned = {{untuned.key, parse_tile("32x8")}}}).chosen == untuned.chosen);
}

TEST_CASE("a kernel that takes any part of a setting is not left to the tuner") {
  const Graph two = graph_of(
      "input x f16 512, 256;  weight v f16 256, 72;  weight w f16 72, 64;  up = matmul x v;  "
      "y = matmul up w;");
  const auto is_by_hand = [&](const std::string& text) {
    const Compilation compiled = compile(two, {.tiles = by_hand({text})});
    return std::ranges::count(compiled.choices.back(), true, &TileChoice::is_by_hand);
  };
  CHECK(is_by_hand("split=2") == 1);
  CHECK(is_by_hand("128x128,split=2") == 2);
}

TEST_CASE("a tile that no kernel takes is refused, with those that would do") {
  const auto refusal = [](const std::string& text) {
    return error_of([&] { choice_with(by_hand({text})); });
  };
  CHECK(contains(refusal("100x100"), "or with ping-pong 64x32"));
  CHECK(contains(refusal("up=128x192,stages=9"), "takes from 2 to 5 stages"));
  CHECK(contains(refusal("stages=1"), "takes from 2 to"));
  CHECK(contains(refusal("split=3"), "a split of 1, 2, 4, 8"));
  CHECK(contains(refusal("stage=3"), "\"stage=3\" is not a tile"));
  CHECK(contains(refusal("128x128,pingpong"), "because of \"pingpong\""));
  CHECK(contains(refusal("down=128x192"), "These do: up"));
  CHECK(contains(error_of([] {
                   compile(linear(512, 512, 512),
                           {.target = make_target("sm_75"), .tiles = by_hand({"64x64"})});
                 }),
                 "needs tensor cores"));
}

TEST_CASE("a depth that is no multiple of 8 still reaches tensor cores") {
  const Graph source = linear(300, 40, 77);
  const Compilation compiled = compile(source, {});
  const std::vector<Launch>& launches = compiled.plan.programs.back().launches;
  CHECK(launches.size() == 2);  // the weight is padded at load
  CHECK(compiled.plan.kernels[launches.back().kernel].tier == Tier::wgmma);
  CHECK(error_against(source, compiled, {}) < 1e-3);
  // Rows that straddle sectors are worth a copy only if many tiles read them.
  CHECK(compile(linear(300, 1024, 72), {}).plan.programs.back().launches.size() == 1);
  CHECK(compile(linear(1024, 1024, 72), {}).plan.programs.back().launches.size() == 2);
}

}  // namespace
}  // namespace tinyfuse::testing
