// Prints a completion as JSON, and keeps the file that `generate --prompts` writes and resumes.
#pragma once

#include <map>

#include "engine/generate/job_queue.h"
#include "support/io/line_files.h"

namespace tinyfuse {

std::string to_json(const Completion& completion);
// The hashes are those of cli/commands/provenance.h.
std::string to_json_line(const FinishedJob& job, uint64_t model_hash, uint32_t settings_hash);

// A set of prompts, each with a hash. Indices are held as ranges, so memory grows only with gaps.
class PromptSet {
 public:
  bool contains(int64_t index) const;
  void add(int64_t index, uint32_t hash);  // of an index that it lacks

  int64_t size() const { return size_; }
  // Equal if both have the same hash at each index.
  uint64_t digest() const { return digest_; }

 private:
  std::map<int64_t, int64_t> ends_;  // by start
  int64_t size_ = 0;
  uint64_t digest_ = 0;
};

// What a line of results says of how it was made. Those of version 0.1 have only the first hash.
struct ResultRecord {
  int64_t index = 0;
  uint32_t prompt_hash = 0;
  std::optional<uint64_t> model_hash;
  std::optional<uint32_t> settings_hash;
};

// The results of earlier runs, in memory that does not grow with their number.
struct EarlierResults {
  PromptSet prompts;                   // with each one's prompt_hash
  PromptSet settings;                  // those that have a settings_hash, with that
  std::map<uint64_t, int64_t> models;  // the first line that has each model_hash
};

// Nothing in the file changes until the first `append`, and only then is a new one made.
class ResultsFile {
 public:
  // Throws an Error if the file holds anything, unless the run `resumes` and it is such results.
  ResultsFile(Path path, bool resumes);

  const EarlierResults& earlier() const { return earlier_; }
  // Their records by index, read anew. These do grow with the file.
  std::map<int64_t, ResultRecord> read_records() const;
  void append(std::string_view lines);
  void close();

 private:
  void read_earlier();

  Path path_;
  std::optional<LineWriter> writer_;
  EarlierResults earlier_;
  std::optional<int64_t> torn_line_;  // where it starts, if the last was cut off
};

}  // namespace tinyfuse
