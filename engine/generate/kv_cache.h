// Gives texts their pages of an instance's KV cache: shared where a prefix allows, and else new.
#pragma once

#include <list>

#include "engine/generate/page_pool.h"
#include "engine/run/instance.h"

namespace tinyfuse {

// A text, and the pages that hold its start.
struct CachedText {
  std::vector<int32_t> tokens;
  int64_t cached = 0;  // of those, the ones whose keys and values are in the pages
  std::vector<int32_t> pages;
  int64_t published = 0;  // of those, the first so many
  int64_t writer = 0;     // as PagePool::Key has it

  int64_t capacity() const { return std::ssize(pages) * step::kPageTokens; }
  PagePool::Key key_of(int64_t page) const;
};

class KvCache {
 public:
  // The pool grows as it must, up to `most_bytes` or else as the device allows.
  KvCache(Instance& model, std::optional<int64_t> most_bytes);

  const PagePool& pool() const { return pool_; }

  // Takes on the published pages that continue a text, as far as its first `limit` tokens.
  void share(CachedText& text, int64_t limit);
  // Publishes the pages that its first `limit` tokens have filled.
  void publish(CachedText& text, int64_t limit);
  // Whether so many more pages could be had, as far as is known.
  bool has_room(int64_t pages);
  // Gets pages for `tokens` in all, or else none. It evicts unused pages, grows the pool, and takes
  // those that idle sequences keep.
  bool reserve(CachedText& text, int64_t tokens);
  // Throws an Error with the numbers if such a text could never fit. Any thread may call it.
  void require_room(int64_t tokens) const;
  // As reserve, for the only text that holds any. It may take the device's last memory, or throw.
  void insist(CachedText& text, int64_t tokens);
  void release(CachedText& text);
  // The same for a text that has given NaN. Kernels read past a row's end within a page, so its
  // pages are cleared before they are written again.
  void release_spoilt(CachedText& text);

  // Between its requests a sequence keeps its pages, the last one too, which is not full.
  void keep(int64_t sequence, CachedText& text);
  // Starts a text from what the sequence kept, and from published pages.
  void resume(int64_t sequence, CachedText& text, int64_t limit);
  // With `erases`, the pages that nobody else holds are not even left to be shared.
  void forget(int64_t sequence, bool erases);

  // The device may have more to spare than when the pool last tried to grow.
  void renew_limit() { most_pages_ = allowed_pages_; }

 private:
  bool make_room(int64_t pages);
  void grow(int64_t pages);
  bool drop_oldest_kept();
  void cut(CachedText& text, int64_t pages);

  Instance& model_;
  const LanguageModel& language_;
  PagePool pool_;
  int64_t allowed_pages_;
  int64_t most_pages_;      // those, or fewer if the device has been found too full
  int64_t retained_pages_;  // up to which the pool grows rather than evict
  std::list<std::pair<int64_t, CachedText>> kept_;  // by sequence, the oldest first
  std::set<int32_t> spoilt_;
};

}  // namespace tinyfuse
