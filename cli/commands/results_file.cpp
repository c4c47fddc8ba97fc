// Writes and resumes a results file. A prompt whose line is missing or torn is run again.
#include "cli/commands/results_file.h"

#include <unistd.h>

#include <charconv>

#include "cli/commands/json_lines.h"
#include "engine/generate/completion.h"
#include "support/error.h"
#include "support/hash.h"

namespace tinyfuse {
namespace {

constexpr std::string_view kOpening = R"({"index":)";

template <class Hash>
std::optional<Hash> hash_at(const Json& object, const char* key) {
  const auto* digits = object[key].get_if<std::string>();
  if (digits == nullptr) return std::nullopt;
  Hash hash = 0;
  std::from_chars(digits->data(), digits->data() + digits->size(), hash, 16);
  return hash;
}

std::optional<ResultRecord> record_in(std::string_view line) try {
  const Json object = parse_line(line);
  const int64_t index = object["index"].integer("it");
  const std::optional<uint32_t> prompt_hash = hash_at<uint32_t>(object, "prompt_hash");
  if (index < 0 || index == INT64_MAX || !prompt_hash) return std::nullopt;
  return ResultRecord{index, *prompt_hash, hash_at<uint64_t>(object, "model_hash"),
                      hash_at<uint32_t>(object, "settings_hash")};
} catch (const Error&) {
  return std::nullopt;
}

// A machine that stops may leave zeros in place of what it had not yet written.
bool may_be_torn(const Line& line) {
  const std::string_view text = std::string_view(line.text).substr(0, line.text.find('\0'));
  return !line.is_ended && (text.starts_with(kOpening) || kOpening.starts_with(text));
}

Json::Object fields_of(const Completion& completion) {
  const auto [tokens, logprobs] = as_lists(completion.tokens);
  return {{"text", completion.text},
          {"tokens", tokens},
          {"logprobs", logprobs},
          {"stop_reason", name_of(completion.stop_reason)}};
}

}  // namespace

std::string to_json(const Completion& completion) {
  Json::Object object = fields_of(completion);
  object.insert(object.end(), {{"guessed_tokens", completion.guessed_tokens},
                               {"kept_guesses", completion.kept_guesses}});
  return to_line({std::move(object)});
}

std::string to_json_line(const FinishedJob& job, uint64_t model_hash, uint32_t settings_hash) {
  const std::string object = to_line({fields_of(job.completion)});
  return fmt::format(
      R"({}{},{}{},"prompt_hash":"{:08x}","model_hash":"{:016x}","settings_hash":"{:08x}"}}{})",
      kOpening, job.label.index, job.label.id.empty() ? "" : "\"id\":" + job.label.id + ",",
      object.substr(1, object.size() - 2), job.label.prompt_hash, model_hash, settings_hash, '\n');
}

bool PromptSet::contains(int64_t index) const {
  const auto after = ends_.upper_bound(index);
  return after != ends_.begin() && index < std::prev(after)->second;
}

void PromptSet::add(int64_t index, uint32_t hash) {
  int64_t end = index + 1;
  if (const auto next = ends_.extract(end)) end = next.mapped();
  const bool extends = contains(index - 1);
  ends_[extends ? std::prev(ends_.upper_bound(index))->first : index] = end;
  ++size_;
  digest_ += hash_of(std::to_string(index), hash);
}

ResultsFile::ResultsFile(Path path, bool resumes) : path_(std::move(path)) {
  if (!is_present(path_)) {
    const Path folder = std::filesystem::absolute(path_).parent_path();
    if (::access(folder.c_str(), W_OK) != 0) fail_on(path_, "write");
    return;
  }
  writer_.emplace(path_);
  std::error_code not_regular;
  if (std::filesystem::file_size(path_, not_regular) == 0 || not_regular) return;
  if (!resumes) {
    fail("{}: the file exists. Give --resume to go on with it, or remove it to start again.",
         path_.string());
  }
  read_earlier();
}

void ResultsFile::read_earlier() {
  LineReader lines(std::filesystem::absolute(path_));
  while (const std::optional<Line> line = lines.next()) {
    if (may_be_torn(*line)) {
      torn_line_ = line->start;
    } else if (!is_blank(line->text)) {
      const std::optional<ResultRecord> record = record_in(line->text);
      if (!record || !line->is_ended || earlier_.prompts.contains(record->index)) {
        fail(
            "{}: line {} {}, so the run cannot be resumed. Remove that line, or name another file.",
            path_.string(), line->number,
            record && line->is_ended ? fmt::format("repeats the index {}", record->index)
                                     : "is not a whole result of `generate --prompts`");
      }
      earlier_.prompts.add(record->index, record->prompt_hash);
      if (record->settings_hash) earlier_.settings.add(record->index, *record->settings_hash);
      if (record->model_hash) earlier_.models.try_emplace(*record->model_hash, line->number);
    }
  }
}

std::map<int64_t, ResultRecord> ResultsFile::read_records() const {
  std::map<int64_t, ResultRecord> records;
  LineReader lines(std::filesystem::absolute(path_));
  while (const std::optional<Line> line = lines.next()) {
    const std::optional<ResultRecord> record = record_in(line->text);
    if (record && line->is_ended) records[record->index] = *record;
  }
  return records;
}

void ResultsFile::append(std::string_view lines) {
  if (!writer_) {
    writer_.emplace(path_);
    if (std::filesystem::file_size(path_) > 0)
      fail("{}: another process has written it meanwhile. Name another file.", path_.string());
  }
  if (torn_line_) writer_->truncate(*torn_line_);
  torn_line_.reset();
  writer_->append(lines);
}

void ResultsFile::close() {
  append("");
  writer_->sync();
}

}  // namespace tinyfuse
