// Chooses a group's scale for the least squared error under a table of 16 values.
#pragma once

#include "cpu/scale_search.h"

namespace mmaops::cpu {
namespace {

struct SortedTable {
  static constexpr int kSize = 16;
  float values[kSize] = {}, codes[kSize] = {};
  float midpoints[kSize - 1] = {};
  bool is_symmetric = true;

  constexpr explicit SortedTable(const float (&table)[kSize]) {
    for (int code = 0; code < kSize; ++code) {
      int rank = 0;
      for (int i = 0; i < kSize; ++i)
        rank += i < code ? table[i] <= table[code] : table[i] < table[code];
      values[rank] = table[code], codes[rank] = code;
    }
    for (int i = 0; i < kSize - 1; ++i) {
      midpoints[i] = (values[i] + values[i + 1]) / 2;
      is_symmetric &= values[i] == -values[kSize - 1 - i];
    }
  }

  float get_extreme() const {
    return -values[0] > values[kSize - 1] ? values[0] : values[kSize - 1];
  }

  // The rank of the value nearest to each lane.
  MMAOPS_INLINE VecI32 find_nearest(VecF32 x) const {
    VecI32 rank = {};
    MMAOPS_UNROLL for (const float midpoint : midpoints) rank -= x > midpoint;
    return rank;
  }
};

class TableSearch : ScaleSearch {
 public:
  TableSearch(const Params& p, float* x, i64 count, const SortedTable& table)
      : ScaleSearch(x, count, p.scales.dtype), table_(table) {
    if (low_ + high_ == 0) return;
    // Each candidate maps the group's extreme to this multiple of the table's. 2 / 3 is e2m1's next
    // value, 4 of 6, which avoids its widest gap. A negative scale mirrors a table.
    constexpr float kRatios[2][kCandidates] = {{1, 0.95, 0.9, 0.85, 1.05, 1.1, 1.2, 1.35, -1, -0.95,
                                                -0.9, -0.85, -1.05, -1.1, -1.2, -1.35},
                                               {1, 0.96, 0.92, 0.88, 0.8, 0.72, 2 / 3., 0.62, 1.04,
                                                1.08, 1.12, 1.16, 1.22, 1.3, 1.4, 1.6}};
    const float extreme = table.get_extreme();
    const float group_extreme = table.is_symmetric ? max(low_, high_)
                                : high_ > low_     ? high_
                                                   : -low_;
    VecF32 scales[kVectors], inverses[kVectors], errors[kVectors] = {};
    MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const VecF32 ratios = load_vector(kRatios[table.is_symmetric] + v * kLanes);
      scales[v] = round_to_scale_dtype(group_extreme / (extreme * ratios));
      inverses[v] = 1 / scales[v];
    }
    for (i64 i = 0; i < count; ++i) {
      MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        const VecF32 nearest = lookup_floats(table.values, table.find_nearest(x[i] * inverses[v]));
        const VecF32 residual = x[i] - nearest * scales[v];
        errors[v] += residual * residual;
      }
    }

    // No value may overflow the weight's dtype.
    const float global_scale = p.super_scales.data ? load<float>(p.super_scales.data) : 1;
    const float max_value = min(get_max_value(p.a.dtype) / global_scale, __FLT_MAX__);
    float min_error = __builtin_inff();
    for (int v = 0; v < kVectors; ++v) {
      const VecI32 overflows = abs(scales[v] * extreme) * unit_ > max_value;
      const VecF32 error = overflows ? splat(__FLT_MAX__) : min(errors[v], splat(__FLT_MAX__));
      const int lane = find_lane_below(error, min_error);
      if (lane >= 0) min_error = error[lane], scale_ = scales[v][lane];
    }
  }

  float get_scale() const { return scale_ * unit_; }
  int get_zero_point() const { return 0; }

  void store_codes(uint8_t* codes) const {
    encode_group(codes, [&, scale = scale_ ? scale_ : 1](VecF32 x) {
      return round_to_ints(lookup_floats(table_.codes, table_.find_nearest(x / scale)));
    });
  }

 private:
  const SortedTable& table_;
  float scale_ = 0;
};

}  // namespace
}  // namespace mmaops::cpu
