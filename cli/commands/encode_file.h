// Declares the walk through a file of texts that `embed`, `classify` and `rerank` share.
#pragma once

#include "cli/commands/commands.h"
#include "cli/commands/input_lines.h"
#include "engine/model/loaded_model.h"

namespace tinyfuse::cli {

// Some of the file's texts. A bad line has an error in place of an item, but still takes an index.
struct TextChunk {
  struct Entry {
    int64_t index;
    int64_t line;
    std::string id;  // as JSON, if the line has one
  };
  int64_t first = 0;           // index
  int64_t count = 0;           // of indices
  std::vector<Entry> entries;  // one for each item
  std::vector<TextItem> items;
};

class EncodeFile {
 public:
  // Checks that the model serves the command, counts the texts, and then loads the model. With a
  // `query`, each text is its pair.
  EncodeFile(const Source& source, const Arguments& arguments, std::string_view command,
             std::optional<std::string> query = std::nullopt);

  int64_t count() const { return count_; }
  bool has_results() const { return bad_ < count_; }
  TaskRunner& encoder() { return *encoder_; }

  // For each chunk in turn, `work` answers its items and gives a function that writes the answers,
  // which runs while the next chunk does. That gives false if its reader has gone.
  using Writer = std::function<bool(const TextChunk&, const TextReport&)>;
  void run(const std::function<std::pair<TextReport, Writer>(const TextRequest&)>& work);
  // Sums up on stderr. Throws an Error if a line was bad.
  void finish() const;

 private:
  TextChunk next_chunk(int64_t most);
  void report_bad_line(int64_t line, const std::string& fault);

  const Options& options_;
  std::optional<std::string> query_;
  InputLines lines_;
  int64_t count_ = 0;
  int64_t taken_ = 0;
  std::optional<LoadedModel> model_;
  TaskRunner* encoder_ = nullptr;
  int64_t bad_ = 0;
  int64_t tokens_ = 0;
  int64_t truncated_ = 0;
  double seconds_ = 0;
};

}  // namespace tinyfuse::cli
