// Keeps account of a pool of the KV cache's pages: who holds them, and which can be shared.
//
// A full page is published under its tokens and the number of the prefix before them. That gives
// the longer prefix a number in turn, so any sequence that starts the same way can find the pages
// one by one. A published page that nobody holds stays until its memory is needed. The least
// recently used goes first.
#pragma once

#include <array>
#include <list>
#include <optional>
#include <set>
#include <vector>

#include "ir/plan/step.h"

namespace tinyfuse {

class PagePool {
 public:
  using PageId = int32_t;

  struct Key {
    int64_t prefix = 0;  // an empty one is 0 or less, and no two prefixes ever share a number
    std::array<int32_t, step::kPageTokens> tokens = {};
    // Names the program that wrote it, for a reader that needs that program's bits. 0 is any.
    int64_t writer = 0;

    auto operator<=>(const Key&) const = default;
  };

  int64_t size() const { return std::ssize(pages_); }
  int64_t free() const { return std::ssize(free_); }
  int64_t available() const { return free() + std::ssize(unused_); }  // free, or held by nobody
  void grow(int64_t size);

  // Gives an available page to write, which its taker holds.
  PageId take();
  std::optional<PageId> find(const Key& key) const;  // a published page
  void hold(PageId page);
  void release(PageId page);
  // By a holder of the page. Several pages may have one key, and then they have one number.
  void publish(PageId page, const Key& key);
  int64_t prefix_through(PageId page) const { return pages_[page].prefix; }  // a published one
  // Lets a page's only holder write it again.
  bool reclaim(PageId page);

 private:
  using Index = std::set<std::pair<Key, PageId>>;

  struct Page {
    int holders = 0;
    std::optional<Index::iterator> entry;  // if it is published
    int64_t prefix = 0;
    std::list<PageId>::iterator place;  // among the unused, if it is one
  };

  std::vector<Page> pages_;
  std::vector<PageId> free_;
  std::list<PageId> unused_;  // the oldest first
  Index index_;
  int64_t prefixes_ = 0;
};

}  // namespace tinyfuse
