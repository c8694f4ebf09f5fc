// What the searches for a group's scale have in common.
//
// Lanes hold candidates, not weights, and nothing is fused, so every instruction set computes the
// same errors and picks the same codes.
#pragma once

#include "cpu/elements.h"

namespace mmaops::cpu {
namespace {

class ScaleSearch {
 protected:
  static constexpr int kCandidates = 16, kVectors = kCandidates / kLanes;

  // `x` is finite and padded with zeros to whole vectors. It is scaled in place, to units of a
  // power of two near its peak, where squares neither overflow nor underflow.
  ScaleSearch(float* x, i64 count, DType dtype) : x_(x), count_(count), dtype_(dtype) {
    VecF32 below = {}, above = {};
    for (i64 i = 0; i < count; i += kLanes) {
      below = max(below, -load_vector(x + i)), above = max(above, load_vector(x + i));
    }
    const float peak = clamp(max_lane(max(below, above)), 0x1p-126f, 0x1p126f);
    unit_ = keep_exponent(splat(peak))[0];
    const float inverse = 1 / unit_;
    for (i64 i = 0; i < count; i += kLanes) store(x + i, load_vector(x + i) * inverse);
    low_ = max_lane(below) * inverse, high_ = max_lane(above) * inverse;
  }

  static float get_max_value(DType dtype) {
    switch (dtype) {
      case DType::kFloat16:
        return 65504;
      case DType::kBFloat16:
        return 0x1.fep127f;
      case DType::kFloat8E4M3:
        return 448;
      case DType::kFloat8E8M0:
        return 0x1p127f;
      default:
        return __FLT_MAX__;
    }
  }

  // Scales as their dtype stores them: rounded, finite and not zero.
  VecF32 round_to_scale_dtype(VecF32 scales) const {
    VecF32 x = min(abs(scales) * unit_, splat(get_max_value(dtype_)));
    const auto at_least = [&](float lower) { return max(x, splat(lower)); };
    if (dtype_ == DType::kFloat16) {
      x = from_float16(to_float16(at_least(0x1p-24f)));
    } else if (dtype_ == DType::kBFloat16) {
      x = from_bfloat16(to_bfloat16(at_least(0x1p-133f)));
    } else if (dtype_ == DType::kFloat8E4M3) {
      const VecF32 bias = keep_exponent(at_least(0x1p-6f)) * 0x1p20f;  // Its ulp is the e4m3's.
      x = at_least(0x1p-9f) + bias - bias;
    } else if (dtype_ == DType::kFloat8E8M0) {
      x = keep_exponent(VecF32(VecU32(at_least(0x1p-126f)) + (1 << 22)));
    } else {
      x = at_least(0x1p-149f);
    }
    return (scales < 0 ? -x : x) / unit_;
  }

  // The first lane with the least error, or -1 if that is not below `limit`.
  static MMAOPS_INLINE int find_lane_below(VecF32 errors, float limit) {
    const float min_error = -max_lane(-errors);
    if (min_error >= limit) return -1;
    int lane = 0;
    while (lane < kLanes - 1 && errors[lane] != min_error) ++lane;
    return lane;
  }

  // Stores encode(each vector of the group) as bytes.
  template <class F>
  MMAOPS_INLINE void encode_group(uint8_t* codes, const F& encode) const {
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    for (i64 i = 0; i < count_; i += kLanes) {
      const Bytes bytes = __builtin_convertvector(narrow(encode(load_vector(x_ + i))), Bytes);
      if (i + kLanes <= count_) {
        store(codes + i, bytes);
      } else {
        __builtin_memcpy(codes + i, &bytes, count_ - i);
      }
    }
  }

  const float* const x_;
  const i64 count_;
  const DType dtype_;
  float unit_;
  float low_, high_;  // The group's range is [-low_, high_].

 private:
  static MMAOPS_INLINE VecF32 keep_exponent(VecF32 x) { return VecF32(VecU32(x) & 0x7f800000); }
};

}  // namespace
}  // namespace mmaops::cpu
