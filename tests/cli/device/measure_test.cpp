// `explain --measure`, on the simulator or a GPU. It checks how times add up, not what they are.
#include "tests/cli/command.h"
#include "tests/device_testing.h"

namespace tinyfuse::testing {
namespace {

void check_times(const json& report, const json& parts) {
  const json& card = report["measured"];
  double shares = 0;
  for (const json& part : parts) {
    const json& measured = part["measured"];
    shares += measured["share"].get<double>();
    const double seconds = measured["microseconds"].get<double>() / 1e6;
    if (part["kind"] == "map") {
      CHECK(measured["roofline"] == doctest::Approx(part["bytes"].get<double>() / seconds /
                                                    card["peak_bytes_per_second"].get<double>())
                                        .scale(0));
    }
  }
  CHECK(shares == doctest::Approx(1));
  REQUIRE(report["totals"].size() == 3);
  for (const json& total : report["totals"]) CHECK(total["measured"]["microseconds"] > 0);
  CHECK(report["totals"]["fully_fused"]["measured"]["microseconds"] == card["microseconds"]);
}

TEST_CASE_FIXTURE(Sandbox, "explain measures each launch and each level of fusion") {
  const Gpu gpu = require_gpu();
  const Words words = {"explain", "identity.json", "--dim", "rows=5", "--measure"};
  const json report = result_of(words);
  CHECK(report["measured"]["gpu"] == gpu.name);
  check_times(report, report["kernels"]);
  CHECK(contains(succeeds(words).out, "share  roofline"));
  CHECK(result_of({"explain", "identity.json", "--dim", "rows=0", "--measure"})["kernels"].empty());
}

TEST_CASE_FIXTURE(Sandbox, "and each stage of a persistent kernel, with no weights") {
  if (require_gpu().capability != 90) return;
  std::filesystem::remove(at("tiny/model.safetensors"));
  const json report =
      result_of({"explain", "tiny", "--program", "decode", "--schedule", "persistent",
                 "--max-context", "8", "--measure", "--html", "page.html"});
  REQUIRE(report["kernels"].size() == 1);
  CHECK(report["kernels"][0]["stages"].size() > 5);
  check_times(report, report["kernels"][0]["stages"]);
  CHECK(contains(read_file(at("page.html")), "from its measured time"));
}

}  // namespace
}  // namespace tinyfuse::testing
