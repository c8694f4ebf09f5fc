// x86-64 with AVX2, FMA and F16C. portable.h says what each name means.
#pragma once

#include <immintrin.h>

#define MMAOPS_LANES 8
#include "cpu/isa/byte_plane_mma.h"
#include "cpu/isa/dot_product_mma.h"

namespace mmaops::cpu {
namespace {

constexpr int kFloatAccumulators = 12;
constexpr bool kHasPairProduct = false;
constexpr bool kHasOneRowLoops = true;
constexpr bool kHasFastFloatLookup = false;
constexpr int kWeightStreams = 3;  // A Zen 3 core reads several streams faster than it reads one.
constexpr int get_code_prefetch_bytes(int tile_bytes) { return (512 << 10) / tile_bytes; }

MMAOPS_INLINE VecF32 multiply_add(VecF32 a, VecF32 b, VecF32 c) { return _mm256_fmadd_ps(a, b, c); }
MMAOPS_INLINE bool any(VecI32 mask) { return _mm256_movemask_ps(VecF32(mask)); }

MMAOPS_INLINE VecI32 widen(const uint8_t* p) {
  return VecI32(_mm256_cvtepu8_epi32(_mm_loadu_si64(p)));
}
MMAOPS_INLINE VecI32 widen(const int8_t* p) {
  return VecI32(_mm256_cvtepi8_epi32(_mm_loadu_si64(p)));
}
MMAOPS_INLINE VecI32 widen(HalfVecU16 x) { return VecI32(_mm256_cvtepu16_epi32(__m128i(x))); }

MMAOPS_INLINE HalfVecU16 narrow(VecI32 x) {
  const __m256i both = __m256i(x);
  return HalfVecU16(
      _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}

MMAOPS_INLINE HalfVecU16 widen_to_halves(const int8_t* p) {
  return HalfVecU16(_mm_cvtepi8_epi16(_mm_loadu_si64(p)));
}

MMAOPS_INLINE VecU16 scale_byte(VecU16 x, bool high) {
  // Zen 3 shifts on the same two pipes that convert float16.
  return VecU16(_mm256_maddubs_epi16(_mm256_set1_epi16(high ? INT16_MIN : 128), __m256i(x)));
}

MMAOPS_INLINE VecU8 lookup_bytes(VecU8 table, VecU8 indices) {
  return VecU8(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

MMAOPS_INLINE VecF32 lookup_floats(const float* table, VecI32 indices) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<VecF32>(table), __m256i(indices)),
                          _mm256_permutevar8x32_ps(load<VecF32>(table + 8), __m256i(indices)),
                          VecF32(VecU32(indices) << 28));
}

MMAOPS_INLINE VecF32 from_float16(HalfVecU16 half) { return _mm256_cvtph_ps(__m128i(half)); }
MMAOPS_INLINE HalfVecU16 to_float16(VecF32 x) {
  return HalfVecU16(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

struct Avx2Dot {
  static constexpr int kLaneK = 2, kStrips = 1, kUnpackRows = 4, kCachedRows = 4;
  static constexpr int kRowChains = 2;  // With more chains or rows, the loops spill registers.
  static constexpr bool kUsesWinograd = false;

  using Accumulator = TileVecI32;
  static MMAOPS_INLINE VecI32 get_sums(const Accumulator& accumulator, int v) {
    return accumulator[v];
  }

  // Zen 3 sustains more products behind vbroadcastss than behind vpbroadcastd.
  static MMAOPS_INLINE VecI32 broadcast(const int16_t* a) {
    return VecI32(_mm256_set1_ps(load<float>(a)));
  }

  static MMAOPS_INLINE void accumulate(Accumulator& accumulator, const TileVecI32& codes,
                                       VecI32 a) {
    VecI32 low = VecI32(_mm256_madd_epi16(__m256i(a), __m256i(codes[0])));
    VecI32 high = VecI32(_mm256_madd_epi16(__m256i(a), __m256i(codes[1])));
    // The empty statements fix the order: multiply, multiply, add, add. Without them, compilers
    // reassociate the additions of an unrolled loop into trees that spill registers.
    asm volatile("" : "+x"(low), "+x"(high));
    low += accumulator[0], high += accumulator[1];
    asm volatile("" : "+x"(low), "+x"(high));
    accumulator[0] = low, accumulator[1] = high;
  }
};

struct Avx2Bytes {
  static MMAOPS_INLINE VecI32 broadcast(const int16_t* a) { return Avx2Dot::broadcast(a); }
  static MMAOPS_INLINE void keep_order(VecI16& sum) { asm volatile("" : "+x"(sum)); }

  static MMAOPS_INLINE VecI16 multiply_bytes(VecI32 codes, VecI32 a) {
    return VecI16(_mm256_maddubs_epi16(__m256i(codes), __m256i(a)));
  }
  static MMAOPS_INLINE VecI32 multiply_pairs(VecI16 x, VecI16 y) {
    return VecI32(_mm256_madd_epi16(__m256i(x), __m256i(y)));
  }
};

using IntegerMma = DotProductMma<Avx2Dot>;
using SmallCodeMma = BytePlaneMma<Avx2Bytes>;

}  // namespace
}  // namespace mmaops::cpu
