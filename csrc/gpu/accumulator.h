// A subgroup's accumulators, and the arithmetic of one K block.
#pragma once

#include "gpu/subnormal_safe_mma.h"
#include "gpu/weights.h"

namespace mmaops::gpu {

// A row of float32 accumulators in shared memory. One vector of padding staggers the rows over the
// banks.
template <int kColumns>
constexpr int kRowBytes = 4 * kColumns + kVectorBytes;

template <class C>
struct Accumulator {
  using W = Weights<C>;
  using Mma = typename C::Mma;
  using Decoder = typename C::Decoder;
  using Decoded = typename Decoder::Decoded;
  using Tiles = float[C::kTilesM][Mma::kAccumulators];
  static constexpr int kTilesPerLoad = 4;
  static constexpr bool kScalesAccumulators = Decoder::kScaled && !Decoder::kScalesWeights;
  // A step of a K block is a span, or a run if the decoder scales the weights.
  static constexpr int kSteps = Decoder::kScalesWeights ? W::kRuns : W::kSpans;
  static constexpr int kStepRuns = ceil_div(W::kRuns, kSteps);

  Tiles tiles[C::kTilesN] = {};
  RowUnits<C> units;  // The kernel loads them before `store_to_shared`.

  // `activations(tile, run)` is this lane's run of that tile of m. kLimitsLoads keeps the compiler
  // from reading all the runs first, and spilling them.
  template <bool kLimitsLoads = false, class Activations>
  MMAOPS_DEVICE void multiply_k_block(const W& weights, Activations activations) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      typename W::Rows rows[C::kTilesN];
#pragma unroll
      for (int n = 0; n < C::kTilesN; ++n) {
        if constexpr (Decoder::kScalesWeights) {
          weights.read_run_rows(n, step, rows[n]);
        } else {
          weights.read_rows(n, step, rows[n]);
        }
      }

      // A span is summed apart, so that its scale applies in float32 and no weight is rounded.
      Tiles unscaled[C::kTilesN] = {}, activation_sums = {};
      auto& accumulators = kScalesAccumulators ? unscaled : tiles;
      const int first_run = step * W::kRuns / kSteps;
#pragma unroll
      for (int i = 0; i < kStepRuns * Decoder::kTerms; ++i) {
        const int run = first_run + i / Decoder::kTerms, term = i % Decoder::kTerms;
        typename Mma::template Fragment<Decoded> w[C::kTilesN];
#pragma unroll
        for (int n = 0; n < C::kTilesN; ++n) w[n] = weights.fragment(n, run, rows[n], term);
#pragma unroll
        for (int m = 0; m < C::kTilesM; ++m) {
          const auto x = mask_to_span(activations(m, run), step);
#pragma unroll
          for (int n = 0; n < C::kTilesN; ++n)
            Mma::template multiply<Decoded>(accumulators[n][m], w[n], x);
          if constexpr (Decoder::kAddsOffset) {
            Mma::template multiply<Decoded>(activation_sums[m], create_ones(), x);
          }
          if (kLimitsLoads && (m % kTilesPerLoad == kTilesPerLoad - 1 || m == C::kTilesM - 1)) {
#pragma unroll
            for (int n = 0; n < C::kTilesN; ++n) pin(accumulators[n]);
            if constexpr (Decoder::kAddsOffset) pin(activation_sums);
          }
        }
      }
      if constexpr (kScalesAccumulators && Mma::kIsMfma && C::kTilesM == 1) {
        Mma::template interleave_decode<kStepRuns * Decoder::kTerms * C::kTilesN>();
      }
      if constexpr (kScalesAccumulators) {
#pragma unroll
        for (int n = 0; n < C::kTilesN; ++n) add_scaled(n, rows[n], unscaled[n], activation_sums);
      }
      // Or AMD's compiler would keep all the spans' accumulators live at once.
      if constexpr (kScalesAccumulators && kSteps > 2 && !Mma::kIsNvidia) {
#pragma unroll
        for (int n = 0; n < C::kTilesN; ++n) pin(tiles[n]);
      }
    }
  }

  MMAOPS_DEVICE static void pin(Tiles& accumulators) {
#pragma unroll
    for (int i = 0; i < C::kTilesM * Mma::kAccumulators; ++i)
      arch::pin(accumulators[i / Mma::kAccumulators][i % Mma::kAccumulators]);
  }

  // tiles[n] += unscaled * scale + activation_sums * offset
  MMAOPS_DEVICE void add_scaled(int n, const typename W::Rows& rows, const Tiles& unscaled,
                                const Tiles& activation_sums) {
#pragma unroll
    for (int m = 0; m < C::kTilesM; ++m) {
#pragma unroll
      for (int i = 0; i < Mma::kAccumulators; ++i) {
        const auto& row = rows[Mma::get_accumulator_row(i)];
        float& sum = tiles[n][m][i];
        sum = arch::fma(unscaled[m][i], row.scale, sum);
        if constexpr (Decoder::kAddsOffset) sum = arch::fma(activation_sums[m][i], row.offset, sum);
      }
    }
  }

  // Writes the tiles of m that start in [0, rows) into shared memory, as rows of kColumns at
  // `offset`. This subgroup's accumulators start at `first_row`, which may be negative, and
  // `first_column`.
  template <int kColumns>
  MMAOPS_DEVICE void store_to_shared(int lane, int offset, int first_row, int first_column,
                                     int rows) const {
#pragma unroll
    for (int m = 0; m < C::kTilesM; ++m) {
      const int tile_row = first_row + m * Mma::kTileM;
      if (tile_row < 0 || tile_row >= rows) continue;
#pragma unroll
      for (int n = 0; n < C::kTilesN; ++n) {
#pragma unroll
        for (int i = 0; i < Mma::kAccumulators; ++i) {
          float sum = tiles[n][m][i];
          if (!Mma::reduce_lanes(lane, sum)) continue;
          sum *= units.get(n, Mma::get_accumulator_row(i));
          const int row = tile_row + Mma::get_accumulator_m(lane, i);
          const int column =
              first_column + n * Mma::kTileN + W::get_row(lane, Mma::get_accumulator_row(i));
          arch::store_shared<4>(offset + row * kRowBytes<kColumns> + 4 * column,
                                {bit_cast<u32>(sum)});
        }
      }
    }
  }

 private:
  // A run of several spans is multiplied once for each, with zeros in the other spans' lanes.
  template <int kWords>
  MMAOPS_DEVICE static Words<kWords> mask_to_span(Words<kWords> run, int span) {
    if constexpr (kScalesAccumulators && W::kSpansPerRun > 1) {
      const bool is_in_span = W::get_lane_span() == span % W::kSpansPerRun;
#pragma unroll
      for (int i = 0; i < kWords; ++i) run[i] = is_in_span ? run[i] : 0;
    }
    return run;
  }

  // Weights of 1, in the decoder's unit.
  MMAOPS_DEVICE static auto create_ones() {
    typename Mma::template Fragment<Decoded> fragment = {};
#pragma unroll
    for (int i = 0; i < Mma::kRows * kRunLength; ++i) {
      set_bits<Decoded>(fragment, i, round_to<Decoded>(1 / Decoder::get_unit()));
    }
    return fragment;
  }
};

}  // namespace mmaops::gpu
