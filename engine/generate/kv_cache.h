// Gives texts their pages of an instance's KV cache: shared where a prefix allows, and else new.
//
// Layers with a sliding window have a second pool. A text holds its pages there only while they are
// in the window, and publishes each under the number of the prefix that it ends.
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
  std::vector<int64_t> prefixes;      // that its first pages, the published ones, end
  std::vector<int32_t> window_pages;  // one for each of `pages`, or step::kNoPage
  int64_t slid = 0;                   // of those, the first so many have left the window
  int64_t writer = 0;                 // as PagePool::Key has it
  int64_t tenant = 0;                 // as Request has it

  int64_t capacity() const { return std::ssize(pages) * step::kPageTokens; }
  int64_t published() const { return std::ssize(prefixes); }
  PagePool::Key next_key() const;  // of the first page that is not published
};

class KvCache {
 public:
  // The pools grow as they must, up to `most_bytes` or else as the device allows.
  KvCache(Instance& model, std::optional<int64_t> most_bytes);

  const PagePool& pool() const { return whole_; }
  const PagePool& window_pool() const { return window_; }

  // Takes on the published pages that continue a text, as far as its first `limit` tokens.
  void share(CachedText& text, int64_t limit);
  // Publishes the pages that its first `limit` tokens have filled, and slides its window.
  void publish(CachedText& text, int64_t limit);
  // Adds the pages that a text lacks to reach so many tokens, in the smallest steps.
  void count_lacking(const CachedText& text, int64_t tokens, PoolPages& total) const;
  // Whether so many more pages could be had, as far as is known.
  bool has_room(PoolPages pages);
  // How far towards `tokens` the window's pool lets a text get in one step.
  int64_t reach(const CachedText& text, int64_t tokens);
  // Gets pages for `tokens` in all, or else none. It evicts unused pages, grows the pools, and
  // takes those that idle sequences keep.
  bool reserve(CachedText& text, int64_t tokens);
  // Throws an Error with the numbers if such a text could never fit. Any thread may call it.
  void require_room(int64_t tokens) const;
  // As reserve, for the only text that holds any. It may take the device's last memory, or throw.
  void insist(CachedText& text, int64_t tokens);
  void release(CachedText& text) { cut(text, 0); }
  // For a text that has given NaN. Kernels read past a row's end within a page, so its pages are
  // cleared before they are written again.
  void mark_spoilt(const CachedText& text);

  // Between its requests a sequence keeps its pages, the last one too, which is not full.
  void keep(int64_t sequence, CachedText& text);
  // Starts a text from what the sequence kept, and from published pages.
  void resume(int64_t sequence, CachedText& text, int64_t limit);
  // With `erases`, the pages that nobody else holds are not even left to be shared.
  void forget(int64_t sequence, bool erases);

  // Grows the pools to about so many bytes now, so that no request waits for that later.
  void preallocate(int64_t bytes);
  // The device may have more to spare than when the pools last tried to grow.
  void renew_limit();

 private:
  struct Pool : PagePool {
    int64_t page_bytes = 0;
    int64_t allowed = 0;
    int64_t most = 0;      // those, or fewer if the device has been found too full
    int64_t retained = 0;  // up to which it grows rather than evict
    std::set<PageId> spoilt;

    int64_t room() const { return available() + most - size(); }
  };

  PoolPages divide(int64_t bytes) const;
  int64_t first_in_window(int64_t page) const;
  void regain_window(CachedText& text);
  void slide(CachedText& text);
  bool make_room(Pool& pool, int64_t pages);
  void grow(Pool& pool, int64_t pages);
  int32_t take(Pool& pool);
  bool drop_oldest_kept();
  void cut(CachedText& text, int64_t pages);

  Instance& model_;
  const LanguageModel& language_;
  int64_t span_;  // the pages that a window can touch, or 0 if there is none
  Pool whole_;
  Pool window_;
  std::list<std::pair<int64_t, CachedText>> kept_;  // by sequence, the oldest first
};

}  // namespace tinyfuse
