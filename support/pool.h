// Lends each thread an object of its own, and makes another only when all are in use.
#pragma once

#include <mutex>
#include <optional>
#include <vector>

namespace tinyfuse {

template <class Item>
class Pool {
 public:
  template <class Make, class Use>
  auto lend(Make make, Use use) {
    std::unique_lock<std::mutex> lock(mutex_);
    std::optional<Item> item;
    if (!idle_.empty()) {
      item.emplace(std::move(idle_.back()));
      idle_.pop_back();
    }
    lock.unlock();
    if (!item) item.emplace(make());
    const auto put_back = [&] {
      lock.lock();
      idle_.push_back(std::move(*item));
    };
    std::optional<decltype(use(*item))> result;
    try {
      result.emplace(use(*item));
    } catch (...) {
      put_back();
      throw;
    }
    put_back();
    return std::move(*result);
  }

 private:
  std::mutex mutex_;
  std::vector<Item> idle_;
};

}  // namespace tinyfuse
