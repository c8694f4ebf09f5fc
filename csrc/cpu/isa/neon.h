// AArch64 with the dot product extension. portable.h says what each name means.
#pragma once

#include <arm_neon.h>

#define MMAOPS_LANES 4
#include "cpu/isa/dot_product_mma.h"

namespace mmaops::cpu {
namespace {

constexpr int kFloatAccumulators = 20;
constexpr bool kHasPairProduct = false;
constexpr bool kHasOneRowLoops = true;
constexpr bool kHasFastFloatLookup = false;
constexpr int kWeightStreams = 3;
constexpr int get_code_prefetch_bytes(int tile_bytes) { return (512 << 10) / tile_bytes; }

MMAOPS_INLINE VecF32 multiply_add(VecF32 a, VecF32 b, VecF32 c) { return vfmaq_f32(c, a, b); }
MMAOPS_INLINE bool any(VecI32 mask) { return vmaxvq_u32(VecU32(mask)); }

MMAOPS_INLINE VecI32 widen(HalfVecU16 x) { return VecI32(vmovl_u16(x)); }
MMAOPS_INLINE VecI32 widen(const uint8_t* p) {
  return widen(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(p)))));
}
MMAOPS_INLINE VecI32 widen(const int8_t* p) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p)))));
}
MMAOPS_INLINE HalfVecU16 narrow(VecI32 x) { return HalfVecU16(vmovn_s32(x)); }

MMAOPS_INLINE HalfVecU16 widen_to_halves(const int8_t* p) {
  return HalfVecU16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(p)))));
}

MMAOPS_INLINE VecU16 scale_byte(VecU16 x, bool high) {
  return VecU16(VecI16(high ? x : x << 8) >> 1) & 0xff80;
}

MMAOPS_INLINE VecU8 lookup_bytes(VecU8 table, VecU8 indices) { return vqtbl1q_u8(table, indices); }

MMAOPS_INLINE VecF32 lookup_floats(const float* table, VecI32 indices) {
  const VecI32 byte_indices = (indices & 15) * 0x04040404 + 0x03020100;
  return VecF32(vqtbl4q_u8(load<uint8x16x4_t>(table), VecU8(byte_indices)));
}

MMAOPS_INLINE VecF32 from_float16(HalfVecU16 half) {
  return vcvt_f32_f16(vreinterpret_f16_u16(half));
}
MMAOPS_INLINE HalfVecU16 to_float16(VecF32 x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

// sdot multiplies bytes, so four activations are stored as their four low bytes and then their four
// high bytes, all signed, and each byte plane has its own accumulator.
struct NeonDot {
  static constexpr int kLaneK = 4, kStrips = 1, kUnpackRows = 2, kCachedRows = 3;
  static constexpr bool kUsesWinograd = false;

  struct Accumulator {
    TileVecI32 low, high;
  };
  static MMAOPS_INLINE VecI32 get_sums(const Accumulator& accumulator, int v) {
    return accumulator.low[v] + accumulator.high[v] * 256;
  }

  static MMAOPS_INLINE VecI32 broadcast(const int16_t* a) {
    return VecI32(vdupq_n_s64(load<int64_t>(a)));
  }

  static MMAOPS_INLINE void accumulate(Accumulator& accumulator, const TileVecI32& codes,
                                       VecI32 a) {
    const int8x8_t planes = vget_low_s8(int8x16_t(a));
    MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      accumulator.low[v] = vdotq_lane_s32(accumulator.low[v], int8x16_t(codes[v]), planes, 0);
      accumulator.high[v] = vdotq_lane_s32(accumulator.high[v], int8x16_t(codes[v]), planes, 1);
    }
  }
};

using IntegerMma = DotProductMma<NeonDot>;
using SmallCodeMma = IntegerMma;

}  // namespace
}  // namespace mmaops::cpu
