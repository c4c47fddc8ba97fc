// Runs a server's requests on one replica's scheduler, from one thread that needs no Python.
//
// Each request's text collects in a chunk until the event loop takes it. So the device never waits
// for the loop, and a loop that is behind gets longer chunks instead of more.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "engine/model/loaded_model.h"

namespace tinyfuse::python {

// What a request has made since its last chunk. The last has a stop reason or an error.
struct Chunk {
  std::string text;
  std::vector<Token> tokens;
  std::vector<std::vector<Token>> likeliest;
  int64_t reused_tokens = 0;
  int64_t guessed_tokens = 0;  // by the whole request so far
  int64_t kept_guesses = 0;
  std::optional<StopReason> stop_reason;
  std::string error;
  bool has_failed = false;  // with its whole step, so that the error is not the request's fault
};

class Streams {
 public:
  Streams(LoadedModel& model, SharedScheduler& scheduler);
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams();

  void close();  // cancels what is left, and waits for the thread

  // Throws an Error for a bad request. The caller gives each a number of its own.
  void add(int64_t number, std::vector<int32_t> prompt, const FullOptions& options, int64_t tenant);
  void cancel(int64_t number);  // one more chunk may still come

  // An eventfd. It becomes readable for a request's first and last chunks, and for any other only
  // if the latest `take` gave nothing. So a loop that got some must come back by itself.
  int alarm() const { return alarm_; }
  std::map<int64_t, Chunk> take();

  struct Load {
    int64_t waiting = 0;  // requests that hold no pages
    int64_t pages = 0;
    int64_t free_pages = 0;  // which no request holds
  };
  Load load();

 private:
  struct Stream {
    int64_t number;
    Generation generation;
    Request request;
    size_t text_sent = 0;
    size_t tokens_sent = 0;
  };

  void drive();
  void deliver(const std::vector<Update>& updates, SharedScheduler::Caller& caller);
  bool publish(Stream& stream, const Update* update);
  void ring();

  LoadedModel& model_;
  SharedScheduler& scheduler_;
  std::map<int64_t, Stream> running_;  // by the scheduler's ids. Only the thread touches it.
  int alarm_;

  // A request's grammar needs the GIL to go, so none is destroyed under this lock.
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::list<Stream> arrived_;
  std::set<int64_t> cancelled_;
  std::map<int64_t, Chunk> chunks_;
  Load load_;
  bool is_awaited_ = true;
  bool is_urgent_ = false;
  bool is_closed_ = false;
  std::thread thread_;
};

}  // namespace tinyfuse::python
