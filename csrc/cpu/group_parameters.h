// A packed weight's scales, zero points and offsets. Each is stored as [strip][group][16 columns],
// and their second level as [strip][super-group][16 columns].
#pragma once

#include "cpu/packed_layout.h"

namespace mmaops::cpu {
namespace {

constexpr int kPrefetchGroups = 16;

// The index of a group's first parameter of each kind.
MMAOPS_INLINE i64 get_group_index(const Params& p, i64 strip, i64 group) {
  return (strip * p.groups + group) * kTileColumns;
}

// The same for the super-group that contains `k`.
MMAOPS_INLINE i64 get_super_group_index(const Params& p, i64 strip, uint64_t k) {
  return (strip * p.super_groups + (p.super_groups > 1 ? k / kSuperGroupSize : 0)) * kTileColumns;
}

MMAOPS_INLINE bool has_global_scale(const Params& p) {
  return p.super_scales.dtype == DType::kFloat32;
}

// Loads 16 columns, or fills them with `absent_value` if the weight has no such parameter.
MMAOPS_NOINLINE void load_parameters(const Buffer& parameters, i64 index, float absent_value,
                                     TileVecF32& to) {
  if (parameters.dtype == DType::kNone) {
    MMAOPS_UNROLL for (VecF32& x : to) x = splat(absent_value);
    return;
  }
  to_matrix(parameters).dispatch_parameter_type([&](const auto* from) MMAOPS_INLINED {
    MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      to[v] = load_vector(from + index + v * kLanes);
    }
  });
}

template <class T>
MMAOPS_INLINE void apply_second_level(const Buffer& factors, i64 index, TileVecF32& to) {
  const T* from = reinterpret_cast<const T*>(factors.data) + index;
  prefetch(from, 2 * kLineBytes);
  MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) to[v] *= load_vector(from + v * kLanes);
}

// The parameters of one weight, or of one in each lane.
template <class T>
struct Dequantizer {
  T zero_point, scale, global_scale, offset;

  MMAOPS_INLINE VecF32 apply_scale(VecF32 values) const { return (values - zero_point) * scale; }

  // No weight has both of the last two, so this rounds as separate operations would.
  MMAOPS_INLINE VecF32 apply(VecF32 values) const {
    return multiply_add(apply_scale(values), global_scale - VecF32{}, offset - VecF32{});
  }
};

constexpr float kAbsentOffset = -0.f;  // Adding it preserves the sign of a zero.

// One group of a strip, in float32.
class FloatGroup {
 public:
  MMAOPS_NOINLINE MMAOPS_FLATTEN FloatGroup(const Params& p, i64 strip, i64 group,
                                            int default_zero_point) {
    const i64 index = get_group_index(p, strip, group);
    load_parameters(p.scales, index, 1, scale_);
    MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      zero_point_[v] = VecF32{}, global_scale_[v] = splat(1), offset_[v] = splat(kAbsentOffset);
    }
    load_parameters(p.zeros, index, default_zero_point, p.has_offsets ? offset_ : zero_point_);
    if (p.super_scales.dtype == DType::kNone) return;

    const i64 super_index = get_super_group_index(p, strip, group * p.group_size);
    if (has_global_scale(p)) {
      apply_second_level<float>(p.super_scales, super_index, global_scale_);
    } else {
      apply_second_level<Float16>(p.super_scales, super_index, scale_);
      if (p.has_offsets) apply_second_level<Float16>(p.super_offsets, super_index, offset_);
    }
  }

  MMAOPS_INLINE Dequantizer<VecF32> get_vector(int v) const {
    return {zero_point_[v], scale_[v], global_scale_[v], offset_[v]};
  }

  MMAOPS_INLINE Dequantizer<float> get_column(int column) const {
    const int v = column / kLanes, lane = column % kLanes;
    return {zero_point_[v][lane], scale_[v][lane], global_scale_[v][lane], offset_[v][lane]};
  }

 private:
  TileVecF32 zero_point_, scale_, global_scale_, offset_;
};

// Calls f(group, begin, count) for the part of each group in [first_k, first_k + k_count), with
// `begin` counted from `first_k`.
template <class F>
MMAOPS_INLINE void for_each_group(i64 group_size, i64 first_k, int k_count, const F& f) {
  i64 group = first_k / group_size;
  for (int begin = 0; begin < k_count; ++group) {
    const int end = min<i64>((group + 1) * group_size - first_k, k_count);
    f(group, begin, end - begin);
    begin = end;
  }
}

}  // namespace
}  // namespace mmaops::cpu
