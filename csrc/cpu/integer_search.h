// Chooses a group's scale and integer zero point for the least squared error.
#pragma once

#include "cpu/scale_search.h"

namespace mmaops::cpu {
namespace {

class IntegerSearch : ScaleSearch {
 public:
  IntegerSearch(const Params& p, float* x, i64 count)
      : ScaleSearch(x, count, p.scales.dtype), max_code_((1 << p.bits) - 1) {
    if (low_ + high_ == 0) {
      best_ = {0, 1, float((max_code_ + 1) / 2), 0, 0};
      unit_ = 1;
    } else {
      p.zeros.data ? search_asymmetric(low_, high_) : search_symmetric(low_, high_);
    }
  }

  float get_scale() const { return best_.scale * unit_; }
  int get_zero_point() const { return best_.zero_point; }

  void store_codes(uint8_t* codes) const {
    encode_group(codes, [&](VecF32 x) {
      const VecF32 steps = clamp(x / best_.scale, splat(best_.lower), splat(best_.upper));
      return round_to_ints(steps) + get_zero_point();
    });
  }

 private:
  struct Candidate {
    float error, scale, zero_point;
    float lower, upper;  // Of code - zero_point.
  };

  // The range is [-low, high].
  void search_asymmetric(float low, float high) {
    const float min_max_scale = (low + high) / max_code_;
    const float zero_point =
        clamp<float>(round(low / round_to_scale_dtype(splat(min_max_scale)))[0], 0, max_code_);
    // From the min-max scale down, and the peak as one step, which is exact for a constant group.
    const float coarse = get_coarse_step();
    evaluate_candidates(zero_point, [&](int i) {
      return i < kCandidates - 1 ? min_max_scale * (1 - coarse * i) : max(low, high);
    });
    // An integer zero point shifts the range, so larger scales may be better.
    const float center = best_.scale, direction = low / min_max_scale < zero_point ? -1 : 1;
    refine_scale(zero_point, center, coarse / 3);
    if (zero_point + direction >= 0 && zero_point + direction <= max_code_) {
      refine_scale(zero_point + direction, center, coarse / 3);
    }
    refine_scale(best_.zero_point, best_.scale, coarse / 16);
  }

  // There is one more code below the zero point than above; a negative scale reverses that.
  void search_symmetric(float low, float high) {
    const float zero_point = (max_code_ + 1) / 2, peak = max(low, high), sign = high > low ? -1 : 1;
    const float min_max_scales[] = {peak, peak / (zero_point - 1), peak / (zero_point - 0.5f),
                                    peak / zero_point};
    const float coarse = get_coarse_step();
    evaluate_candidates(zero_point, [&](int i) {
      return i < 4 ? min_max_scales[i] : sign * peak / zero_point * (1 - coarse * (i - 4));
    });
    refine_scale(zero_point, best_.scale, coarse / 3);
    refine_scale(zero_point, best_.scale, coarse / 16);
  }

  // With more bits, less clipping is optimal. With fewer than 4, the candidates would pass zero.
  float get_coarse_step() const { return 0.75f / max(max_code_, 15); }

  void refine_scale(float zero_point, float center, float step) {
    evaluate_candidates(zero_point, [&](int i) { return center * (1 + step * (i - 7.5f)); });
  }

  template <class F>
  MMAOPS_INLINE void evaluate_candidates(float zero_point, const F& get_candidate) {
    float scales[kCandidates];
    for (int i = 0; i < kCandidates; ++i) scales[i] = get_candidate(i);
    update_best(zero_point, scales);
  }

  MMAOPS_NOINLINE void update_best(float zero_point, const float* scales) {
    VecF32 scale[kVectors], inverse[kVectors], lower[kVectors], upper[kVectors];
    VecF32 error[kVectors] = {};
    MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
      scale[v] = round_to_scale_dtype(load_vector(scales + v * kLanes));
      inverse[v] = 1 / scale[v];
      // No code's value may overflow the dtype.
      const VecF32 max_steps = min(get_max_value(dtype_) / abs(scale[v] * unit_), splat(max_code_));
      const VecF32 max_magnitude =
          round(max_steps) > max_steps ? round(max_steps) - 1 : round(max_steps);
      lower[v] = max(splat(-zero_point), -max_magnitude);
      upper[v] = min(splat(max_code_ - zero_point), max_magnitude);
    }
    for (i64 i = 0; i < count_; ++i) {
      MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        const VecF32 steps = x_[i] * inverse[v];
        const VecF32 residual = steps - round(clamp(steps, lower[v], upper[v]));
        error[v] += residual * residual;
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const VecF32 errors = error[v] * (scale[v] * scale[v]);
      const int lane = find_lane_below(errors, best_.error);
      if (lane < 0) continue;
      best_ = {errors[lane], scale[v][lane], zero_point, lower[v][lane], upper[v][lane]};
    }
  }

  const int max_code_;
  Candidate best_ = {__builtin_inff(), 1, 0, 0, 0};
};

}  // namespace
}  // namespace mmaops::cpu
