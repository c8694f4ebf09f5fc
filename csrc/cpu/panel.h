// The inner loop of float32 and bfloat16 products in which a lane is a column of the result: each
// step broadcasts an element of a against consecutive columns of b.
#pragma once

#include "cpu/matmul.h"

namespace mmaops::cpu {
namespace {

// Each run of this many k has its own partial accumulator, which keeps long sums accurate. A panel
// of this length, in float32, fills half of L1.
constexpr int kPanelK = 128;
constexpr int kPanelRows = min(kFloatAccumulators / kTileVectors, 8);

// Where an inner loop reads b. With many rows, the first few convert it into L1 for the rest.
enum class PanelSource { kConvert, kConvertAndCache, kCached };

// Columns of b. Strides count elements.
template <class T>
struct Panel {
  const T* data;
  i64 tile_stride, k_stride;
  i64 prefetch_bytes = 0;  // From each element to one of a later panel.
};

// What one pass over a panel prefetches. Strides count bytes.
struct Prefetcher {
  const void* base;
  i64 offset, tile_stride, k_stride;

  template <class T>
  explicit Prefetcher(const Panel<T>& b)
      : base(b.data),
        offset(b.prefetch_bytes),
        tile_stride(b.tile_stride * sizeof(T)),
        k_stride(b.k_stride * sizeof(T)) {}

  MMAOPS_INLINE void prefetch_line(int tile, int k) const {
    prefetch(base, offset + tile * tile_stride + k * k_stride);
  }
};

// A packed tile's cache line holds one k for 16 columns and then the next k. Interleaving the two
// halves gives BFloat16Pairs.
enum class PlanarPair : uint32_t {};

struct Interleave {
  static constexpr int get_source_lane(int i) { return i / 2 + i % 2 * kLanes; }
};

MMAOPS_INLINE VecU16 load_vector(const PlanarPair* p) {
  const VecU16 line = load<VecU16>(p);
  return shuffle<Interleave>(line, line);
}
static_assert(!kHasPairProduct || kTileVectors == 1);

// How much of a panel to multiply. A tile after an odd last one may be read, and accumulated too.
struct PanelExtent {
  int tile_count, k_count;
  bool is_first;                  // Along k: it overwrites the accumulators.
  const float* scales = nullptr;  // Of each column, if its products are to be scaled.

  PanelExtent(int tile_count, int k_count, const float* scales)
      : tile_count(tile_count), k_count(k_count), is_first(false), scales(scales) {}

  // `k` is relative to the slice.
  PanelExtent(const Slice& s, int k, int column_count, int max_k_count = kPanelK)
      : tile_count(ceil_div(column_count, kTileColumns)),
        k_count(min(max_k_count, s.k_count - k)),
        is_first(s.k + k == 0) {}
};

// accumulators += a @ b, for a of [kRows][kPanelK]. If A is BFloat16Pair, k counts pairs.
template <int kRows, PanelSource kSource, class A, class T>
MMAOPS_NOINLINE void accumulate_rows(const A* a, const Panel<T>& panel, const PanelExtent& extent,
                                     FloatRows accumulators, const Prefetcher prefetcher,
                                     A* cache = nullptr) {
  // Two tiles at once if the registers allow: few rows need the independent accumulators.
  constexpr int kTiles = 2 * kRows * kTileVectors <= kFloatAccumulators ? 2 : 1;
  constexpr int kVectors = kTiles * kTileVectors;
  const T* data = panel.data;
  const i64 tile_stride = panel.tile_stride, k_stride = panel.k_stride;
  const auto [tile_count, k_count, is_first, scales] = extent;
  for (int tile = 0; tile < tile_count; tile += kTiles) {
    VecF32 partial[kRows][kVectors] = {};
    const T* column = data + tile * tile_stride;
    _Pragma("GCC unroll 2") for (int k = 0; k < k_count; ++k) {
      if constexpr (kSource != PanelSource::kConvert) {
        // Prefetches the next rows of a, spread over both tiles' steps.
        constexpr int kStepBytes = kRows * sizeof(A) * kTiles / 2;
        prefetch(a + kRows * kPanelK, (tile * kPanelK + k) * kStepBytes);
      }
      VectorOf<A> x[kVectors];
      MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        const T* from =
            column + k * k_stride + v / kTileVectors * tile_stride + v % kTileVectors * kLanes;
        if (v % kTileVectors == 0) prefetcher.prefetch_line(tile + v / kTileVectors, k);
        x[v] = load_vector(from);
        if constexpr (kSource == PanelSource::kConvertAndCache) {
          store(cache + k * kPanelColumns + tile * kTileColumns + v * kLanes, x[v]);
        }
      }
      MMAOPS_UNROLL for (int row = 0; row < kRows; ++row) {
        const VectorOf<A> y = splat(a[row * kPanelK + k]);
        MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
          partial[row][v] = multiply_add(y, x[v], partial[row][v]);
        }
      }
    }
    MMAOPS_UNROLL for (int row = 0; row < kRows; ++row) {
      float* to = accumulators[row] + tile * kTileColumns;
      if (kSource == PanelSource::kCached && scales) {
        MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
          const VecF32 scale = load_vector(scales + tile * kTileColumns + v * kLanes);
          partial[row][v] = multiply_add(partial[row][v], scale, load_vector(to + v * kLanes));
        }
      } else if (!is_first) {
        MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
          partial[row][v] += load_vector(to + v * kLanes);
        }
      }
      MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, partial[row][v]);
    }
  }
}

// The same for any number of rows, rereading b for each kPanelRows.
template <PanelSource kSource, class A, class T>
MMAOPS_INLINE void accumulate_all_rows(const A* a, int row_count, const Panel<T>& b,
                                       const PanelExtent& extent, FloatRows accumulators,
                                       Prefetcher prefetcher) {
  for (int row = 0; row < row_count; row += kPanelRows) {
    dispatch_count<kPanelRows>(row_count - row, [&](auto count) {
      accumulate_rows<count, kSource>(a + row * kPanelK, b, extent, accumulators.offset_by(row, 0),
                                      prefetcher);
    });
    if (kSource == PanelSource::kCached) prefetcher.offset += extent.k_count * prefetcher.k_stride;
  }
}

// The same for one or two tiles, which the first few rows convert for the rest.
template <class A, class T>
void accumulate_panel(const A* a, int row_count, const Panel<T>& b, const PanelExtent& extent,
                      FloatRows accumulators) {
  Prefetcher prefetcher(b);
  if (row_count <= kPanelRows) {
    return accumulate_all_rows<PanelSource::kConvert>(a, row_count, b, extent, accumulators,
                                                      prefetcher);
  }
  alignas(kLineBytes) A cache[kPanelK * kPanelColumns];
  const Panel<A> converted{cache, kTileColumns, kPanelColumns};
  // If the next panel is contiguous, each pass prefetches a part of it, so that none stalls.
  const bool is_contiguous = b.k_stride == kTileColumns;
  if (is_contiguous) {
    prefetcher.k_stride = ceil_div(prefetcher.k_stride, ceil_div(row_count, kPanelRows));
  }
  accumulate_rows<kPanelRows, PanelSource::kConvertAndCache>(a, b, extent, accumulators, prefetcher,
                                                             cache);
  if (!is_contiguous) prefetcher.k_stride = 0;  // The first pass prefetched it all.
  prefetcher.offset += extent.k_count * prefetcher.k_stride;
  accumulate_all_rows<PanelSource::kCached>(a + kPanelRows * kPanelK, row_count - kPanelRows,
                                            converted, extent,
                                            accumulators.offset_by(kPanelRows, 0), prefetcher);
}

// a in float32 or BFloat16Pairs, in the order that panels read it: [k / kPanelK][row][kPanelK].
class PanelActivations {
 public:
  static constexpr bool kOverwritesAccumulators = true;

  PanelActivations(const Params& p, Arena& arena, bool pairs)
      : uses_pairs_(pairs), a_(arena.allocate<float>(p.tile_m * round_up(p.tile_k, kPanelK))) {}

  void prepare_activations(const Slice& s) {
    const int k_per_lane = uses_pairs_ ? 2 : 1, k_count = s.k_count / k_per_lane;
    for (int k = 0; k < k_count; k += kPanelK) {
      const Matrix from = s.a.offset_by(0, s.k + k * k_per_lane);
      const FloatRows to{get_activations<float>(s, k), kPanelK};
      const int count = min(kPanelK, k_count - k);
      uses_pairs_ ? load_pairs(from, s.row_count, count, to)
                  : load_block(from, s.row_count, count, to);
    }
  }

 protected:
  template <class A>
  A* get_activations(const Slice& s, int k) const {
    return reinterpret_cast<A*>(a_) + i64{k} / kPanelK * kPanelK * s.row_count + k % kPanelK;
  }

  // The slice, with k counting pairs.
  static Slice to_pair_units(Slice s) {
    s.k /= 2, s.k_count /= 2;
    return s;
  }

  const bool uses_pairs_;

 private:
  float* const a_;
};

}  // namespace
}  // namespace mmaops::cpu
