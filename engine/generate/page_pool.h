// Keeps account of the KV cache's pages: who holds them, and which can be shared.
//
// A full page is published under its tokens and its parent, the page before it. So a chain of
// pages spells a prefix, and any sequence that starts the same way can hold them too. A published
// page that nobody holds stays until its memory is needed. The least recently used goes first.
#pragma once

#include <array>
#include <list>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "ir/plan/step.h"

namespace tinyfuse {

class PagePool {
 public:
  using PageId = int32_t;
  static constexpr PageId kNoParent = -1;

  struct Key {
    PageId parent = kNoParent;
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
  // Gives a published page, and holds it.
  std::optional<PageId> share(const Key& key);
  // By a holder of the page and of its parent. Several pages may have one key.
  void publish(PageId page, const Key& key);
  // Lets a page's only holder write it again. The published pages after it are freed.
  bool reclaim(PageId page);
  // Lets go of the end of a chain. A page is never held longer than its parent.
  void release(std::span<const PageId> pages);

 private:
  using Index = std::set<std::pair<Key, PageId>>;

  struct Page {
    int holders = 0;
    std::optional<Index::iterator> entry;  // if it is published
    std::list<PageId>::iterator place;     // among the unused, if it is one
  };

  void unpublish(PageId page);

  std::vector<Page> pages_;
  std::vector<PageId> free_;
  std::list<PageId> unused_;  // the oldest first, and so each before its parent
  Index index_;
};

}  // namespace tinyfuse
