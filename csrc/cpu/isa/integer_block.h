// The operands of IntegerMma, which are the same for every instruction set.
#pragma once

#include "cpu/isa/vectors.h"

namespace mmaops::cpu {
namespace {

constexpr int kBlockK = 128;  // The longest K block: its activations share one scale.

// One row's share of a K block.
struct ActivationScale {
  float step;
  int sum;              // Of the block's integers; times the zero point, if all columns share one.
  float scaled_sum;     // Of its values: what an offset multiplies.
  uint32_t correction;  // IntegerMma::compute_row_correction.
};

// A K block of some rows of activations and kStrips strips of the weight.
template <int kStrips>
struct IntegerBlock {
  const char* codes[kStrips];     // Each strip's first tile.
  const int16_t* activations;     // [tile][row][kTileK], from the first k of the block.
  i64 activation_stride;          // In elements, from one tile to the next.
  const ActivationScale* scales;  // One per row.
  unsigned cache_k;               // Its position in a CodeCache.
  int tile_count;                 // Along k, at least 1. A block of half a tile has 1.
};

// Permutes the bytes of eight activations into the order of the parts of a word of codes.
template <int kLaneK, int kParts>
struct ActivationOrder {
  static_assert(8 % (kParts * kLaneK) == 0, "a word's activations must lie in one shuffle");

  static constexpr int get_source_lane(int byte) {
    const int step = byte / (2 * kLaneK), offset = byte % (2 * kLaneK);
    const int element = kLaneK == 2 ? offset / 2 : offset % 4;
    const int plane = kLaneK == 2 ? offset % 2 : offset / 4;
    const int k = (step / kParts * kLaneK + element) * kParts + step % kParts;
    return 2 * k + plane;
  }
};

// Converts `tile_count` lines of one row in place to an a operand. If kLaneK is 4, each four
// activations become their four low bytes and then their four high bytes, all signed.
template <int kLaneK, int kParts>
void arrange_activations(int16_t* line, i64 stride, int tile_count) {
  struct Order {
    static constexpr int get_source_lane(int byte) {
      return byte / 16 * 16 + ActivationOrder<kLaneK, kParts>::get_source_lane(byte % 16);
    }
  };
  for (int tile = 0; tile < tile_count; ++tile, line += stride) {
    MMAOPS_UNROLL for (int i = 0; i < kTileK; i += 2 * kLanes) {
      VecU16 x = load<VecU16>(line + i);
      if constexpr (kLaneK == 4) x = (x + 128) ^ 128;
      store(line + i, shuffle<Order>(VecU8(x), VecU8(x)));
    }
  }
}

using ActivationArranger = void (*)(int16_t*, i64, int);

}  // namespace
}  // namespace mmaops::cpu
