// The dequantizing kernel writes b out as a plain [n, k] matrix, for the library or for autograd.
// A subgroup takes one K block of one tile.
//
// Config: as in operands.h, with an Fma intrinsic so that codes widen to float32; T is the result's
// type. kScattered: b is act-order.
#pragma once

#include "gpu/weights.h"

namespace mmaops::gpu {

template <class C>
MMAOPS_DEVICE void dequantize(const Params& p) {
  using T = typename C::T;
  using Mma = typename C::Mma;
  using Decoder = typename C::Decoder;
  using W = Weights<C>;
  constexpr int kTileK = C::kThreads / Mma::kLanes * C::kBlockK;
  static_assert(C::kTilesN == 1 && Decoder::kTerms == 1 && !C::kBatched);

  const int lane = u32(arch::thread_index()) % Mma::kLanes;
  const u32 tiles_k = ceil_div<u64>(p.k, kTileK), tile_k = arch::workgroup_x() % tiles_k;
  const u32 k_block = tile_k * (kTileK / C::kBlockK) + arch::subgroup_index<Mma::kLanes>();
  const i64 first_row = i64{arch::workgroup_x() / tiles_k} * Mma::kTileN;
  if (i64{k_block} * C::kBlockK >= p.k) return;

  RowUnits<C> units;
  units.load(p, first_row, 0, lane);
  W weights;
  WeightReader<C>(p, {p, 0}, first_row, lane).template load<true>(weights, k_block);
#pragma unroll
  for (int run = 0; run < W::kRuns; ++run) {
    typename W::Rows rows;
    weights.read_run_rows(0, run, rows);
    const auto fragment = weights.fragment(0, run, rows);
    const i64 k =
        i64{k_block} * C::kBlockK + run * Mma::kDepth + Mma::get_k_lane(lane) * kRunLength;
#pragma unroll
    for (int row = 0; row < Mma::kRows; ++row) {
      const i64 n = first_row + W::get_row(lane, row);
      if (n >= p.n || k >= p.k) continue;
      float values[kRunLength];
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        values[i] = get_float<typename Decoder::Decoded>(fragment, Mma::position(row, i));
        values[i] *= Decoder::get_unit();  // First, or a small scale would underflow.
        if constexpr (Decoder::kAddsOffset) {
          values[i] = arch::fma(values[i], rows[row].scale, rows[row].offset);
        } else if constexpr (Decoder::kScaled) {
          values[i] *= rows[row].scale;
        }
        values[i] *= units.get_global_scale(0, row);
      }
      char* to = p.out.data + n * p.out.row * kSize<T>;
      if constexpr (C::kScattered) {
#pragma unroll
        for (int i = 0; i < kRunLength; ++i) {
          if (k + i >= p.k) continue;
          arch::store<kSize<T>>(to + get_ordered_column(p, k + i) * kSize<T>,
                                {round_to<T>(values[i])});
        }
      } else {
        store_values<T>(to + k * kSize<T>, values, p.k - k);
      }
    }
  }
}

}  // namespace mmaops::gpu
