// A packed weight whose values are small integers, times fixed-point activations. For each few
// strips of a slice:
//
//   for each segment of k:
//     convert its scales, zero points and offsets      block_parameters.h
//     multiply                                         integer_main_loop.h
//   add the outliers                                   float_strip.h
//   estimate each row's error                          error_estimator.h
//   recompute the rows that exceed the tolerance       float_strip.h
#pragma once

#include "cpu/float_strip.h"
#include "cpu/integer_loop_selection.h"

namespace mmaops::cpu {
namespace {

// Requires tile_m <= kMaxIntegerRows, and a tile_k that is a multiple of kBlockK or all of k.
template <class Decoder>
class IntegerProduct {
 public:
  static constexpr bool kOverwritesAccumulators = false;

  IntegerProduct(const Params& p, Arena& arena)
      : p_(p),
        sizes_(p),
        activations_(p, arena, has_zero_points(p) ? 1 : get_shared_zero_point(p, kEncoding)),
        groups_(p, arena),
        estimator_(p, arena, kEncoding, decode_pair<Decoder>),
        norms_(arena.allocate<SegmentNorms>(kMaxWeightStreams *
                                            BlockSizes::get_max_segment_count(p.tile_k))) {}

  void prepare_activations(const Slice& slice) {
    loop_ = select_main_loop<Decoder>(p_, sizes_.block_k, slice.row_count);
    activations_.convert_slice(slice, sizes_, loop_.arrange_activations);
    groups_.select_slice(p_, sizes_, slice.k, slice.k_count);
  }

  MMAOPS_NOINLINE void accumulate(const Slice& slice) const {
    // The next strips start where these end in memory, so each stream is sequential.
    const int strip_count = ceil_div(slice.column_count, kTileColumns);
    const int spacing = ceil_div(strip_count, loop_.max_stream_count);
    IntegerOperands operands = create_operands(slice, spacing);
    ParameterSource& source = operands.source;
    for (int first = 0; first < spacing; ++first) {
      while (first + (source.stream_count - 1) * spacing >= strip_count) --source.stream_count;
      loop_.multiply(operands);
      for (int i = 0; i < source.stream_count; ++i) {
        const int column = (first + i * spacing) * kTileColumns;
        correct_strip({slice, source, i, column}, operands.segment_count);
      }
      source.first_index += get_group_index(p_, 1, 0);
      source.first_super_index += get_super_group_index(p_, 1, 0);
      operands.codes += get_strip_bytes<kBits>(p_), operands.accumulators.data += kTileColumns;
    }
  }

 private:
  static constexpr int kBits = Decoder::kBits;
  static constexpr IntegerEncoding kEncoding = Decoder::kIntegerEncoding;
  static constexpr int kMaxWeightStreams = 3;  // Every instruction set has the same workspace.
  static_assert(kWeightStreams <= kMaxWeightStreams);

  // Of the slice's first strip, and of those at multiples of `spacing` from it.
  IntegerOperands create_operands(const Slice& slice, int spacing) const {
    const i64 strip = slice.n / kTileColumns;
    const ParameterSource source{p_.scales,
                                 p_.zeros,
                                 p_.super_scales,
                                 p_.super_offsets,
                                 kEncoding,
                                 sizes_,
                                 groups_.get_indices(),
                                 slice.k,
                                 groups_.get_block_count(),
                                 kWeightStreams,
                                 groups_.get_first_index(p_, strip),
                                 get_super_group_index(p_, strip, 0),
                                 get_group_index(p_, spacing, 0),
                                 get_super_group_index(p_, spacing, 0),
                                 norms_};
    return {source,
            select_segment_converter(p_),
            get_tile<kBits>(p_, strip, slice.k),
            spacing * get_strip_bytes<kBits>(p_),
            spacing * kTileColumns,
            activations_.get_line(0, 0),
            activations_.get_scales(0),
            slice.accumulators,
            slice.row_count,
            int(ceil_div(slice.k_count, kTileK)),
            sizes_.count_segments(slice.k_count),
            get_shared_zero_point(p_, kEncoding),
            has_zero_points(p_),
            has_block_offsets(p_)};
  }

  MMAOPS_INLINE void correct_strip(const StripView& strip, int segment_count) const {
    for (int row = 0; row < strip.slice.row_count; ++row) {
      const OutlierList& outliers = activations_.get_outliers(row);
      if (outliers.count) add_outliers<Decoder>(p_, strip, row, outliers);
    }
    if (const RowMask rows = estimator_.find_inaccurate_rows(strip, segment_count,
                                                             activations_.get_rounding_errors())) {
      recompute_rows(p_, strip, rows, decode_strip<Decoder>, Decoder::kDefaultZeroPoint);
    }
  }

  const Params& p_;
  const BlockSizes sizes_;
  FixedPointActivations activations_;
  MainLoop loop_;  // For the row count of the prepared activations.
  BlockGroups groups_;
  const ErrorEstimator estimator_;
  SegmentNorms* const norms_;
};

}  // namespace
}  // namespace mmaops::cpu
