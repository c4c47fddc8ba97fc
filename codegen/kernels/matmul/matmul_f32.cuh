// Multiplies f32 matrices on Hopper's tensor cores.
//
// An earlier kernel has split each value into three bf16 parts, as x = x0 + x1 / 2^7 + x2 / 2^14.
// Of their nine products, the six largest give f32's precision. Each step along K takes three
// stages of matmul_wgmma.cuh's ring, with the lowest parts first.
#pragma once

#include "matmul/matmul_wgmma.cuh"

template <class Kernel>
struct F32Matmul : WgmmaMatmul<Kernel> {
  using Step = typename WgmmaMatmul<Kernel>::Step;
  using Sums = typename WgmmaMatmul<Kernel>::Sums;
  static constexpr int kStagesInStep = 3;

  // Waits for the products in flight, and calls visit(sum, i) on each of their sums.
  template <class Visit>
  DEVICE static void settle(Sums& sums, Visit visit) {
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums[0]);
#pragma unroll
    for (int i = 0; i < Kernel::kTileColumns / 2; ++i) visit(sums[0][i], i);
    pin(sums[0]);
  }

  // Tensor cores truncate as they add. So they sum only one step, the smallest products first, and
  // ordinary additions take it from there. Meanwhile the other warpgroup has the tensor cores.
  DEVICE Step multiply(Sums& sums, Step step, int first_row) {
    static_assert(WgmmaMatmul<Kernel>::kBands == 1 && !Kernel::kPingPong);
    constexpr float kLower = 1.0f / 128;
#pragma unroll
    for (float& sum : sums[0]) sum = 0;
    const auto arrived = [&] {
      const Step own = step;
      this->ring.wait(own);
      step.next();
      return own;
    };
    Step high = step;
#pragma unroll 1
    for (int i = 0; i < this->steps; ++i) {
      if (i > 0) this->release(high);
      const Step low = arrived();
      const Step middle = arrived();
      high = arrived();
      Sums of_step;
      wgmma_fence();
      this->start_products(of_step, low, high, first_row, false);
      this->start_products(of_step, high, low, first_row, true);
      this->start_products(of_step, middle, middle, first_row, true);
      settle(of_step, [](float& sum, int) { sum *= kLower; });
      this->release(low);

      wgmma_fence();
      this->start_products(of_step, middle, high, first_row, true);
      this->start_products(of_step, high, middle, first_row, true);
      // With an operand that is not finite, the high parts alone tell an infinity from a NaN.
      settle(of_step, [](float& sum, int) { sum = fabsf(sum) < infinity() ? sum * kLower : 0.0f; });
      this->release(middle);

      wgmma_fence();
      this->start_products(of_step, high, high, first_row, true);
      settle(of_step, [&](float sum, int at) { sums[0][at] += sum; });
    }
    return high;
  }
};

template <WgmmaMatmulKernel Kernel>
DEVICE void matmul_f32(const Kernel& kernel, const TensorMap& left_high,
                       const TensorMap& left_middle, const TensorMap& left_low,
                       const TensorMap& right_high, const TensorMap& right_middle,
                       const TensorMap& right_low) {
  F32Matmul<Kernel> matmul{{kernel}};
  take_roles(matmul, {&left_low, &left_middle, &left_high},
             {&right_low, &right_middle, &right_high});
}
