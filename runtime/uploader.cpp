// Uploads in chunks. A thread takes a buffer, fills it, and waits for its copy on a stream of its
// own, so no buffer is refilled while the GPU reads it.
#include "runtime/uploader.h"

#include <algorithm>
#include <bit>
#include <thread>

#include "support/parallel.h"

namespace tinyfuse {

// A larger chunk would fall out of a core's cache between its read and its check.
Uploader::Uploader(Device device, size_t largest)
    : device_(std::move(device)),
      buffer_bytes_(std::bit_ceil(std::clamp<size_t>(largest, kBufferAlignment, 2 << 20))) {}

void Uploader::upload(cuda::Address to, const WeightBytes& from, size_t threads) {
  const auto upload_chunk = [&](size_t chunk) {
    // The first idle buffer, so that few threads make few.
    auto* own = std::ranges::find_if(staging_, [](Staging& each) { return each.mutex.try_lock(); });
    if (own == staging_.end())
      (own = &staging_[(to / buffer_bytes_ + chunk) % kBuffers])->mutex.lock();
    const std::scoped_lock lock(std::adopt_lock, own->mutex);
    if (!own->memory) own->memory.emplace(device_, buffer_bytes_ / sizeof(int32_t));
    if (!own->stream) own->stream.emplace(device_);
    const size_t offset = chunk * buffer_bytes_;
    const std::span bytes(own->memory->data(), std::min(buffer_bytes_, from.size - offset));
    from.read(offset, bytes);
    own->stream->upload(to + offset, bytes.data(), bytes.size());
    own->stream->synchronize();
  };
  parallel_for((from.size + buffer_bytes_ - 1) / buffer_bytes_, upload_chunk,
               std::min<size_t>(threads, std::thread::hardware_concurrency()));
}

}  // namespace tinyfuse
