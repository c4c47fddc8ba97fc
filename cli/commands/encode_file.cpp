// Streams a file of texts twice, and never holds it: to count them, and to feed the model.
#include "cli/commands/encode_file.h"

#include <chrono>
#include <future>

#include "cli/commands/json_lines.h"
#include "cli/console.h"
#include "engine/encode/answers.h"
#include "support/error.h"

namespace tinyfuse::cli {
namespace {

// Chunks grow while they are quick, so that a slow device too writes its results often.
constexpr int64_t kFewestLines = 64;
constexpr int64_t kMostLines = 16384;
constexpr std::chrono::seconds kQuickChunk(1);
constexpr size_t kBytesInAChunk = size_t{64} << 20;

}  // namespace

EncodeFile::EncodeFile(const Source& source, const Arguments& arguments, std::string_view command,
                       std::optional<std::string> query)
    : options_(arguments.options), query_(std::move(query)), lines_(arguments.input.value()) {
  require_task(source, command);
  int64_t last_line = 0;
  for (; const std::optional<Line> line = lines_.next(); ++count_) last_line = line->number;
  lines_.rewind();
  if (last_line > count_) {
    options_.note(fmt::format("{}: {} skipped, and not counted by the index", lines_.name(),
                              counted(last_line - count_, "blank line")));
  }
  Vocabulary vocabulary{load_tokenizer(source.origins)};
  model_.emplace(source, options_,
                 Workload{.run = false, .generate = false, .encode = true, .only_lists = true},
                 std::move(vocabulary));
  encoder_ = &model_->encoder(command);
}

void EncodeFile::report_bad_line(int64_t line, const std::string& fault) {
  ++bad_;
  tell("bad line", fmt::format("{}: line {}: {}", lines_.name(), line, fault));
}

TextChunk EncodeFile::next_chunk(int64_t most) {
  TextChunk chunk{taken_};
  for (size_t bytes = 0; chunk.count < most && bytes < kBytesInAChunk; ++chunk.count, ++taken_) {
    std::optional<Line> line = lines_.next();
    if (!line) break;
    const int64_t number = line->number;
    bytes += line->text.size() + (query_ ? query_->size() : 0);
    try {
      Json object;
      std::string text = lines_.read(std::move(*line), "text", object);
      std::optional<std::string> pair = text_at(object, "text_pair");
      if (query_ && pair)
        fail("the line has a \"text_pair\", but its text is paired with the query.");
      chunk.entries.push_back({taken_, number, id_of(object)});
      chunk.items.push_back(query_ ? TextItem{*query_, std::move(text)}
                                   : TextItem{std::move(text), std::move(pair)});
    } catch (const Error& error) {
      report_bad_line(number, error.what());
    }
  }
  if (lines_.has_changed() || taken_ > count_ || (chunk.count == 0 && taken_ < count_))
    fail("{}: the file was changed during the run. Run again.", lines_.name());
  return chunk;
}

void EncodeFile::run(const std::function<std::pair<TextReport, Writer>(const TextRequest&)>& work) {
  const auto start = std::chrono::steady_clock::now();
  std::future<bool> written;
  int64_t lines = kFewestLines;
  for (TextChunk chunk = next_chunk(lines); chunk.count > 0; chunk = next_chunk(lines)) {
    const auto begun = std::chrono::steady_clock::now();
    const auto progress = [&](int64_t done) {
      done += chunk.first + chunk.count - std::ssize(chunk.items);
      options_.progress(fmt::format("{} of {} texts", done, count_), done, count_);
    };
    auto [report, write] = work({.items = chunk.items, .progress = progress});
    if (std::chrono::steady_clock::now() - begun < kQuickChunk)
      lines = std::min(4 * lines, kMostLines);
    tokens_ += report.tokens;
    truncated_ += report.truncated;
    for (const auto& [item, error] : report.errors)
      report_bad_line(chunk.entries[item].line, error);
    if (written.valid() && !written.get()) return;
    written = std::async(std::launch::async, std::move(write), std::move(chunk), std::move(report));
  }
  if (written.valid()) written.get();
  seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void EncodeFile::finish() const {
  if (const std::optional<std::string> note = lines_.note()) options_.note(*note);
  if (truncated_ > 0) options_.note(truncation_note(*encoder_, truncated_));
  if (seconds_ > 0 && count_ > bad_) {
    tell("finished", fmt::format("{} of {} in {:.2f} s", counted(count_ - bad_, "text"),
                                 counted(tokens_, "token"), seconds_));
  }
  if (bad_ > 0) fail("{} of {} had a bad line, and got no result.", bad_, counted(count_, "text"));
}

}  // namespace tinyfuse::cli
