// Stop texts, however the text is cut into pieces.
#include "text/stop_finder.h"

#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE("the text before the first stop comes out, for pieces of any size") {
  struct Case {
    std::vector<std::string> stops;
    std::string text;
    std::string before;
  };
  for (const Case& each : std::vector<Case>{{{"aab"}, "caaab and aab", "ca"},
                                            {{"abcd", "bc"}, "xabcd", "xa"},
                                            {{"c", "abc"}, "xabc", "x"},
                                            {{"\n\n"}, "a\nb\n\nc", "a\nb"},
                                            {{"é!"}, "èé?é!", "èé?"},
                                            {{"x"}, "x", ""},
                                            {{"the end"}, "at the en", "at the en"},
                                            {{}, "anything", "anything"}}) {
    for (size_t size = 1; size <= each.text.size(); ++size) {
      StopFinder finder(each.stops);
      std::string out;
      for (size_t at = 0; at < each.text.size(); at += size)
        out += finder.push(each.text.substr(at, size));
      CHECK(out + finder.finish() == each.before);
      CHECK(finder.has_stopped() == (each.before != each.text));
    }
  }
}

TEST_CASE("only what could start a stop is held back") {
  StopFinder finder({"</s>"});
  CHECK(finder.push("a<b</") == "a<b");
  CHECK(finder.push("b>") == "</b>");
  CHECK(contains(error_of([] { StopFinder({""}); }), "empty"));
  CHECK(contains(error_of([] { StopFinder({"\xC3"}); }), "UTF-8"));
}

}  // namespace
}  // namespace tinyfuse::testing
