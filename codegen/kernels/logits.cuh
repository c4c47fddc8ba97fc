// How a stage of the persistent kernel stores logits. Each thread remembers the likeliest token
// that it stores for each row, so that greedy sampling never reads them back.
#pragma once

#include "ranked.cuh"

// Stands in for a pointer.
struct Logits {
  float* start;
  Ranked* likeliest;  // this thread's, of the first row
  u32 threads;        // between one row's and the next's
  u32 vocabulary;
  u32 offset = 0;

  DEVICE Logits operator+(i64 more) const {
    return {start, likeliest, threads, vocabulary, offset + static_cast<u32>(more)};
  }
};

template <int Width>
DEVICE void store(Logits to, const Vector<float, Width>& logits) {
  store(to.start + to.offset, logits);
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
    Ranked& best = to.likeliest[(to.offset + lane) / to.vocabulary * to.threads];
    const int token = (to.offset + lane) % to.vocabulary;
    best = Likelier()(best, ranked(token, fmaxf(logits[lane], -infinity())));
  }
}

DEVICE void store(Logits to, float logit) { store(to, Vector<float, 1>{logit}); }
