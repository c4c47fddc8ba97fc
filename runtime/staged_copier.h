// Streams bytes to a GPU or back through a few pinned buffers, which threads fill or empty while
// others are copied.
#pragma once

#include <array>
#include <functional>
#include <mutex>
#include <optional>
#include <span>

#include "runtime/cuda/device.h"

namespace tinyfuse {

// Bytes in a file or in memory. Several threads may read parts of them at once.
struct WeightBytes {
  size_t size = 0;
  std::function<void(size_t offset, std::span<std::byte> to)> read;
};

// Safe to use from several threads at once.
class StagedCopier {
 public:
  static constexpr size_t kBuffers = 16;

  // No buffer is larger than the `largest` upload needs.
  StagedCopier(Device device, size_t largest);

  // Returns once the bytes have arrived. Each read starts on a multiple of kBufferAlignment.
  void upload(cuda::Address to, const WeightBytes& from, size_t threads = kBuffers);
  // Of memory that no kernel still writes. The threads also share the cost of touching new pages.
  void download(std::span<std::byte> to, cuda::Address from);

 private:
  struct Staging {
    std::mutex mutex;
    std::optional<SharedWords> memory;  // made on first use
    std::optional<Stream> stream;
  };

  using ChunkCopy = std::function<void(size_t offset, std::span<std::byte> pinned, const Stream&)>;
  void in_chunks(cuda::Address start, size_t size, size_t threads, const ChunkCopy& copy);

  Device device_;
  size_t buffer_bytes_;
  std::array<Staging, kBuffers> staging_;
};

}  // namespace tinyfuse
