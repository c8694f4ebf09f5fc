// x86-64 with AVX-512 VNNI. portable.h says what each name means.
#pragma once

#include "cpu/isa/zmm.h"

namespace mmaops::cpu {
namespace {

constexpr bool kHasPairProduct = false;

struct Avx512Dot : VnniDot {
  static constexpr int kCachedRows = 6;
  static constexpr bool kUsesWinograd = false;  // Intel's cores add on the two ports that multiply.
};

using IntegerMma = DotProductMma<Avx512Dot>;
using SmallCodeMma = IntegerMma;

}  // namespace
}  // namespace mmaops::cpu
