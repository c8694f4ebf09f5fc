// The arrays of quantization parameters that a kernel reads, and how they combine into a Group.
//
// Config, from runtime/gpu/sources.py:
//   Scale, Zero       their stored types, or Absent. Integer scales lie under super-scales.
//   kHasOffsets       Params::zeros holds offsets, or Params::scales both, as a NibblePair
//   kHasGlobalScale   Params::super_scales holds a float32 for each row
//   kSpanIsGroup      the group size is kSpanK
#pragma once

#include "gpu/decoders/decoder.h"

namespace mmaops::gpu {

enum ParameterIndex { kScales, kZeros, kSuperScales, kSuperOffsets, kParameterCount };

template <class C>
constexpr bool kHasSuperGroups =
    kSame<typename C::Scale, i8> || kSame<typename C::Scale, NibblePair>;

template <class C, int kArrayIndex>
struct ParameterArray {
  static constexpr int kIndex = kArrayIndex;
  static constexpr bool kIsSuper = kIndex >= kSuperScales;
  static constexpr bool kHasSuper =
      kHasSuperGroups<C> && (kIndex == kSuperScales || C::kHasOffsets);
  using Type =
      ConditionalType<kIsSuper, ConditionalType<kHasSuper, Half, Absent>,
                      ConditionalType<kIndex == kScales, typename C::Scale, typename C::Zero>>;
  static constexpr bool kIsPresent = !kSame<Type, Absent>;

  // The values that one row has in a K block, and those of them that one lane reads. A decoder that
  // scales the weights needs only its own lane's span of each run.
  static constexpr int kSpans = kIsSuper ? 1 : C::kBlockK / C::kSpanK;
  static constexpr int kSpanStride =
      !kIsSuper && C::Decoder::kScalesWeights ? ceil_div(C::Mma::kDepth, C::kSpanK) : 1;
  static constexpr int kEntries = kSpans / kSpanStride;
  static_assert(kSuperGroupSize % C::kBlockK == 0);

  MMAOPS_DEVICE static int get_span(int entry, int lane) {
    return entry * kSpanStride + C::Mma::get_k_lane(lane) * kRunLength / C::kSpanK % kSpanStride;
  }

  MMAOPS_DEVICE static const char* get_data(const Params& p) {
    if constexpr (kIsSuper) return (kIndex == kSuperScales ? p.super_scales : p.super_offsets).data;
    return get_view(p).data;
  }

  // Of plain codes, which have one level.
  MMAOPS_DEVICE static const View& get_view(const Params& p) {
    return kIndex == kScales ? p.scales : p.zeros;
  }

  MMAOPS_DEVICE static u32 get_group_count(const Params& p) {
    return kIsSuper ? p.super_groups : p.groups;
  }

  // The group of one span of a K block. In the padding of k it is the last, whose scales are
  // finite.
  MMAOPS_DEVICE static u32 get_group(const Params& p, u32 k_block, int span) {
    if constexpr (kIsSuper) return k_block / (kSuperGroupSize / C::kBlockK);
    u32 group = k_block * kSpans + span;
    if constexpr (!C::kSpanIsGroup) {
      group = (u32(u64{group} * p.group_multiplier >> 32) + group) >> p.group_shift;
    }
    return min<u32>(group, p.groups - 1);
  }
};

// Calls function(ParameterArray) for each array that is present.
template <class C, int kIndex = 0, class Function>
MMAOPS_DEVICE void for_each_parameter_array(Function function) {
  if constexpr (ParameterArray<C, kIndex>::kIsPresent) function(ParameterArray<C, kIndex>{});
  if constexpr (kIndex + 1 < kParameterCount) for_each_parameter_array<C, kIndex + 1>(function);
}

// From one element of each array.
template <class C>
MMAOPS_DEVICE Group decode_group(const Words<kParameterCount>& bits) {
  Group group = {0, 0, bits[kScales], bits[kZeros]};
  if constexpr (kSame<typename C::Scale, NibblePair>) {
    group.scale = bits[kScales] & 15, group.offset = bits[kScales] >> 4;
  } else {
    group.scale = to_float<typename C::Scale>(bits[kScales]);
    if constexpr (C::kHasOffsets) group.offset = to_float<typename C::Zero>(bits[kZeros]);
  }
  if constexpr (kHasSuperGroups<C>) {
    group.scale *= to_float<Half>(bits[kSuperScales]);
    if constexpr (C::kHasOffsets) group.offset *= to_float<Half>(bits[kSuperOffsets]);
  }
  return group;
}

}  // namespace mmaops::gpu
