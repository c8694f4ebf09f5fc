// IntegerMma (see portable.h) for an instruction set whose integer instruction multiplies one row
// of activations by a vector of columns. `Dot` defines:
//
//   kLaneK, kStrips, kUnpackRows, kCachedRows   as IntegerMma does
//   kUsesWinograd                               see below
//   kRowChains                                  if kLaneK is 2: see `multiply_one_row`
//   Accumulator, get_sums(accumulator, v)       one row by the 16 columns of a strip
//   broadcast(activations)                      kLaneK activations, for every column
//   accumulate(accumulator, codes, broadcast)   adds each column's kLaneK products
//
// With kUsesWinograd, rows that read cached codes take two steps in one product, which trades half
// of the multiplications for additions:
//
//   a0 c0 + a1 c1  =  (a0 + c1) (a1 + c0)  -  a0 a1  -  c0 c1
//
// The second term depends only on the row and the third only on the column, so each is summed once.
// Intermediate values wrap around, and the result is exact.
#pragma once

#include "cpu/isa/integer_block.h"

namespace mmaops::cpu {
namespace {

template <class Dot>
class DotProductMma {
  static constexpr bool kUsesWinograd = Dot::kUsesWinograd;
  static_assert(!kUsesWinograd || (Dot::kLaneK == 2 && kTileVectors == 1));
  using RowAccumulator = typename Dot::Accumulator[Dot::kStrips];

 public:
  static constexpr int kLaneK = Dot::kLaneK, kStrips = Dot::kStrips;
  static constexpr int kUnpackRows = Dot::kUnpackRows, kCachedRows = Dot::kCachedRows;
  static constexpr bool kSubtractsZeroPoints = kUsesWinograd;  // Both need spare adders.
  static constexpr int kMaxInteger = 255;
  static constexpr bool kHasRowCorrection = kUsesWinograd;

  using Block = IntegerBlock<kStrips>;
  using Fragment = TileVecI32[kStrips];

  template <int kRows>
  struct Accumulator {
    RowAccumulator rows[kRows];
    MMAOPS_INLINE VecI32 get_sums(int row, int strip, int v) const {
      return Dot::get_sums(rows[row][strip], v);
    }
  };

  struct CodeCache {
    Fragment steps[kBlockK / kLaneK];
    VecU32 column_corrections[kBlockK / kMinGroupSize][kStrips];  // Winograd's third term.
  };

  // Calls f(strip, vector) for each vector of a Fragment.
  template <class F>
  static MMAOPS_INLINE void for_each_vector(const F& f) {
    MMAOPS_UNROLL for (int i = 0; i < kStrips * kTileVectors; ++i) {
      f(i / kTileVectors, i % kTileVectors);
    }
  }

  // Winograd's second term: the sum of each even step's activations times the next step's.
  static MMAOPS_INLINE uint32_t compute_row_correction(const int16_t* line, i64 stride,
                                                       int k_count) {
    typename Dot::Accumulator accumulator = {};
    for (int k = 0; k < k_count; k += kTileK, line += stride) {
      TileVecI32 steps = {};
      k_count < kTileK ? store(steps, load<HalfVecU16>(line)) : store(steps, load<VecI32>(line));
      Dot::accumulate(accumulator, steps, shuffle<SwapLanes<1>>(steps[0], steps[0]));
    }
    return sum_lanes<2>(VecU32(Dot::get_sums(accumulator, 0)))[0];
  }

  template <class Fragments, int kRows>
  static MMAOPS_INLINE void multiply(const Block& block, int prefetch_bytes,
                                     Accumulator<kRows>& accumulator) {
    if constexpr (kRows == 1 && kLaneK == 2) {
      multiply_one_row<Fragments>(block, prefetch_bytes, accumulator.rows[0]);
    } else {
      i64 tile = 0;
      do {
        Fragments::template unpack_tile<1>(block.codes, tile, prefetch_bytes,
                                           [&](int step, const Fragment& codes) MMAOPS_INLINED {
                                             multiply_rows(accumulator, codes, block, tile, step);
                                           });
      } while (++tile < block.tile_count);
    }
  }

  template <class Fragments, int kRows>
  static MMAOPS_INLINE void multiply_and_cache(const Block& block, int prefetch_bytes,
                                               const Fragment& zero_points, CodeCache& cache,
                                               Accumulator<kRows>& accumulator) {
    RowAccumulator corrections = {};
    i64 tile = 0;
    do {
      prefetch_next_rows<kRows>(block, tile);
      Fragment* steps = cache.steps + block.cache_k / kLaneK + tile * kTileSteps;
      const auto multiply_step = [&](int step, Fragment& codes) MMAOPS_INLINED {
        for_each_vector([&](int strip, int v) MMAOPS_INLINED {
          if (kSubtractsZeroPoints) {
            codes[strip][v] =
                VecI32(VecU16(codes[strip][v]) - VecU16(zero_points[strip][v] * 0x10001));
          }
          steps[step][strip][v] = codes[strip][v];
        });
        if (kUsesWinograd && step % 2) {
          for_each_vector([&](int strip, int) MMAOPS_INLINED {
            Dot::accumulate(corrections[strip], codes[strip], steps[step - 1][strip][0]);
          });
        }
        multiply_rows(accumulator, codes, block, tile, step);
      };
      Fragments::template unpack_tile<1>(block.codes, tile, prefetch_bytes, multiply_step);
    } while (++tile < block.tile_count);
    if constexpr (kUsesWinograd) {
      for_each_vector([&](int strip, int) MMAOPS_INLINED {
        cache.column_corrections[block.cache_k / kMinGroupSize][strip] =
            VecU32(Dot::get_sums(corrections[strip], 0));
      });
    }
  }

  template <int kTileSpan, int kRows>
  static MMAOPS_INLINE void multiply_cached(const Block& block, const CodeCache& cache,
                                            Accumulator<kRows>& accumulator) {
    if constexpr (kUsesWinograd) {
      MMAOPS_UNROLL for (int row = 0; row < kRows; ++row) {
        for_each_vector([&](int strip, int v) MMAOPS_INLINED {
          accumulator.rows[row][strip][v] =
              VecI32(-cache.column_corrections[block.cache_k / kMinGroupSize][strip] -
                     block.scales[row].correction);
        });
      }
    }
    i64 tile = 0;
    do {
      prefetch_next_rows<kRows>(block, tile);
      const Fragment* steps = cache.steps + block.cache_k / kLaneK + tile * kTileSteps;
      MMAOPS_UNROLL for (int step = 0; step < kTileSpan / kLaneK; ++step) {
        if constexpr (!kUsesWinograd) {
          Fragment codes;
          for_each_vector([&](int strip, int v)
                              MMAOPS_INLINED { codes[strip][v] = steps[step][strip][v]; });
          multiply_rows(accumulator, codes, block, tile, step);
        } else if (step % 2 == 0) {
          multiply_rows_winograd(accumulator, steps + step, block, tile, step);
        }
      }
    } while (kTileSpan == kTileK && ++tile < block.tile_count);
  }

 private:
  static constexpr int kTileSteps = kTileK / kLaneK;

  static MMAOPS_INLINE VecI32 broadcast_step(const Block& block, i64 tile, int row, int step) {
    return Dot::broadcast(block.activations + tile * block.activation_stride + row * kTileK +
                          step * kLaneK);
  }

  // The activations of many rows do not fit in L1.
  template <int kRows>
  static MMAOPS_INLINE void prefetch_next_rows(const Block& block, i64 tile) {
    MMAOPS_UNROLL for (int row = 0; row < kRows; ++row) {
      prefetch(block.activations + tile * block.activation_stride,
               (kCachedRows + row) * kLineBytes);
    }
  }

  // With one row, unpacking is a third of the work. Parts of a word therefore keep their position,
  // each chain of accumulators sums those of one position, and only the sums are shifted.
  template <class Fragments>
  static MMAOPS_INLINE void multiply_one_row(const Block& block, int prefetch_bytes,
                                             RowAccumulator& accumulator) {
    constexpr int kChains = min(Dot::kRowChains, Fragments::kParts);
    RowAccumulator chains[kChains] = {};
    const auto merge_chains = [&]() MMAOPS_INLINED {
      MMAOPS_UNROLL for (int i = 0; i < kChains; ++i) {
        for_each_vector([&](int strip, int v) MMAOPS_INLINED {
          accumulator[strip][v] += chains[i][strip][v] >> Fragments::Parts::get_shift(i, kChains);
          chains[i][strip][v] = VecI32{};
        });
      }
    };
    i64 tile = 0;
    do {
      Fragments::template unpack_tile<kChains>(
          block.codes, tile, prefetch_bytes, [&](int step, const Fragment& codes) MMAOPS_INLINED {
            multiply_row(chains[step % kChains], codes, broadcast_step(block, tile, 0, step));
          });
      if (kChains > 2) merge_chains();  // The third would overflow within a block.
    } while (++tile < block.tile_count);
    if (kChains <= 2) merge_chains();
  }

  static MMAOPS_INLINE void multiply_row(RowAccumulator& accumulator, const Fragment& codes,
                                         VecI32 activations) {
    MMAOPS_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      Dot::accumulate(accumulator[strip], codes[strip], activations);
    }
  }

  template <int kRows>
  static MMAOPS_INLINE void multiply_rows(Accumulator<kRows>& accumulator, const Fragment& codes,
                                          const Block& block, i64 tile, int step) {
    MMAOPS_UNROLL for (int row = 0; row < kRows; ++row) {
      multiply_row(accumulator.rows[row], codes, broadcast_step(block, tile, row, step));
    }
  }

  template <int kRows>
  static MMAOPS_INLINE void multiply_rows_winograd(Accumulator<kRows>& accumulator,
                                                   const Fragment* codes, const Block& block,
                                                   i64 tile, int step) {
    const auto add_int16 = [](VecI32 y, VecI32 z)
                               MMAOPS_INLINED { return VecI32(VecU16(y) + VecU16(z)); };
    MMAOPS_UNROLL for (int row = 0; row < kRows; ++row) {
      const VecI32 a0 = broadcast_step(block, tile, row, step);
      const VecI32 a1 = broadcast_step(block, tile, row, step + 1);
      MMAOPS_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        Dot::accumulate(accumulator.rows[row][strip], {add_int16(a0, codes[1][strip][0])},
                        add_int16(a1, codes[0][strip][0]));
      }
    }
  }
};

}  // namespace
}  // namespace mmaops::cpu
