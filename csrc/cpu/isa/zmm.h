// What avx512.h and zen4.h share: AVX-512 F, BW, DQ, VL and VNNI.
#pragma once

#include <immintrin.h>

#define MMAOPS_LANES 16
#include "cpu/isa/dot_product_mma.h"

namespace mmaops::cpu {
namespace {

constexpr int kFloatAccumulators = 16;
constexpr bool kHasOneRowLoops = true;
constexpr bool kHasFastFloatLookup = true;
constexpr int kWeightStreams = 2;  // A third costs a Zen 5 core a third of its bandwidth.
constexpr int get_code_prefetch_bytes(int) { return 4096; }

// Conversions and permutations are masked because GCC 12 warns about the operand that the plain
// ones leave unset.
constexpr uint16_t kAllLanes = 0xffff;

MMAOPS_INLINE VecF32 multiply_add(VecF32 a, VecF32 b, VecF32 c) { return _mm512_fmadd_ps(a, b, c); }
MMAOPS_INLINE bool any(VecI32 mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

MMAOPS_INLINE VecI32 widen(const uint8_t* p) {
  return VecI32(_mm512_maskz_cvtepu8_epi32(kAllLanes, load<__m128i>(p)));
}
MMAOPS_INLINE VecI32 widen(const int8_t* p) {
  return VecI32(_mm512_maskz_cvtepi8_epi32(kAllLanes, load<__m128i>(p)));
}
MMAOPS_INLINE VecI32 widen(HalfVecU16 x) {
  return VecI32(_mm512_maskz_cvtepu16_epi32(kAllLanes, __m256i(x)));
}
MMAOPS_INLINE HalfVecU16 narrow(VecI32 x) { return __builtin_convertvector(x, HalfVecU16); }

MMAOPS_INLINE HalfVecU16 widen_to_halves(const int8_t* p) {
  return HalfVecU16(_mm256_cvtepi8_epi16(load<__m128i>(p)));
}

MMAOPS_INLINE VecU16 scale_byte(VecU16 x, bool high) {
  return VecU16(VecI16(high ? x : x << 8) >> 1) & 0xff80;
}

MMAOPS_INLINE VecU8 lookup_bytes(VecU8 table, VecU8 indices) {
  return VecU8(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

MMAOPS_INLINE VecF32 lookup_floats(const float* table, VecI32 indices) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, __m512i(indices), load<VecF32>(table));
}

MMAOPS_INLINE VecF32 from_float16(HalfVecU16 half) {
  return _mm512_maskz_cvtph_ps(kAllLanes, __m256i(half));
}
MMAOPS_INLINE HalfVecU16 to_float16(VecF32 x) {
  return HalfVecU16(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

// All of DotProductMma's `Dot` but kCachedRows and kUsesWinograd.
struct VnniDot {
  static constexpr int kLaneK = 2, kUnpackRows = 4, kRowChains = 4;
  static constexpr int kStrips = 2;  // With one, every product would need its own broadcast load.

  using Accumulator = TileVecI32;
  static MMAOPS_INLINE VecI32 get_sums(const Accumulator& accumulator, int v) {
    return accumulator[v];
  }

  static MMAOPS_INLINE VecI32 broadcast(const int16_t* a) {
    return VecI32(_mm512_set1_epi32(load<int32_t>(a)));
  }

  static MMAOPS_INLINE void accumulate(Accumulator& accumulator, const TileVecI32& codes,
                                       VecI32 a) {
    accumulator[0] =
        VecI32(_mm512_dpwssd_epi32(__m512i(accumulator[0]), __m512i(codes[0]), __m512i(a)));
  }
};

}  // namespace
}  // namespace mmaops::cpu
