// float16 products on gfx90a, whose matrix cores read subnormal operands as zero.
//
// Operands are multiplied by 2^10, which makes every subnormal normal. An element of 64 or more
// would overflow, so a wave that holds one multiplies it apart, unscaled. That adds exact zeros to
// the other rows, whose bits therefore do not depend on their batch.
#pragma once

#include "gpu/decoders/decoder.h"

namespace mmaops::gpu {

// kIsDense: the weights need the same care. Decoders give no subnormals on such a target.
template <class Core, bool kIsDense>
struct SubnormalSafeMma : Core {
  static constexpr int kExponent = 10;
  static constexpr float kFactor = 1 << kExponent;
  static constexpr float kUnit = 1 / (kIsDense ? kFactor * kFactor : kFactor);
  using Accumulators = float[Core::kAccumulators];

  template <class E>
  MMAOPS_DEVICE static void multiply(Accumulators& accumulators, const Words<4>& w,
                                     const Words<4>& x) {
    Words<4> small_w = kIsDense ? scale_up(w) : w, small_x = scale_up(x);
    if (has_overflow(small_x) || (kIsDense && has_overflow(small_w))) {
      const Words<4> large_x = extract_large(x, small_x);
      if constexpr (kIsDense) {
        const Words<4> large_w = extract_large(w, small_w);
        add_product(accumulators, large_w, large_x, kFactor * kFactor);
        add_product(accumulators, large_w, small_x, kFactor);
      }
      add_product(accumulators, small_w, large_x, kFactor);
    }
    Core::template multiply<Half>(accumulators, small_w, small_x);
  }

  // The branch in `multiply` leaves nothing to interleave.
  template <int kFragments>
  MMAOPS_DEVICE static void interleave_decode() {}

 private:
  MMAOPS_DEVICE static Words<4> scale_up(Words<4> run) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      run[i] = multiply_pairs<Half>(run[i], get_power_pair<Half>(kExponent));
    return run;
  }

  // Zero times infinity or NaN is NaN.
  MMAOPS_DEVICE static bool has_overflow(const Words<4>& scaled) {
    u32 zeros = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) zeros = arch::fma_pairs<Half>(scaled[i], 0, zeros);
    return arch::is_true_in_any_lane(zeros != 0);
  }

  // Clears the elements of `scaled` that are not finite, and returns those of `run` alone.
  MMAOPS_DEVICE static Words<4> extract_large(Words<4> run, Words<4>& scaled) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 is_large = ((scaled[i] & 0x7C007C00) + 0x04000400) >> 15 & 0x00010001;
      run[i] &= is_large * 0xFFFF, scaled[i] &= ~(is_large * 0xFFFF);
    }
    return run;
  }

  MMAOPS_DEVICE static void add_product(Accumulators& accumulators, const Words<4>& w,
                                        const Words<4>& x, float factor) {
    Accumulators product = {};
    Core::template multiply<Half>(product, w, x);
#pragma unroll
    for (int i = 0; i < Core::kAccumulators; ++i) {
      accumulators[i] = arch::fma(product[i], factor, accumulators[i]);
    }
  }
};

}  // namespace mmaops::gpu
