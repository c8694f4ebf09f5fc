// AMD's Zen 4 and later: AVX-512 with VNNI and BF16. portable.h says what each name means.
#pragma once

#include "cpu/isa/zmm.h"

namespace mmaops::cpu {
namespace {

constexpr bool kHasPairProduct = true;

MMAOPS_INLINE VecF32 multiply_add(VecU16 a, VecU16 b, VecF32 c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}

struct Zen4Dot : VnniDot {
  static constexpr int kCachedRows = 4;
  static constexpr bool kUsesWinograd = true;  // Four pipes add, and only two of them multiply.
};

using IntegerMma = DotProductMma<Zen4Dot>;
using SmallCodeMma = IntegerMma;

}  // namespace
}  // namespace mmaops::cpu
