// The JSON of a completion, and the file of them that `generate --prompts` writes and resumes.
#pragma once

#include <map>

#include "engine/job_queue.h"
#include "support/line_files.h"

namespace tinyfuse {

std::string to_json(const Completion& completion);
std::string to_json_line(const FinishedJob& job);

// A set of prompts. Indices are held as ranges, of which there is one for each gap.
class PromptSet {
 public:
  bool contains(int64_t index) const;
  void add(const JobLabel& label);  // whose index it lacks

  int64_t size() const { return size_; }
  // Equal if both have the same text at each index.
  uint64_t digest() const { return digest_; }

 private:
  std::map<int64_t, int64_t> ends_;  // by start
  int64_t size_ = 0;
  uint64_t digest_ = 0;
};

// Nothing in the file changes until the first `append`, and only then is a new one made.
class ResultsFile {
 public:
  // Throws an Error if the file holds anything, unless the run `resumes` and it is such results.
  ResultsFile(Path path, bool resumes);

  const PromptSet& finished() const { return finished_; }  // by earlier runs
  // Their prompts' hashes by index, read anew. Unlike the set, this grows with the file.
  std::map<int64_t, uint32_t> read_hashes() const;
  void append(std::string_view lines);
  void close();

 private:
  void read_earlier();

  Path path_;
  std::optional<LineWriter> writer_;
  PromptSet finished_;
  std::optional<int64_t> torn_line_;  // where it starts, if the last was cut off
};

}  // namespace tinyfuse
