// A packed weight whose values are not evenly spaced, times float32 activations. For each run of k
// that lies in one group and one panel, in order:
//
//   accumulator += dot(activations, values) * scale
//
// Few rows decode codes in registers. For more, the values go to L1, where panel.h multiplies every
// row by them in the same order.
#pragma once

#include "cpu/decoders.h"
#include "cpu/group_parameters.h"
#include "cpu/panel.h"

namespace mmaops::cpu {
namespace {

template <class Decoder>
class PanelProduct : public PanelActivations {
 public:
  static constexpr bool kOverwritesAccumulators = false;

  PanelProduct(const Params& p, Arena& arena) : PanelActivations(p, arena, false), p_(p) {}

  void prepare_activations(const Slice& slice) {
    if (!p_.order.data) return PanelActivations::prepare_activations(slice);
    for (int k = 0; k < slice.k_count; k += kPanelK) {
      for (int row = 0; row < slice.row_count; ++row) {
        load_padded_row(p_, slice.a.offset_by(row, 0), slice.k + k, min(kPanelK, slice.k_count - k),
                        get_activations<float>(slice, k) + row * kPanelK);
      }
    }
  }

  void accumulate(const Slice& slice) const {
    pad_activations(slice);
    if (slice.row_count > kDecodeRows) return accumulate_many_rows(slice);
    dispatch_count<kDecodeRows>(
        slice.row_count, [&](auto count) MMAOPS_INLINED { accumulate_few_rows<count>(slice); });
  }

 private:
  static constexpr int kBits = Decoder::kBits, kCodesPerWord = kWordK<kBits>;
  static constexpr int kDecodeRows = min(kPanelRows * 2 / 3, 4);  // Decoding needs registers too.
  static constexpr int kPrefetchBytes = get_code_prefetch_bytes(kTileBytes<kBits>);
  static_assert(Decoder::kDefaultZeroPoint == 0 && kPanelK % kTileK == 0);

  // One run of k in one strip.
  struct Run {
    const char* tiles;  // The strip's first.
    TileVecF32 scale;
    FloatRows accumulators;
  };

  // Words are multiplied whole, and their codes past k are 0.
  void pad_activations(const Slice& slice) const {
    for (int row = 0; row < slice.row_count; ++row) {
      for (int k = slice.k_count; k % kCodesPerWord; ++k) {
        get_activations<float>(slice, k)[row * kPanelK] = 0;
      }
    }
  }

  // Calls f(runs, k, k_count) for each run of kStrips strips, `spacing` apart. Strips past the
  // slice's last are replaced by `first`, and their results are discarded.
  template <int kStrips, class F>
  MMAOPS_INLINE void for_each_run(const Slice& slice, int first, int spacing, const F& f) const {
    float discarded[kTileColumns] = {};
    Run runs[kStrips];
    i64 strips[kStrips];
    TileVecF32 factors[kStrips];
    for (int i = 0; i < kStrips; ++i) {
      const int column = (first + i * spacing) * kTileColumns;
      const bool exists = column < slice.column_count;
      strips[i] = slice.n / kTileColumns + first + exists * i * spacing;
      runs[i].tiles = get_tile<kBits>(p_, strips[i], 0);
      runs[i].accumulators =
          exists ? slice.accumulators.offset_by(0, column) : FloatRows{discarded, 0};
    }
    const int k_count = round_up(slice.k_count, kCodesPerWord);
    const auto visit_group = [&](i64 group, int begin, int count) MMAOPS_INLINED {
      for (int i = 0; i < kStrips; ++i) {
        if (begin == 0 || p_.super_groups > 1) {
          const i64 index = get_super_group_index(p_, strips[i], slice.k + begin);
          load_parameters(p_.super_scales, index, 1, factors[i]);
        }
        const i64 index = get_group_index(p_, strips[i], group);
        prefetch(p_.scales.data,
                 (index + kPrefetchGroups * kTileColumns) * get_element_bytes(p_.scales.dtype));
        load_parameters(p_.scales, index, 1, runs[i].scale);
        MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          runs[i].scale[v] *= factors[i][v] * Decoder::kWordUnit;
        }
      }
      for (int k = begin, end; k < begin + count; k = end) {
        end = min(begin + count, (k / kPanelK + 1) * kPanelK);
        f(runs, k, end - k);
      }
    };
    for_each_group(p_.group_size, slice.k, k_count, visit_group);
  }

  // Calls f(k - first_k, vector of the strips' columns, values), with each vector's k in order.
  template <int kStrips, class F>
  static MMAOPS_INLINE void decode_strips(const Run* runs, uint64_t first_k, int k_count,
                                          const F& f) {
    constexpr int kVectors = kStrips * kTileVectors;
    const char* tiles[kStrips];
    MMAOPS_UNROLL for (int i = 0; i < kStrips; ++i) {
      tiles[i] = runs[i].tiles + first_k / kTileK * kTileBytes<kBits>;
    }
    const uint64_t first_line = first_k % kTileK / kCodesPerWord;
    const auto load_words = [&](i64 line, int v) MMAOPS_INLINED {
      const char* from = tiles[v / kTileVectors];
      constexpr int kStoredLineBytes = kTileBytes<kBits> / kContainerBits<kBits>;
      const i64 ahead = (first_line + line) * kStoredLineBytes + kPrefetchBytes;
      if (v % kTileVectors == 0) prefetch(from, ahead);
      return load_container_words<kBits>(from, first_line + line, v % kTileVectors);
    };
    const auto decode_line = [&](i64 line, const auto& get_words) MMAOPS_INLINED {
      MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        decode_words<Decoder>(get_words(line, v), [&](int i, VecF32 values) MMAOPS_INLINED {
          f(line * kCodesPerWord + i, v, values);
        });
      }
    };
    const i64 line_count = k_count / kCodesPerWord;
    if constexpr (Decoder::kWordDecoding != WordDecoding::kStaged) {
      for (i64 line = 0; line < line_count; ++line) decode_line(line, load_words);
    } else {
      constexpr int kLead = 4;  // In lines, so that no load waits for its store.
      typename Decoder::StagedWords staged[kPanelK / kCodesPerWord][kVectors];
      for (i64 line = -kLead; line < line_count; ++line) {
        if (line + kLead < line_count) {
          MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
            Decoder::stage_words(load_words(line + kLead, v), staged[line + kLead][v]);
          }
        }
        if (line < 0) continue;
        decode_line(line, [&](i64 i, int v) -> const auto& { return staged[i][v]; });
      }
    }
  }

  template <int kRows, int kStrips>
  static MMAOPS_NOINLINE void multiply_run(const Run* runs, i64 first_k, int k_count,
                                           const float* a) {
    constexpr int kVectors = kStrips * kTileVectors;
    VecF32 partial[kRows][kVectors] = {};
    decode_strips<kStrips>(runs, first_k, k_count, [&](i64 k, int v, VecF32 values) MMAOPS_INLINED {
      MMAOPS_UNROLL for (int row = 0; row < kRows; ++row) {
        partial[row][v] = multiply_add(splat(a[row * kPanelK + k]), values, partial[row][v]);
      }
    });
    MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Run& run = runs[v / kTileVectors];
      MMAOPS_UNROLL for (int row = 0; row < kRows; ++row) {
        float* to = run.accumulators[row] + v % kTileVectors * kLanes;
        store(to, multiply_add(partial[row][v], run.scale[v % kTileVectors], load_vector(to)));
      }
    }
  }

  template <int kRows>
  MMAOPS_NOINLINE void accumulate_few_rows(const Slice& slice) const {
    // Several strips supply independent accumulators, and concurrent streams from memory.
    constexpr int kStrips =
        clamp(kFloatAccumulators / (Decoder::kWordDecoding == WordDecoding::kStaged ? 2 : 3) /
                  (kRows * kTileVectors),
              1, kWeightStreams);
    const int spacing = ceil_div(slice.column_count, kStrips * kTileColumns);
    for (int first = 0; first < spacing; ++first) {
      for_each_run<kStrips>(slice, first, spacing,
                            [&](const Run* runs, int k, int k_count) MMAOPS_INLINED {
                              multiply_run<kRows, kStrips>(runs, slice.k + k, k_count,
                                                           get_activations<float>(slice, k));
                            });
    }
  }

  MMAOPS_NOINLINE void accumulate_many_rows(const Slice& slice) const {
    constexpr int kStrips = kPanelColumns / kTileColumns;
    alignas(kLineBytes) float cache[kStrips][kPanelK * kTileColumns];
    const Panel<float> values{cache[0], kPanelK * kTileColumns, kTileColumns};
    for (int j = 0; j < slice.column_count; j += kPanelColumns) {
      for_each_run<kStrips>(
          slice, j / kTileColumns, 1, [&](const Run* runs, int k, int k_count) MMAOPS_INLINED {
            const float* a = get_activations<float>(slice, k);
            TileVecF32 scales[kStrips];
            for (int i = 0; i < kStrips; ++i) {
              decode_strips<1>(runs + i, slice.k + k, k_count,
                               [to = cache[i]](i64 step, int v, VecF32 x) MMAOPS_INLINED {
                                 store(to + step * kTileColumns + v * kLanes, x);
                               });
              MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) scales[i][v] = runs[i].scale[v];
            }
            const PanelExtent extent(kStrips, k_count, reinterpret_cast<const float*>(scales));
            accumulate_all_rows<PanelSource::kCached>(a, slice.row_count, values, extent,
                                                      slice.accumulators.offset_by(0, j),
                                                      Prefetcher(Panel<float>{cache[0], 0, 0}));
          });
    }
  }

  const Params& p_;
};

}  // namespace
}  // namespace mmaops::cpu
