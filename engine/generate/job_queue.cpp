// Implements the replicas' job queue. One lock is enough, since each takes it only once a step.
#include "engine/generate/job_queue.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <utility>

namespace tinyfuse {

std::optional<std::vector<Job>> JobQueue::take(size_t wanted) {
  std::unique_lock<std::mutex> lock(mutex_);
  changed_.wait(lock, [&] { return is_cancelled_ || has_ended_ || waiting_.size() >= wanted; });
  if (is_cancelled_) return std::nullopt;
  // The last jobs are shared out, or one replica would take all of a short file.
  const size_t count =
      has_ended_ ? std::min(wanted, (waiting_.size() + replicas_ - 1) / replicas_) : wanted;
  const auto end = waiting_.begin() + static_cast<ptrdiff_t>(count);
  std::vector<Job> jobs(std::make_move_iterator(waiting_.begin()), std::make_move_iterator(end));
  waiting_.erase(waiting_.begin(), end);
  if (count > 0) changed_.notify_all();
  return jobs;
}

void JobQueue::hand_back(std::vector<FinishedJob> jobs) {
  if (jobs.empty()) return;
  const std::lock_guard<std::mutex> lock(mutex_);
  std::move(jobs.begin(), jobs.end(), std::back_inserter(finished_));
  changed_.notify_all();
}

void JobQueue::hand_over(const std::function<void()>& work) {
  std::unique_lock<std::mutex> lock(mutex_);
  if (is_cancelled_) return;
  std::future<void> done = handed_over_.emplace_back(work).get_future();
  changed_.notify_all();
  lock.unlock();
  done.get();
}

void JobQueue::leave(const std::exception_ptr& failure) {
  const std::lock_guard<std::mutex> lock(mutex_);
  --working_;
  if (failure && !failure_) failure_ = failure;
  if (failure) is_cancelled_ = true;
  changed_.notify_all();
}

JobQueue::News JobQueue::await_news(size_t enough) {
  std::unique_lock<std::mutex> lock(mutex_);
  const auto wants_jobs = [&] { return !is_cancelled_ && !has_ended_ && waiting_.size() < enough; };
  changed_.wait_for(lock, std::chrono::milliseconds(100), [&] {
    return !finished_.empty() || !handed_over_.empty() || wants_jobs() || working_ == 0;
  });
  News news{std::exchange(finished_, {}), wants_jobs(), working_ == 0, failure_};
  std::vector<std::packaged_task<void()>> tasks = std::exchange(handed_over_, {});
  lock.unlock();
  for (std::packaged_task<void()>& task : tasks) task();
  return news;
}

void JobQueue::add(std::vector<Job> jobs) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (jobs.empty()) has_ended_ = true;
  std::move(jobs.begin(), jobs.end(), std::back_inserter(waiting_));
  changed_.notify_all();
}

void JobQueue::cancel() {
  const std::lock_guard<std::mutex> lock(mutex_);
  is_cancelled_ = true;
  handed_over_.clear();  // which fails those who wait for it
  changed_.notify_all();
}

}  // namespace tinyfuse
