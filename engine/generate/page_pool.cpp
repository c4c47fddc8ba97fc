// Implements the pool of pages. Keys are compared whole, so no collision can mix two texts.
#include "engine/generate/page_pool.h"

#include <utility>

#include "support/error.h"

namespace tinyfuse {

void PagePool::grow(int64_t size) {
  for (int64_t page = size - 1; page >= this->size(); --page)
    free_.push_back(static_cast<PageId>(page));
  pages_.resize(size);
}

PagePool::PageId PagePool::take() {
  if (available() == 0) internal_error("the cache has no page to give");
  const bool evicts = free_.empty();
  const PageId page = evicts ? unused_.front() : free_.back();
  evicts ? unused_.pop_front() : free_.pop_back();
  pages_[page].holders = 1;
  reclaim(page);
  return page;
}

std::optional<PagePool::PageId> PagePool::find(const Key& key) const {
  Key least = key;
  if (key.writer == 0) least.writer = INT64_MIN;
  const auto found = index_.lower_bound({least, 0});
  if (found == index_.end()) return std::nullopt;
  if (key.writer == 0) least.writer = found->first.writer;
  return found->first == least ? std::optional(found->second) : std::nullopt;
}

void PagePool::hold(PageId page) {
  if (pages_[page].holders++ == 0) unused_.erase(pages_[page].place);
}

void PagePool::release(PageId id) {
  Page& page = pages_[id];
  if (page.holders < 1) internal_error("page {} is let go more often than it was held", id);
  if (--page.holders > 0) return;
  if (page.entry) page.place = unused_.insert(unused_.end(), id);
  if (!page.entry) free_.push_back(id);
}

void PagePool::publish(PageId page, const Key& key) {
  const auto twin = index_.lower_bound({key, 0});
  const bool is_new = twin == index_.end() || twin->first != key;
  pages_[page].prefix = is_new ? ++prefixes_ : prefix_through(twin->second);
  pages_[page].entry = index_.emplace(key, page).first;
}

bool PagePool::reclaim(PageId page) {
  if (pages_[page].holders != 1) return false;
  if (const auto entry = std::exchange(pages_[page].entry, std::nullopt)) index_.erase(*entry);
  return true;
}

}  // namespace tinyfuse
