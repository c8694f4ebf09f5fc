// SmallCodeMma (see portable.h) for an instruction set that multiplies unsigned by signed bytes,
// and adds each two products into 16 bits. Activations are split into two byte planes, so there are
// as many multiplications as with 16-bit operands, but codes are unpacked only to bytes. `Bytes`
// defines:
//
//   multiply_bytes(unsigned, signed)   the sums of two products, in 16 bits
//   multiply_pairs(x, y)               the same of 16-bit operands, in 32 bits
#pragma once

#include "cpu/isa/integer_block.h"

namespace mmaops::cpu {
namespace {

template <class Bytes>
struct BytePlaneMma {
  static constexpr int kLaneK = 4, kStrips = 1;
  static constexpr int kMaxInteger = 31;  // With more, widening the sums costs more than is saved.

  using Block = IntegerBlock<kStrips>;

  template <class Fragments, class Accumulator>
  static MMAOPS_INLINE void multiply(const Block& block, int prefetch_bytes,
                                     Accumulator& accumulator) {
    constexpr int kTileSteps = Fragments::kTileSpan / kLaneK;
    constexpr int kSteps = INT16_MAX / (2 * 128 * Fragments::kMaxInteger);  // Before an overflow.
    i64 tile = 0;
    do {
      VecI16 sums[2][kTileVectors];
      const auto multiply_step = [&](int step, const TileVecI32(&codes)[1]) MMAOPS_INLINED {
        MMAOPS_UNROLL for (int plane = 0; plane < 2; ++plane) {
          const int16_t* a = block.activations + tile * block.activation_stride + step * kLaneK;
          const VecI32 bytes = Bytes::broadcast(a + plane * kLaneK / 2);
          MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            VecI16& sum = sums[plane][v];
            const VecI16 product = Bytes::multiply_bytes(codes[0][v], bytes);
            sum = step % kSteps ? sum + product : product;
            Bytes::keep_order(sum);
            if ((step + 1) % kSteps && step + 1 < kTileSteps) continue;
            const VecI16 weight = plane ? VecI16{} + 256 : VecI16{} + 1;
            accumulator.rows[0][0][v] += Bytes::multiply_pairs(sum, weight);
          }
        }
      };
      Fragments::template unpack_tile<1>(block.codes, tile, prefetch_bytes, multiply_step);
    } while (++tile < block.tile_count);
  }
};

}  // namespace
}  // namespace mmaops::cpu
