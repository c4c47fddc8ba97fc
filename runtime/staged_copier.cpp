// Copies in chunks. A thread takes a buffer, fills it, and waits for its copy on a stream of its
// own, so no buffer is refilled while the GPU reads it.
#include "runtime/staged_copier.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "support/parallel.h"

namespace tinyfuse {

// A larger chunk would fall out of a core's cache between its read and its check.
StagedCopier::StagedCopier(Device device, size_t largest)
    : device_(std::move(device)),
      buffer_bytes_(std::bit_ceil(std::clamp<size_t>(largest, kBufferAlignment, 2 << 20))) {}

void StagedCopier::in_chunks(cuda::Address start, size_t size, size_t threads,
                             const ChunkCopy& copy) {
  const auto copy_chunk = [&](size_t chunk) {
    // The first idle buffer, so that few threads make few.
    auto* own = std::ranges::find_if(staging_, [](Staging& each) { return each.mutex.try_lock(); });
    if (own == staging_.end())
      (own = &staging_[(start / buffer_bytes_ + chunk) % kBuffers])->mutex.lock();
    const std::scoped_lock lock(std::adopt_lock, own->mutex);
    if (!own->memory) own->memory.emplace(device_, buffer_bytes_ / sizeof(int32_t));
    if (!own->stream) own->stream.emplace(device_);
    const size_t offset = chunk * buffer_bytes_;
    copy(offset, {own->memory->data(), std::min(buffer_bytes_, size - offset)}, *own->stream);
  };
  parallel_for((size + buffer_bytes_ - 1) / buffer_bytes_, copy_chunk,
               std::min<size_t>(threads, std::thread::hardware_concurrency()));
}

void StagedCopier::upload(cuda::Address to, const WeightBytes& from, size_t threads) {
  in_chunks(to, from.size, threads,
            [&](size_t offset, std::span<std::byte> pinned, const Stream& stream) {
              from.read(offset, pinned);
              stream.upload(to + offset, pinned.data(), pinned.size());
              stream.synchronize();
            });
}

void StagedCopier::download(std::span<std::byte> to, cuda::Address from) {
  in_chunks(from, to.size(), kBuffers,
            [&](size_t offset, std::span<std::byte> pinned, const Stream& stream) {
              stream.download(pinned.data(), from + offset, pinned.size());
              stream.synchronize();
              std::ranges::copy(pinned, to.subspan(offset).begin());
            });
}

}  // namespace tinyfuse
