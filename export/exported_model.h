// Declares the model behind an exported project's C functions.
#pragma once

#include <functional>
#include <string_view>

#include "runtime/forward_caller.h"
#include "runtime/stepper.h"

namespace tinyfuse {

// Tells a file from a damaged or another one. An export has no hashing library.
struct Fingerprint {
  size_t bytes = 0;
  uint64_t checksum = 0;

  // Takes the file's next bytes. Each block but the last must be a multiple of 8.
  void add(std::string_view block);
  bool operator==(const Fingerprint&) const = default;
};

struct ExportedPlan {
  const char* plan;     // as a plan folder's plan.json
  const char* offsets;  // as a bundle's weights.json
  Fingerprint weight_file;
};
extern const ExportedPlan kExportedPlan;  // in the project's plan.cpp

// Gives 0, or 1 if `work` throws. Its message is then this thread's last_error().
int status_of(const std::function<void()>& work);
const char* last_error();

class ExportedModel {
 public:
  ExportedModel(const ExportedPlan& text, std::string_view cubin, const char* weights, int device,
                cuda::Handle stream);

  void run(const Bindings& sizes, const CallAddresses& call) { forward_.run(sizes, call); }
  void finish() { forward_.finish(); }

  // Keeps `position` tokens of the cache, and adds these. Either result may be null.
  void extend(int64_t position, const int32_t* ids, int64_t count, int32_t* next, float* logits);
  int64_t length() const { return std::ssize(text_); }

 private:
  std::shared_ptr<LoadedPlan> loaded_;
  ForwardCaller forward_;
  Executor executor_;
  std::optional<Stepper> stepper_;
  std::vector<int32_t> text_;
  std::vector<int32_t> pages_;  // all of the pool, in order
};

}  // namespace tinyfuse
