// What IntegerProduct computes in float32: outliers, samples of the weights, and rows whose
// rounding error is too large.
#pragma once

#include "cpu/decoders.h"
#include "cpu/error_estimator.h"

namespace mmaops::cpu {
namespace {

template <class Decoder>
MMAOPS_INLINE VecF32 decode_at(const char* tiles, uint64_t k, int v) {
  return Decoder::decode(load_codes<Decoder::kBits>(tiles, k, v));
}

template <class Decoder>
MMAOPS_NOINLINE void add_outliers(const Params& p, const StripView& strip, int row,
                                  const OutlierList& outliers) {
  const i64 strip_index = strip.get_index();
  const char* tiles = get_tile<Decoder::kBits>(p, strip_index, 0);
  const auto get_position = [&](int i) { return strip.slice.k + outliers.positions[i]; };
  TileVecF32 partial = {};
  for (int i = 0; i < outliers.count;) {
    const i64 index = get_position(i) / p.group_size, group_end = (index + 1) * p.group_size;
    const FloatGroup group(p, strip_index, index, Decoder::kDefaultZeroPoint);
    do {
      const i64 k = get_position(i);
      const VecF32 x =
          splat(i < OutlierList::kCachedValues ? outliers.values[i]
                                               : strip.slice.a.at(row, get_source_column(p, k)));
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const VecF32 weights = group.get_vector(v).apply(decode_at<Decoder>(tiles, k, v));
        partial[v] = multiply_add(x, weights, partial[v]);
      }
    } while (++i < outliers.count && get_position(i) < group_end);
  }
  float* to = strip.get_accumulators(row);
  for (int v = 0; v < kTileVectors; ++v) {
    store(to + v * kLanes, load_vector(to + v * kLanes) + partial[v]);
  }
}

// A PairDecoder.
template <class Decoder>
void decode_pair(const Params& p, i64 strip, uint64_t k, TileVecF32 (&values)[2]) {
  const char* tiles = get_tile<Decoder::kBits>(p, strip, 0);
  MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    values[0][v] = decode_at<Decoder>(tiles, k & ~1, v);
    values[1][v] = decode_at<Decoder>(tiles, k | 1, v);
  }
}

// Overwrites the accumulators of `rows` with their products over all of k.
MMAOPS_NOINLINE void recompute_rows(const Params& p, const StripView& strip, RowMask rows,
                                    StripDecoder decode_strip, int default_zero_point) {
  constexpr int kChains = 4;  // Independent partial accumulators, which hide the latency.
  for (i64 first_k = 0; first_k < p.k; first_k += kBlockK) {
    const int k_count = min<i64>(kBlockK, p.k - first_k);
    const int padded_count = round_up(k_count, kMinGroupSize);
    TileVecF32 weights[kBlockK];
    decode_strip(p, strip.get_index(), first_k, padded_count,
                 {reinterpret_cast<float*>(weights), kTileColumns});
    for_each_group(p.group_size, first_k, padded_count, [&](i64 index, int begin, int count) {
      const FloatGroup group(p, strip.get_index(), index, default_zero_point);
      for (int v = 0; v < kTileVectors; ++v) {
        const Dequantizer<VecF32> dequantizer = group.get_vector(v);
        for (int k = begin; k < begin + count; ++k) {
          weights[k][v] = dequantizer.apply(weights[k][v]);
        }
      }
    });

    for_each_row(rows, [&](int row) {
      float a[kBlockK];
      load_padded_row(p, strip.slice.a.offset_by(row, 0), first_k, k_count, a);
      VecF32 partial[kTileVectors][kChains] = {};
      for (int k = 0; k < padded_count; k += kChains) {
        MMAOPS_UNROLL for (int i = 0; i < kChains * kTileVectors; ++i) {
          const int chain = i / kTileVectors, v = i % kTileVectors;
          partial[v][chain] =
              multiply_add(splat(a[k + chain]), weights[k + chain][v], partial[v][chain]);
        }
      }
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        float* to = strip.get_accumulators(row) + v * kLanes;
        const VecF32 sum = (partial[v][0] + partial[v][1]) + (partial[v][2] + partial[v][3]);
        store(to, first_k ? load_vector(to) + sum : sum);
      }
    });
  }
}

}  // namespace
}  // namespace mmaops::cpu
