// Safetensors files and checkpoints, whole and damaged.
#include "runtime/weights/checkpoint.h"
#include "tests/ir/eval/tensors.h"

namespace tinyfuse::testing {
namespace {

using enum DType;

void write_raw(const Path& path, const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  write_file(path, std::string(reinterpret_cast<const char*>(&length), 8) + header + data);
}

TEST_CASE("every type comes back as it was written, scalars and empty tensors too") {
  const TemporaryFolder folder;
  Tensors written{{"scalar", tensor(f32, {}, {kNan})}, {"a \"b\"", Tensor::zeros(i64, {2, 0})}};
  for (const DType dtype : {f32, f16, bf16, i32, i64, boolean}) {
    written[std::string(name_of(dtype))] = counting(dtype, {1, 3});
  }
  write_safetensors(folder.path / "t", written);
  const Tensors read = read_safetensors(folder.path / "t");
  REQUIRE(read.size() == written.size());
  for (const auto& [name, value] : written) {
    CHECK(read.at(name).dtype == value.dtype);
    CHECK(compare(read.at(name), value).error == 0);
  }
  write_safetensors(folder.path / "t", {});
  CHECK(read_safetensors(folder.path / "t").empty());
}

TEST_CASE("unaligned data is copied") {
  const TemporaryFolder folder;
  std::string header =
      R"({"__metadata__":{"a":"b"},"x":{"dtype":"I32","shape":[1],"data_offsets":[0,4]}})";
  header.resize(101, ' ');
  write_raw(folder.path / "t", header, std::string("\7\0\0\0", 4));
  const Tensor x = read_safetensors(folder.path / "t").at("x");
  CHECK(reinterpret_cast<uintptr_t>(x.data.get()) % 4 == 0);
  check_values(x, {7});
}

TEST_CASE("a file cut off at any byte is an error that names it") {
  const TemporaryFolder folder;
  const Path path = folder.path / "cut.safetensors";
  write_safetensors(path, {{"x", counting(f32, {4})}});
  const std::string whole = read_file(path);
  for (size_t size = 0; size < whole.size(); ++size) {
    write_file(path, whole.substr(0, size));
    const std::string error = error_of([&] { read_safetensors(path); });
    CHECK(contains(error, "cut.safetensors: "));
    CHECK(contains(error, "cut off"));
  }
}

TEST_CASE("a header that lies is an error that names the tensor") {
  const TemporaryFolder folder;
  const Path path = folder.path / "t";
  const auto error_for = [&](const std::string& header) {
    write_raw(path, header, "12345678");
    return error_of([&] { read_safetensors(path); });
  };
  for (const std::string entry : {
           R"(3)",
           R"({"dtype":4,"shape":[2],"data_offsets":[0,8]})",
           R"({"dtype":"F64","shape":[1],"data_offsets":[0,8]})",
           R"({"dtype":"F32","data_offsets":[0,8]})",
           R"({"dtype":"F32","shape":[3],"data_offsets":[0,8]})",
           R"({"dtype":"F32","shape":[-1,-2],"data_offsets":[0,8]})",
           R"({"dtype":"F32","shape":[2.0],"data_offsets":[0,8]})",
           R"({"dtype":"F32","shape":[2305843009213693953,2],"data_offsets":[0,8]})",
           R"({"dtype":"F32","shape":[2],"data_offsets":[8,0]})",
           R"({"dtype":"F32","shape":[2],"data_offsets":[8]})",
           R"({"dtype":"F32","shape":[1],"data_offsets":[4,8]})",
           R"({"dtype":"F32","shape":[2],"data_offsets":[0,8]},
              "w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]})",
       }) {
    CHECK_MESSAGE(contains(error_for("{\"x\":" + entry + "}"), "tensor \"x\""), entry);
  }
  CHECK(contains(error_for("{}"), "follow the last tensor"));
  CHECK(contains(error_for("{\"x\":"), "not a safetensors file"));
  write_file(path, "version https://git-lfs");
  CHECK(contains(error_of([&] { read_safetensors(path); }), "git lfs pull"));
}

TEST_CASE("a header past a limit, or with a name twice, is refused") {
  const TemporaryFolder folder;
  const Path path = folder.path / "t";
  const auto error = [&] { return error_of([&] { read_safetensors(path); }); };
  const auto error_for = [&](const std::string& header) {
    write_raw(path, header, "");
    return error();
  };
  const auto empty = [](const std::string& name, const std::string& sizes) {
    return fmt::format(R"("{}":{{"dtype":"F32","shape":[0{}],"data_offsets":[0,0]}})", name, sizes);
  };
  const std::string ones = ",1,1,1,1,1,1,1,1,1,1,1,1,1,1,1";
  CHECK(error_for("{" + empty("x", ones) + "," + empty("y", ",4398046511104") + "}") == "no error");
  CHECK(contains(error_for("{" + empty("x", ones + ",1") + "}"), "rank 17 is over the limit"));
  CHECK(contains(error_for("{" + empty("x", ",4398046511105") + "}"), "limit of 16 TiB"));
  CHECK(contains(error_for("{" + empty("\\u0078", "") + "," + empty("x", "") + "}"),
                 "tensor \"x\": it is listed twice"));
  CHECK(contains(error_for(std::string(100'000, '[')), "limit of 64 levels"));
  std::string many = "[";
  for (int i = 0; i <= 2'000'000; ++i) many += "0,";
  CHECK(contains(error_for(many), "limit of 2000000 values"));
  CHECK(contains(error_for(std::string("{}\0\"a\"", 6)), "not a JSON object"));
  const uint64_t length = 100'000'001;
  write_file(path, {reinterpret_cast<const char*>(&length), 8});
  std::filesystem::resize_file(path, 8 + length);
  CHECK(contains(error(), "limit of 100 MB"));
}

TEST_CASE("a tensor that save_model stored once is found under each of its names") {
  const TemporaryFolder folder;
  write_raw(folder.path / "t", R"({"__metadata__":{"format":"pt","table":"head","other":"head"},
      "head":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]},
      "other":{"dtype":"BOOL","shape":[],"data_offsets":[1,2]}})",
            std::string("\1\0", 2));
  const Checkpoint checkpoint(folder.path / "t");
  check_values(checkpoint.find({"table"}, {boolean, {}}).load(), {1});
  check_values(checkpoint.find({"other"}, {boolean, {}}).load(), {0});
  CHECK(checkpoint.find_stored({"format"}) == nullptr);
  CHECK(read_safetensors(folder.path / "t").size() == 2);
}

TEST_CASE("a checkpoint finds and checks weights") {
  const TemporaryFolder folder;
  write_safetensors(folder.path / "model.safetensors", {{"w", counting(f16, {2, 1})}});
  const Tensor outlives =
      Checkpoint(folder.path).find({"transformer.w", "w"}, {f16, {2, 1}}).load();
  const Checkpoint checkpoint(folder.path / "model.safetensors");
  std::filesystem::resize_file(folder.path / "model.safetensors", 0);
  check_values(outlives, {0, 1});

  const StoredTensor& stored = checkpoint.find({"w"}, {f32, {2, 1}});
  CHECK(stored.dtype == f16);
  CHECK(contains(error_of([&] { stored.load(); }), "model.safetensors: the file has changed"));
  CHECK(contains(error_of([&] {
                   checkpoint.find({"w"}, {f32, {1, 2}});
                 }),
                 "model.safetensors: weight \"w\" is f16[2, 1], but the graph needs f32[1, 2]"));
  CHECK(contains(error_of([&] { checkpoint.find({"w"}, {i32, {2, 1}}); }), "needs i32[2, 1]"));
  CHECK(contains(error_of([&] { checkpoint.find({"a", "b"}, {f32, {}}); }), R"("a" or "b")"));
}

TEST_CASE("a type that tinyfuse lacks matters only if it is asked for") {
  const TemporaryFolder folder;
  write_raw(folder.path / "t", R"({"bias":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},
                                   "w":{"dtype":"BOOL","shape":[],"data_offsets":[1,2]}})",
            "\1\1");
  const Checkpoint checkpoint(folder.path / "t");
  check_values(checkpoint.find({"w"}, {boolean, {}}).load(), {1});
  CHECK(contains(error_of([&] { checkpoint.find({"bias"}, {f32, {1}}); }), "U8"));
}

TEST_CASE("shards are read through their index, and only from its folder") {
  const TemporaryFolder outside;
  const Path folder = outside.path / "model";
  std::filesystem::create_directory(folder);
  write_safetensors(folder / "1", {{"a", tensor(f32, {}, {1})}});
  write_safetensors(folder / "2", {{"b", tensor(f32, {}, {2})}});
  write_safetensors(outside.path / "3", {{"b", tensor(f32, {}, {3})}});
  const auto load_from = [&](const std::string& shard) {
    write_file(folder / "model.safetensors.index.json",
               R"({"weight_map":{"a":"1","b":")" + shard + "\"}}");
    return Checkpoint(folder).find({"b"}, {f32, {}}).load();
  };
  check_values(load_from("2"), {2});
  CHECK(contains(error_of([&] { load_from("1"); }), "lacks the tensor \"b\""));
  CHECK(contains(error_of([&] { load_from("4"); }), "cannot open"));
  check_values(load_from("./2"), {2});
  for (const std::string shard : {"../3", "a/../../3", "../model/2", "2\\u0000", ""})
    CHECK(contains(error_of([&] { load_from(shard); }), "inside this folder"));
  CHECK(contains(error_of([&] { load_from(outside.path / "3"); }), "inside this folder"));
  std::filesystem::resize_file(folder / "model.safetensors.index.json", uint64_t{1} << 32);
  CHECK(contains(error_of([&] { return Checkpoint(folder); }), "limit of 64 MiB"));
}

TEST_CASE("a folder without safetensors says what to do") {
  const TemporaryFolder folder;
  const auto open = [&] { return Checkpoint(folder.path); };
  CHECK(contains(error_of(open), "no model.safetensors"));
  write_file(folder.path / "pytorch_model.bin", "PK");
  CHECK(contains(error_of(open), "save_pretrained"));
  write_safetensors(folder.path / "tuned.safetensors", {});
  CHECK(contains(error_of(open), "If tuned.safetensors holds all the weights"));
}

}  // namespace
}  // namespace tinyfuse::testing
