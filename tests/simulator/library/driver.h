// What the two halves of the stand-in for libcuda share: statuses, the lock and streams.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/format.h"

#define EXPORT [[gnu::visibility("default")]]

namespace simulator {

inline constexpr int kDefaultSharedLimit = 48 * 1024;
inline constexpr int kHighestSharedLimit = 227 * 1024;

// The driver's own numbers.
enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kLaunchFailed = 719,
  kCooperativeLaunchTooLarge = 720,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kUnknown = 999,
};

struct Refusal : std::runtime_error {
  Refusal(Status status, const std::string& why) : std::runtime_error(why), status(status) {}
  Status status;
};

template <class... Arguments>
void require(bool condition, Status status, fmt::format_string<Arguments...> format,
             Arguments&&... arguments) {
  if (!condition) throw Refusal(status, fmt::format(format, std::forward<Arguments>(arguments)...));
}

using Work = std::function<void()>;

// Runs the body of a driver call under the one lock. If it throws, the reason becomes the text that
// cuGetErrorString gives this thread for the returned status.
int driver_call(const Work& body);

// The same, for a call that needs a current context.
int context_call(const Work& body);

// Refuses an object that was made in another card's context.
void check_card(int card, const char* what);

struct Stream {
  int card = 0;
  std::optional<std::vector<Work>> captured;
  std::vector<Work> pending;  // copies from pinned memory, which read it as late as they may
};

// Does the work at once, unless the stream is being captured. Null is the default stream.
void enqueue(Stream* stream, const Work& work);

}  // namespace simulator
