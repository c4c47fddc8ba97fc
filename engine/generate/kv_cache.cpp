// Implements the KV cache's policy: when to share, evict and grow, and what a sequence keeps.
#include "engine/generate/kv_cache.h"

#include <algorithm>
#include <utility>

#include "runtime/cuda/device.h"
#include "support/error.h"

namespace tinyfuse {
namespace {

using step::kPageTokens;

constexpr int64_t kLeastPages = 16;
// With no limit from the user, unused pages are worth this much memory, and this much bookkeeping.
constexpr int64_t kRetainedBytes = 128 << 20;
constexpr int64_t kMostRetainedPages = 1024;

int64_t pages_in(int64_t bytes, const LanguageModel& language) {
  return bytes / std::max<int64_t>(language.page_bytes, 1);
}

}  // namespace

PagePool::Key CachedText::key_of(int64_t page) const {
  PagePool::Key key{page > 0 ? pages[page - 1] : PagePool::kNoParent, {}, writer};
  std::copy_n(tokens.begin() + page * kPageTokens, kPageTokens, key.tokens.begin());
  return key;
}

KvCache::KvCache(Instance& model, std::optional<int64_t> most_bytes)
    : model_(model), language_(model.language_model()) {
  const bool has_limit = most_bytes && language_.page_bytes > 0;
  allowed_pages_ = language_.has_cache() ? language_.max_pages : INT32_MAX;
  if (has_limit) allowed_pages_ = std::min(allowed_pages_, pages_in(*most_bytes, language_));
  most_pages_ = allowed_pages_;
  retained_pages_ = has_limit ? allowed_pages_
                              : std::min(pages_in(kRetainedBytes, language_), kMostRetainedPages);
}

void KvCache::share(CachedText& text, int64_t limit) {
  while (text.cached == text.capacity() && text.published == std::ssize(text.pages) &&
         text.cached + kPageTokens <= limit) {
    const std::optional<int32_t> page = pool_.share(text.key_of(text.published));
    if (!page) return;
    text.pages.push_back(*page);
    text.cached += kPageTokens;
    ++text.published;
  }
}

void KvCache::publish(CachedText& text, int64_t limit) {
  if (!language_.has_cache()) return;
  for (; text.published < std::min(text.cached, limit) / kPageTokens; ++text.published)
    pool_.publish(text.pages[text.published], text.key_of(text.published));
}

bool KvCache::has_room(int64_t pages) {
  while (pool_.available() + most_pages_ - pool_.size() < pages) {
    if (!drop_oldest_kept()) return false;
  }
  return true;
}

// A growth copies the pool, and steps must then be bound again, so each adds half or more.
bool KvCache::make_room(int64_t pages) {
  const int64_t size = pool_.size();
  const int64_t lacking = pages - pool_.available();
  const int64_t most = lacking > 0 ? most_pages_ : std::min(retained_pages_, most_pages_);
  if (pool_.free() < pages && size < most) {
    int64_t wanted = std::min(std::max({size + lacking, size + size / 2, kLeastPages}), most);
    const int64_t affordable =
        size + std::max<int64_t>(pages_in(model_.spare_bytes(), language_), 0);
    if (affordable < wanted) most_pages_ = wanted = affordable;
    try {
      if (wanted > size) grow(wanted);
    } catch (const OutOfMemory&) {
      most_pages_ = size;
    }
  }
  while (pool_.available() < pages) {
    if (!drop_oldest_kept()) return false;
  }
  return true;
}

void KvCache::grow(int64_t pages) {
  model_.grow_cache(pages);
  pool_.grow(pages);
  most_pages_ = std::max(most_pages_, pages);
}

bool KvCache::reserve(CachedText& text, int64_t tokens) {
  if (text.capacity() >= tokens) return true;
  if (!make_room(pages_for(tokens) - std::ssize(text.pages))) return false;
  while (text.capacity() < tokens) {
    text.pages.push_back(pool_.take());
    if (spoilt_.erase(text.pages.back()) > 0) model_.clear_page(text.pages.back());
  }
  return true;
}

void KvCache::require_room(int64_t tokens) const {
  const int64_t needed = pages_for(tokens);
  if (needed <= allowed_pages_) return;
  const auto megabytes = [&](int64_t pages) {
    return static_cast<double>(pages * language_.page_bytes) / 1e6;
  };
  fail(
      "a text of {} tokens needs {:.3g} MB of the KV cache, in pages of {:.3g} MB, and {} of those "
      "fit. Raise [[cache_memory]].",
      tokens, megabytes(needed), megabytes(1), allowed_pages_);
}

void KvCache::insist(CachedText& text, int64_t tokens) {
  if (reserve(text, tokens)) return;
  require_room(tokens);
  const int64_t needed = pages_for(tokens);
  if (needed > pool_.size()) grow(needed);
  if (!reserve(text, tokens)) internal_error("pages of the KV cache have been lost");
}

void KvCache::cut(CachedText& text, int64_t pages) {
  if (pages >= std::ssize(text.pages)) return;
  pool_.release(std::span(text.pages).subspan(pages));
  text.pages.resize(pages);
  text.published = std::min(text.published, pages);
  text.cached = std::min(text.cached, text.capacity());
}

void KvCache::release(CachedText& text) { cut(text, 0); }

void KvCache::release_spoilt(CachedText& text) {
  spoilt_.insert(text.pages.begin(), text.pages.end());
  release(text);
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
  const int64_t whole = common / kPageTokens;
  text.pages.assign(old.pages.begin(), old.pages.begin() + whole);
  text.published = whole;
  text.cached = whole * kPageTokens;
  share(text, limit);

  // The page in which the texts part can be written over, unless that would cost others much.
  const bool is_worth_it = common > text.cached && (whole >= old.published ||
                                                    std::ssize(old.tokens) - common < kPageTokens);
  cut(old, whole + 1);
  if (is_worth_it && pool_.reclaim(old.pages.back())) {
    text.pages.push_back(old.pages.back());
    text.cached = common;
  } else {
    cut(old, whole);
  }
}

void KvCache::forget(int64_t sequence, bool erases) {
  std::erase_if(kept_, [&](std::pair<int64_t, CachedText>& kept) {
    if (kept.first != sequence) return false;
    for (CachedText& text = kept.second; !text.pages.empty();
         cut(text, std::ssize(text.pages) - 1)) {
      if (erases) pool_.reclaim(text.pages.back());
    }
    return true;
  });
}

bool KvCache::drop_oldest_kept() {
  if (kept_.empty()) return false;
  forget(kept_.front().first, false);
  return true;
}

}  // namespace tinyfuse
