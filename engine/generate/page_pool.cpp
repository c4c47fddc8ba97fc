// Implements the pool of pages. Keys are compared whole, so no collision can mix two texts.
#include "engine/generate/page_pool.h"

#include <limits>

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
  unpublish(page);
  pages_[page].holders = 1;
  return page;
}

std::optional<PagePool::PageId> PagePool::share(const Key& key) {
  Key least = key;
  if (key.writer == 0) least.writer = std::numeric_limits<int64_t>::min();
  const auto found = index_.lower_bound({least, 0});
  if (found == index_.end()) return std::nullopt;
  const auto& [theirs, page] = *found;
  if (key.writer == 0) least.writer = theirs.writer;
  if (theirs != least) return std::nullopt;
  if (pages_[page].holders++ == 0) unused_.erase(pages_[page].place);
  return page;
}

void PagePool::publish(PageId page, const Key& key) {
  pages_[page].entry = index_.emplace(key, page).first;
}

bool PagePool::reclaim(PageId page) {
  if (pages_[page].holders != 1) return false;
  unpublish(page);
  return true;
}

void PagePool::release(std::span<const PageId> pages) {
  for (auto each = pages.rbegin(); each != pages.rend(); ++each) {
    Page& page = pages_[*each];
    if (page.holders < 1) internal_error("page {} is let go more often than it was held", *each);
    if (--page.holders > 0) continue;
    if (page.entry) page.place = unused_.insert(unused_.end(), *each);
    if (!page.entry) free_.push_back(*each);
  }
}

// The pages that come after it could no longer be found, or worse, be found after other tokens.
void PagePool::unpublish(PageId page) {
  for (std::vector<PageId> pending = {page}; !pending.empty();) {
    const PageId parent = pending.back();
    pending.pop_back();
    std::optional<Index::iterator>& entry = pages_[parent].entry;
    if (!entry) continue;
    index_.erase(*entry);
    entry.reset();
    const Key least{parent, {}, std::numeric_limits<int64_t>::min()};
    for (auto child = index_.lower_bound({least, 0});
         child != index_.end() && child->first.parent == parent; ++child) {
      const PageId after = child->second;
      if (pages_[after].holders > 0) internal_error("page {} is held without its parent", after);
      unused_.erase(pages_[after].place);
      free_.push_back(after);
      pending.push_back(after);
    }
  }
}

}  // namespace tinyfuse
