// The epilogue of a gated product: see Experts::up in common/params.h.
//
// Its accumulators come a packed tile of the gate, then the same tile of the up projection:
//
//   columns of the product   | gate 0..15 | up 0..15 | gate 16..31 | up 16..31 | ...
//   columns of the result    |         0..15         |          16..31         | ...
#pragma once

#include "gpu/epilogue.h"

namespace mmaops::gpu {

// A NaN passes each comparison.
MMAOPS_DEVICE float compute_gated(const Params& p, float gate, float up) {
  const float limit = p.experts.limit;
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  const bool is_silu = p.activation == Activation::kSilu;
  gate = is_silu ? gate * sigmoid(p.experts.alpha * gate) : activate(p.activation, gate, 0);
  return gate * (up + p.experts.up_offset);
}

// Takes `rows` of accumulators in shared memory to the result, kCount columns to a thread. They are
// the sum of `slice_count` copies, `slice_bytes` apart, and start at (m, n) of the product.
template <class C, int kColumns, int kCount>
MMAOPS_DEVICE void write_gated_rows(const Params& p, int rows, i64 m, i64 n, u32 slice_count = 1,
                                    int slice_bytes = 0) {
  constexpr int kTileN = C::Mma::kTileN, kPerRow = kColumns / 2 / kCount;
  static_assert(kColumns % (2 * kTileN) == 0 && kTileN % kCount == 0);
  const View &gate_bias = p.bias, &up_bias = p.experts.up_bias;
#pragma unroll 1
  for (int item = arch::thread_index(); item < rows * kPerRow; item += arch::thread_count()) {
    const u32 row = u32(item) / kPerRow, column = u32(item) % kPerRow * kCount;
    const i64 out_column = n / 2 + column, count = p.experts.gated_n - out_column;
    if (count <= 0) continue;
    const auto load_bias = [&](const View& bias) {
      EpilogueOperand<kCount> operand;
      operand.load(bias, bias.data + out_column * bias.col * get_element_bytes(bias), count);
      return operand;
    };
    const auto gate_operand = load_bias(gate_bias), up_operand = load_bias(up_bias);

    const int offset = row * kRowBytes<kColumns> + 4 * (column + column / kTileN * kTileN);
    float gate[kCount] = {}, up[kCount] = {};
#pragma unroll 1
    for (u32 slice = 0; slice < slice_count; ++slice) {
      const auto gate_words = arch::load_shared<4 * kCount>(offset + slice * slice_bytes);
      const auto up_words =
          arch::load_shared<4 * kCount>(offset + slice * slice_bytes + 4 * kTileN);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        gate[i] += get_float<float>(gate_words, i), up[i] += get_float<float>(up_words, i);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gate[i] = compute_gated(p, gate[i] + gate_operand.value(gate_bias, i, 0),
                              up[i] + up_operand.value(up_bias, i, 0));
    }
    using T = typename C::T;
    store_values<T>(p.out.data + ((m + row) * p.out.row + out_column) * kSize<T>, gate, count);
  }
}

}  // namespace mmaops::gpu
