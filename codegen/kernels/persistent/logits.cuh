// Stores logits from the persistent kernel's head, where up to 32 neighbouring threads store a
// row's. Each tracks its likeliest token and its sum of exp(logit), so greedy sampling never reads
// them back.
#pragma once

#include "sample/ranked.cuh"

// Stands in for the pointer to the logits.
struct Logits {
  float* start;
  Ranked* likeliest;  // this thread's, of the first row
  float* mass;        // this thread's sum of exp(logit), of the first row
  u32 vocabulary;
  u32 offset = 0;

  DEVICE Logits operator+(i64 more) const {
    return {start, likeliest, mass, vocabulary, offset + static_cast<u32>(more)};
  }
};

template <int Width>
DEVICE void store(Logits to, const Vector<float, Width>& logits) {
  store(to.start + to.offset, logits);
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) {
    const u32 own = (to.offset + lane) / to.vocabulary * 32;
    const int token = (to.offset + lane) % to.vocabulary;
    const Ranked earlier = to.likeliest[own];
    const Ranked best = Likelier()(earlier, ranked(token, fmaxf(logits[lane], -infinity())));
    to.likeliest[own] = best;
    to.mass[own] = to.mass[own] * mass_of(origin_at(earlier), origin_at(best)) +
                   mass_of(logits[lane], origin_at(best));
  }
}

DEVICE void store(Logits to, float logit) { store(to, Vector<float, 1>{logit}); }
