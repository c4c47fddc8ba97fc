// Implements the KV cache's policy: when to share, evict and grow, and what a sequence keeps.
//
// A text that needs a page takes the first of these that there is: a free one; growth, while the
// pool is small; the least recently used that no text holds; growth up to the limit; and the pages
// of an idle sequence. Failing all, the scheduler pauses the newest request.
#include "engine/generate/kv_cache.h"

#include <algorithm>
#include <utility>

#include "runtime/cuda/device.h"
#include "support/error.h"
#include "support/phrases.h"

namespace tinyfuse {
namespace {

using step::kNoPage;
using step::kPageTokens;

constexpr int64_t kLeastPages = 16;
// With no limit from the user, unused pages are worth this much memory, and this much bookkeeping.
constexpr int64_t kRetainedBytes = 128 << 20;
constexpr int64_t kMostRetainedPages = 1024;

int64_t pages_in(int64_t bytes, int64_t page_bytes) {
  return page_bytes > 0 ? bytes / page_bytes : INT32_MAX;
}

}  // namespace

PagePool::Key CachedText::next_key() const {
  PagePool::Key key{prefixes.empty() ? -tenant : prefixes.back(), {}, writer};
  std::copy_n(tokens.begin() + published() * kPageTokens, kPageTokens, key.tokens.begin());
  return key;
}

KvCache::KvCache(Instance& model, std::optional<int64_t> most_bytes)
    : model_(model),
      language_(model.language_model()),
      span_(language_.window > 0 ? pages_for(language_.window - 1) + 1 : 0) {
  window_.page_bytes = language_.window_page_bytes;
  whole_.page_bytes = language_.page_bytes - window_.page_bytes;
  const auto limit = [&](Pool& pool, int64_t pages) {
    pool.allowed = language_.has_cache() ? language_.max_pages : INT32_MAX;
    if (most_bytes) pool.allowed = std::min(pool.allowed, pages);
    pool.retained = most_bytes ? pool.allowed : std::min(pages, kMostRetainedPages);
  };
  const PoolPages pages = divide(most_bytes.value_or(kRetainedBytes));
  limit(whole_, pages.whole);
  limit(window_, pages.window);
  // If every layer has a window, these pages take no memory, and serve only to find prefixes.
  if (whole_.page_bytes == 0) whole_.retained = kMostRetainedPages + window_.retained;
  renew_limit();
}

// Short texts need as many pages of one pool as of the other, but long ones only a window of the
// second. So the first gets up to half of the memory, as long as one window fits in the rest.
PoolPages KvCache::divide(int64_t bytes) const {
  const int64_t contexts = language_.max_batch * pages_for(language_.capacity);
  const int64_t first = std::min(pages_in(bytes / 2, whole_.page_bytes), contexts);
  const int64_t rest = pages_in(bytes - first * whole_.page_bytes, window_.page_bytes);
  const int64_t window =
      span_ > 0 ? std::min(pages_in(bytes, language_.page_bytes), std::max(span_, rest)) : 0;
  return {pages_in(bytes - window * window_.page_bytes, whole_.page_bytes), window};
}

void KvCache::preallocate(int64_t bytes) {
  if (!language_.has_cache()) return;
  const PoolPages pages = divide(std::min(bytes, model_.spare_bytes()));
  const int64_t contexts = language_.max_batch * pages_for(language_.capacity);
  grow(whole_, std::min({pages.whole, whole_.allowed, contexts}));
  grow(window_, std::min({pages.window, window_.allowed, contexts}));
}

void KvCache::renew_limit() {
  for (Pool* pool : {&whole_, &window_}) pool->most = pool->allowed;
}

// Of any query in this page.
int64_t KvCache::first_in_window(int64_t page) const {
  return std::max<int64_t>(page + 1 - span_, 0);
}

void KvCache::share(CachedText& text, int64_t limit) {
  if (text.cached != text.capacity() || text.published() != std::ssize(text.pages)) return;
  for (; text.cached + kPageTokens <= limit; text.cached += kPageTokens) {
    const std::optional<int32_t> page = whole_.find(text.next_key());
    if (!page) break;
    whole_.hold(*page);
    text.pages.push_back(*page);
    text.prefixes.push_back(whole_.prefix_through(*page));
    text.window_pages.push_back(kNoPage);
  }
  if (span_ > 0) regain_window(text);
}

// Cuts a text of published pages back to the last one after which a whole window is still there.
void KvCache::regain_window(CachedText& text) {
  const auto find = [&](int64_t page) { return window_.find({text.prefixes[page]}); };
  int64_t end = text.published();
  for (int64_t page = end - 1; page >= first_in_window(end); --page) {
    if (text.window_pages[page] == kNoPage && !find(page)) end = page;
  }
  cut(text, end);
  for (int64_t page = first_in_window(end); page < end; ++page) {
    int32_t& held = text.window_pages[page];
    if (held == kNoPage) window_.hold(held = find(page).value());
  }
  text.slid = 0;
  slide(text);
}

void KvCache::slide(CachedText& text) {
  for (; span_ > 0 && text.slid < first_in_window(text.cached / kPageTokens); ++text.slid) {
    const int32_t page = std::exchange(text.window_pages[text.slid], kNoPage);
    if (page != kNoPage) window_.release(page);
  }
}

void KvCache::publish(CachedText& text, int64_t limit) {
  if (!language_.has_cache()) return;
  for (int64_t i = text.published(); i < std::min(text.cached, limit) / kPageTokens; ++i) {
    whole_.publish(text.pages[i], text.next_key());
    text.prefixes.push_back(whole_.prefix_through(text.pages[i]));
    if (span_ > 0) window_.publish(text.window_pages[i], {text.prefixes[i]});
  }
  slide(text);
}

void KvCache::count_lacking(const CachedText& text, int64_t tokens, PoolPages& total) const {
  const int64_t held = std::ssize(text.pages);
  total.whole += std::max<int64_t>(pages_for(tokens) - held, 0);
  total.window += std::max<int64_t>(std::min(pages_for(tokens), span_) - (held - text.slid), 0);
}

bool KvCache::has_room(PoolPages pages) {
  while (whole_.room() < pages.whole || window_.room() < pages.window) {
    if (!drop_oldest_kept()) return false;
  }
  return true;
}

int64_t KvCache::reach(const CachedText& text, int64_t tokens) {
  if (span_ == 0 || has_room({0, pages_for(tokens) - std::ssize(text.pages)})) return tokens;
  return text.capacity() + window_.room() * kPageTokens;
}

// A growth copies the pool, and steps must then be bound again, so each adds half or more.
bool KvCache::make_room(Pool& pool, int64_t pages) {
  const int64_t size = pool.size();
  const int64_t lacking = pages - pool.available();
  const int64_t most = lacking > 0 ? pool.most : std::min(pool.retained, pool.most);
  if (pool.free() < pages && size < most) {
    int64_t wanted = std::min(std::max({size + lacking, size + size / 2, kLeastPages}), most);
    const int64_t affordable =
        size + std::max<int64_t>(pages_in(model_.spare_bytes(), pool.page_bytes), 0);
    if (affordable < wanted) pool.most = wanted = affordable;
    try {
      grow(pool, wanted);
    } catch (const OutOfMemory&) {
      pool.most = size;
    }
  }
  while (pool.available() < pages) {
    if (!drop_oldest_kept()) return false;
  }
  return true;
}

void KvCache::grow(Pool& pool, int64_t pages) {
  if (pages <= pool.size()) return;
  model_.grow_cache(&pool == &window_ ? PoolPages{whole_.size(), pages}
                                      : PoolPages{pages, window_.size()});
  pool.grow(pages);
  pool.most = std::max(pool.most, pages);
}

int32_t KvCache::take(Pool& pool) {
  const int32_t page = pool.take();
  if (pool.spoilt.erase(page) > 0) model_.clear_page(page, &pool == &window_);
  return page;
}

bool KvCache::reserve(CachedText& text, int64_t tokens) {
  const int64_t pages = pages_for(tokens) - std::ssize(text.pages);
  if (pages <= 0) return true;
  if (!make_room(whole_, pages) || (span_ > 0 && !make_room(window_, pages))) return false;
  while (text.capacity() < tokens) {
    text.pages.push_back(take(whole_));
    text.window_pages.push_back(span_ > 0 ? take(window_) : kNoPage);
  }
  return true;
}

void KvCache::require_room(int64_t tokens) const {
  for (const Pool* pool : {&whole_, &window_}) {
    const int64_t needed = std::min(pages_for(tokens), pool == &window_ ? span_ : INT64_MAX);
    if (needed <= pool->allowed) continue;
    const double megabytes = static_cast<double>(pool->page_bytes) / 1e6;
    fail(
        "a text of {} needs {:.3g} MB of the KV cache{}, in pages of {:.3g} MB, and {} of "
        "those fit. Raise [[cache_memory]].",
        counted(tokens, "token"), static_cast<double>(needed) * megabytes,
        span_ == 0         ? ""
        : pool == &window_ ? " for its sliding window"
                           : " besides its sliding window",
        megabytes, pool->allowed);
  }
}

void KvCache::insist(CachedText& text, int64_t tokens) {
  if (reserve(text, tokens)) return;
  require_room(tokens);
  grow(whole_, pages_for(tokens));
  if (span_ > 0) grow(window_, pages_for(tokens) - text.slid);
  if (!reserve(text, tokens)) internal_error("pages of the KV cache have been lost");
}

// The last pages are let go first, and so are evicted before the prefix that they need.
void KvCache::cut(CachedText& text, int64_t pages) {
  for (; std::ssize(text.pages) > pages; text.pages.pop_back(), text.window_pages.pop_back()) {
    whole_.release(text.pages.back());
    if (text.window_pages.back() != kNoPage) window_.release(text.window_pages.back());
  }
  text.prefixes.resize(std::min(text.published(), pages));
  text.slid = std::min(text.slid, pages);
  text.cached = std::min(text.cached, text.capacity());
}

void KvCache::mark_spoilt(const CachedText& text) {
  whole_.spoilt.insert(text.pages.begin(), text.pages.end());
  window_.spoilt.insert(text.window_pages.begin(), text.window_pages.end());
}

void KvCache::keep(int64_t sequence, CachedText& text) {
  cut(text, language_.has_cache() ? pages_for(text.cached) : 0);
  text.tokens.resize(text.cached);
  forget(sequence, false);
  if (text.cached > 0) kept_.emplace_back(sequence, std::exchange(text, {}));
}

void KvCache::resume(int64_t sequence, CachedText& text, int64_t limit) {
  const auto found = std::ranges::find(kept_, sequence, &decltype(kept_)::value_type::first);
  if (found == kept_.end()) return share(text, limit);
  CachedText old = std::move(found->second);
  kept_.erase(found);
  const int64_t common =
      std::ranges::mismatch(old.tokens, std::span(text.tokens).first(limit)).in1 -
      old.tokens.begin();
  const int64_t full = std::min(common / kPageTokens, old.published());
  text.pages.assign(old.pages.begin(), old.pages.begin() + full);
  text.prefixes.assign(old.prefixes.begin(), old.prefixes.begin() + full);
  text.window_pages.assign(old.window_pages.begin(), old.window_pages.begin() + full);
  text.cached = full * kPageTokens;
  share(text, limit);

  // The page in which the texts part can be written over, unless that would cost others much.
  const int64_t gain = text.published() == full ? common - text.cached : 0;
  const bool is_worth_it =
      gain > 0 && gain < kPageTokens && old.slid <= full &&
      (full == old.published() || std::ssize(old.tokens) - common < kPageTokens);
  cut(old, full + 1);
  if (is_worth_it && (span_ == 0 || window_.reclaim(old.window_pages[full])) &&
      whole_.reclaim(old.pages[full])) {
    text.pages.push_back(old.pages[full]);
    text.window_pages.push_back(old.window_pages[full]);
    text.cached = common;
  } else {
    cut(old, full);
  }
}

void KvCache::forget(int64_t sequence, bool erases) {
  std::erase_if(kept_, [&](std::pair<int64_t, CachedText>& kept) {
    if (kept.first != sequence) return false;
    for (const int32_t page : kept.second.pages) {
      if (erases) whole_.reclaim(page);
    }
    release(kept.second);
    return true;
  });
}

bool KvCache::drop_oldest_kept() {
  if (kept_.empty()) return false;
  forget(kept_.front().first, false);
  return true;
}

}  // namespace tinyfuse
