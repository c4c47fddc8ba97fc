// Text stays text in markup.
#include "report/markup.h"

#include "tests/testing.h"

namespace tinyfuse::testing {
namespace {

TEST_CASE("strings are escaped, and markup and numbers are not") {
  const Markup inner = markup("<b>{:.1f}</b>", 0.25);
  CHECK(markup(R"(<p title="{}">{}{}</p>)", "\"'", std::string("<i>&é"), inner).text ==
        R"(<p title="&#34;&#39;">&#60;i&#62;&#38;é<b>0.2</b></p>)");
}

TEST_CASE("highlighting colours each kind of token, and escapes them all") {
  CHECK(highlight("const f16 x2 = a<1.5f; // <b> int\n#if \"\\\"//\"").text ==
        R"(<span class="keyword">const</span> <span class="type">f16</span> x2 = a&#60;)"
        R"(<span class="number">1.5f</span>; <span class="comment">// &#60;b&#62; int</span>)"
        "\n"
        R"(<span class="directive">#if</span> <span class="string">&#34;\&#34;//&#34;</span>)");
  CHECK(highlight("\"open\\").text == R"(<span class="string">&#34;open\</span>)");
}

}  // namespace
}  // namespace tinyfuse::testing
