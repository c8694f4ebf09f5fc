// Replaces the compiler's header, so that isa/zmm.h runs on SIMDe: qemu has no AVX-512.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/test.h>

// What SIMDe 0.7 lacks, lane by lane.
template <class Result, class From, class To, class Source>
Result convert_lanes(uint16_t mask, Source source) {
  From from[16];
  To to[16];
  Result result;
  static_assert(sizeof from == sizeof source && sizeof to == sizeof result);
  __builtin_memcpy(from, &source, sizeof from);
  for (int i = 0; i < 16; ++i) to[i] = mask >> i & 1 ? To(from[i]) : To(0);
  __builtin_memcpy(&result, to, sizeof to);
  return result;
}

#define _mm512_maskz_cvtepu8_epi32 convert_lanes<__m512i, uint8_t, int32_t>
#define _mm512_maskz_cvtepi8_epi32 convert_lanes<__m512i, int8_t, int32_t>
#define _mm512_maskz_cvtepu16_epi32 convert_lanes<__m512i, uint16_t, int32_t>
#define _mm512_maskz_cvtph_ps convert_lanes<__m512, _Float16, float>
#define _mm512_maskz_cvtps_ph(mask, x, nearest) convert_lanes<__m256i, float, _Float16>(mask, x)

// SIMDe's version overflows an int where the instruction wraps around.
inline __m512i _mm512_dpwssd_epi32(__m512i c, __m512i a, __m512i b) {
  using Shorts = int16_t __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  Words accumulators = Words(c);
  for (int i = 0; i < 32; ++i) accumulators[i / 2] += Shorts(a)[i] * Shorts(b)[i];
  return __m512i(accumulators);
}

// The odd element first; subnormals count as zero, in inputs and outputs.
inline __m512 _mm512_dpbf16_ps(__m512 c, __m512bh a, __m512bh b) {
  using Halves = uint16_t __attribute__((vector_size(64)));
  const auto flush = [](float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? 0 : x; };
  const auto widen = [&](uint32_t half) { return flush(__builtin_bit_cast(float, half << 16)); };
  for (int i = 31; i >= 0; --i) {
    c[i / 2] = flush(__builtin_fmaf(widen(Halves(a)[i]), widen(Halves(b)[i]), flush(c[i / 2])));
  }
  return c;
}
