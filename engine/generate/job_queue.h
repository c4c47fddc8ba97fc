// Queues prompts for the replicas, and collects their completions.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/generate/completion.h"

namespace tinyfuse {

// Identifies the prompt that a completion belongs to.
struct JobLabel {
  int64_t index = 0;
  std::string id;  // the user's, as JSON; or empty
  uint32_t prompt_hash = 0;
};

struct Job {
  JobLabel label;
  std::vector<int32_t> prompt;
  FullOptions options;
  PieceCallback on_piece;
};

struct FinishedJob {
  JobLabel label;
  FullCompletion completion;
  std::string error;  // set if the sequence failed, and so has no completion
};

class JobQueue {
 public:
  explicit JobQueue(size_t replicas) : replicas_(replicas), working_(replicas) {}

  // Called by a replica. It waits for all `wanted` jobs unless the input has ended, so a lone
  // replica's batches never depend on timing. Gives nullopt if the run was cancelled.
  std::optional<std::vector<Job>> take(size_t wanted);
  void hand_back(std::vector<FinishedJob> jobs);
  // Has the thread that feeds the queue do some work, and waits for it, unless the run is
  // cancelled.
  void hand_over(const std::function<void()>& work);
  bool is_cancelled() const { return is_cancelled_; }
  // A replica's last call. A failure cancels the run.
  void leave(const std::exception_ptr& failure);

  // What the thread that feeds the queue learns from await_news.
  struct News {
    std::vector<FinishedJob> finished;
    bool wants_jobs = false;
    bool is_over = false;  // every replica has left
    std::exception_ptr failure;
  };
  // Waits a tenth of a second at most. Jobs are wanted while fewer than `enough` wait. It does
  // the work that was handed over.
  News await_news(size_t enough);
  void add(std::vector<Job> jobs);  // an empty list ends the input
  void cancel();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> waiting_;
  std::vector<FinishedJob> finished_;
  std::vector<std::packaged_task<void()>> handed_over_;
  size_t replicas_;
  size_t working_;
  bool has_ended_ = false;
  std::atomic<bool> is_cancelled_ = false;
  std::exception_ptr failure_;
};

}  // namespace tinyfuse
