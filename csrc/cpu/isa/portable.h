// Any processor: the compiler's generic vectors and nothing else.
//
// This header is the contract. Each other instruction set's header defines the same names, and
// those headers are the only files with intrinsics.
#pragma once

#define MMAOPS_LANES 4
#include "cpu/isa/dot_product_mma.h"

namespace mmaops::cpu {
namespace {

// Vectors of float32 accumulators that fit in registers beside their operands.
constexpr int kFloatAccumulators = 8;
// Whether `multiply_add` also takes VecU16s of bfloat16, and adds both products of each lane.
constexpr bool kHasPairProduct = false;
// Whether common formats have their own loops for one row, which are slow to compile.
constexpr bool kHasOneRowLoops = false;
// Whether one `lookup_floats` is faster than its share of `lookup_bytes` on four byte planes.
constexpr bool kHasFastFloatLookup = true;
// For few rows: the strips of a weight that are read concurrently, and the prefetch distance of
// each strip's codes.
constexpr int kWeightStreams = 3;
constexpr int get_code_prefetch_bytes(int tile_bytes) { return (512 << 10) / tile_bytes; }

MMAOPS_INLINE VecF32 multiply_add(VecF32 a, VecF32 b, VecF32 c) { return a * b + c; }
MMAOPS_INLINE bool any(VecI32 mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// Each converts kLanes integers.
MMAOPS_INLINE VecI32 widen(const uint8_t* p) { return VecI32{p[0], p[1], p[2], p[3]}; }
MMAOPS_INLINE VecI32 widen(const int8_t* p) { return VecI32{p[0], p[1], p[2], p[3]}; }
MMAOPS_INLINE VecI32 widen(HalfVecU16 x) { return __builtin_convertvector(x, VecI32); }

// Each lane must hold an int16.
MMAOPS_INLINE HalfVecU16 narrow(VecI32 x) { return __builtin_convertvector(x, HalfVecU16); }

MMAOPS_INLINE HalfVecU16 widen_to_halves(const int8_t* p) { return narrow(widen(p)); }

// The low or the high byte of each 16 bits, as a signed integer, times 128.
MMAOPS_INLINE VecU16 scale_byte(VecU16 x, bool high) {
  return VecU16(VecI16(high ? x : x << 8) >> 1) & 0xff80;
}

// Each index is below 16, and `table` repeats its 16 entries across the vector.
[[gnu::const]] MMAOPS_NOINLINE VecU8 lookup_bytes(VecU8 table, VecU8 indices) {
  VecU8 entries;
  for (int i = 0; i < 16; ++i) entries[i] = table[indices[i]];
  return entries;
}

// Entries of a table of 16, by the low four bits of each lane.
MMAOPS_INLINE VecF32 lookup_floats(const float* table, VecI32 indices) {
  indices &= 15;
  return VecF32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

MMAOPS_INLINE VecF32 from_float16(HalfVecU16 half) {
  const VecI32 bits = widen(half), magnitude = bits & 0x7fff;
  const VecI32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const VecI32 subnormal = VecI32(to_floats(magnitude) * 0x1p-24f);
  return VecF32((magnitude < 0x400 ? subnormal : normal) | VecI32(VecU32(bits ^ magnitude) << 16));
}

// Rounds to nearest, ties to even.
MMAOPS_INLINE HalfVecU16 to_float16(VecF32 x) {
  const VecU32 magnitude = VecU32(x) & 0x7fffffff;
  const VecU32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // In a sum with 0.5 one ulp is 2^-24, as it is in a subnormal float16.
  const VecU32 subnormal = VecU32(VecF32(magnitude) + 0.5f) - (126 << 23);
  VecU32 half = magnitude < (113 << 23) ? subnormal : normal;
  half = magnitude >= (143 << 23) ? 0x7c00 : half;
  half = magnitude > (255 << 23) ? 0x7e00 : half;
  return narrow(VecI32(half | (VecU32(x) >> 16 & 0x8000)));
}

struct PortableDot {
  static constexpr int kLaneK = 2, kStrips = 1, kUnpackRows = 2, kCachedRows = 2, kRowChains = 2;
  static constexpr bool kUsesWinograd = false;

  using Accumulator = TileVecI32;
  static MMAOPS_INLINE VecI32 get_sums(const Accumulator& accumulator, int v) {
    return accumulator[v];
  }

  static MMAOPS_INLINE VecI32 broadcast(const int16_t* a) { return VecI32{} + load<int32_t>(a); }

  static MMAOPS_INLINE void accumulate(Accumulator& accumulator, const TileVecI32& codes,
                                       VecI32 a) {
    const VecI32 low = VecI32(VecU32(a) << 16) >> 16, high = a >> 16;
    for (int v = 0; v < kTileVectors; ++v) {
      accumulator[v] += (codes[v] & 0xffff) * low + (codes[v] >> 16) * high;
    }
  }
};

// The exact integer product of one tile: kRows rows of 16-bit activations, by kStrips strips of 16
// columns, over one IntegerBlock of k. The kernels see no smaller unit, so how rows, columns and k
// map to instructions, and where the accumulators are held, is up to the instruction set.
//
//   kLaneK                 codes in each 32-bit lane of a Fragment: 2 of 16 bits, or 4 signed bytes
//   kStrips                1 or 2
//   kUnpackRows            the largest kRows of `multiply` and `multiply_and_cache`; at least 2
//   kCachedRows            the largest kRows of `multiply_cached`
//   kSubtractsZeroPoints   whether the last two return products of (code - zero point)
//   kHasRowCorrection      whether `multiply_cached` needs `compute_row_correction` of each row
//
//   Block                  IntegerBlock<kStrips>
//   Fragment               kLaneK of k for every column, as a decoder's `unpack_tile` produces it;
//                          `for_each_vector` visits its vectors
//   Accumulator<kRows>     starts as {}; `get_sums(row, strip, vector)` reads the result
//   CodeCache              the codes of blocks that add up to kBlockK, in any form
//                          that `multiply_cached` prefers
//
//   multiply               unpacks a block's codes and multiplies them
//   multiply_and_cache     does the same, and fills a CodeCache
//   multiply_cached        multiplies further rows by a CodeCache of whole tiles, or half of one
using IntegerMma = DotProductMma<PortableDot>;

// The same for one row of integers up to its kMaxInteger, if another instruction is faster there.
// It needs only kLaneK and `multiply`, which takes an IntegerMma::Accumulator<1>.
using SmallCodeMma = IntegerMma;

}  // namespace
}  // namespace mmaops::cpu
