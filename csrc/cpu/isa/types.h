// The vector types of an instruction set with MMAOPS_LANES 32-bit lanes. Their operators are the
// compiler's, so an instruction set's header adds only what C++ has no operator for.
#pragma once

#include <stdint.h>

#include "cpu/kernels.h"

#ifdef __OPTIMIZE__
#define MMAOPS_INLINED __attribute__((always_inline))  // For a lambda.
#else
#define MMAOPS_INLINED  // The sanitized builds of the tests would take minutes.
#endif
#define MMAOPS_INLINE inline MMAOPS_INLINED
#define MMAOPS_NOINLINE __attribute__((noinline))
#define MMAOPS_FLATTEN __attribute__((flatten))  // Inlines its lambdas too.
#define MMAOPS_UNROLL _Pragma("GCC unroll 16")

namespace mmaops::cpu {
namespace {

constexpr int kLanes = MMAOPS_LANES;
constexpr int kTileVectors = kTileColumns / kLanes;
static_assert(kTileColumns % kLanes == 0);
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

using VecF32 = float __attribute__((vector_size(4 * kLanes)));
using VecI32 = int32_t __attribute__((vector_size(4 * kLanes)));
using VecU32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfVecU16 = uint16_t __attribute__((vector_size(2 * kLanes)));
using VecU16 = uint16_t __attribute__((vector_size(4 * kLanes)));  // Two in each 32-bit lane.
using VecI16 = int16_t __attribute__((vector_size(4 * kLanes)));
using VecU8 = uint8_t __attribute__((vector_size(4 * kLanes)));
using TileVecI32 = VecI32[kTileVectors];

// At any alignment.
template <class V>
MMAOPS_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
MMAOPS_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

MMAOPS_INLINE VecF32 splat(float x) { return x - VecF32{}; }
MMAOPS_INLINE VecF32 to_floats(VecI32 x) { return __builtin_convertvector(x, VecF32); }

}  // namespace
}  // namespace mmaops::cpu
