// The plain layout of an encoding, as the compile hook finds it in a graph: one code per byte,
// contiguous along k, with [n, groups] scales, and zero points or offsets.
#pragma once

#include "cpu/group_parameters.h"
#include "cpu/tasks.h"

namespace mmaops::cpu {
namespace {

// Writes the weights of `count` codes, which is a multiple of kMinGroupSize.
template <class Decoder, class Code>
MMAOPS_INLINE void decode_run(const Params& p, const Code* codes, int count,
                              const Dequantizer<float> dequantizer, float* to) {
  const auto decode_all = [&](const auto& dequantize) MMAOPS_INLINED {
    const auto decode_fixed = [&](int first, auto length) MMAOPS_INLINED {
      MMAOPS_UNROLL for (int i = 0; i < length.value; i += kLanes) {
        store(to + first + i, dequantize(Decoder::decode(widen(codes + first + i))));
      }
    };
    const int full_count = count & -kTileK;
    for (int k = 0; k < full_count; k += kTileK) decode_fixed(k, Constant<kTileK>{});
    if (full_count < count) decode_fixed(full_count, Constant<kMinGroupSize>{});
  };
  if (p.has_offsets || has_global_scale(p)) {
    decode_all([&](VecF32 x) MMAOPS_INLINED { return dequantizer.apply(x); });
  } else {
    decode_all([&](VecF32 x) MMAOPS_INLINED { return dequantizer.apply_scale(x); });
  }
}
static_assert(kTileK == 2 * kMinGroupSize && kMinGroupSize % kLanes == 0);

// Writes [row_count, k_count] of the weight, from its element (n, k), as float32.
template <class Decoder>
void decode_rows(const Params& p, i64 n, i64 k, int row_count, int k_count, FloatRows to) {
  const Matrix scales = to_matrix(p.scales), zeros = to_matrix(p.zeros);
  const auto* codes = reinterpret_cast<const typename Decoder::PlainCode*>(p.b.data);
  for (int i = 0; i < row_count; ++i) {
    const auto* row = codes + (n + i) * p.b.row + k;
    for (int byte = 0; byte < k_count; byte += kLineBytes) {
      prefetch(row, row_count * p.b.row + byte);
    }
    for_each_group(p.group_size, k, k_count, [&](i64 group, int begin, int count) {
      const float zero = zeros.data ? zeros.at(n + i, group) : 0;
      const Dequantizer<float> dequantizer{p.has_offsets ? 0 : zero, scales.at(n + i, group), 1,
                                           p.has_offsets ? zero : kAbsentOffset};
      decode_run<Decoder>(p, row + begin, count, dequantizer, to[i] + begin);
    });
  }
}

// A `decode_rows`, or null if b is dense. As a pointer, it lets all decoders share one inner loop.
using RowDecoder = void (*)(const Params&, i64, i64, int, int, FloatRows);

// Inner or Gemm, on plain codes.
template <class Product, class Decoder>
struct WithDecoder : Product {
  WithDecoder(const Params& p, Arena& arena) : Product(p, arena, decode_rows<Decoder>) {}
};

}  // namespace
}  // namespace mmaops::cpu
