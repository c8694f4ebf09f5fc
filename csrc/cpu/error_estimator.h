// Finds the rows of a strip whose results the rounding of the activations leaves outside the
// tolerance: where products cancel, large activations meet zero weights, or the epilogue cancels.
//
// A result's error variance is the sum, over the segments of k, of the row's squared rounding
// error, times the column's SegmentNorms, times a gain: the mean square of the centered integers.
// A row is accepted by the first of three estimates that allows it. Each is lower and costlier than
// the one before, and all count every scale:
//
//        rounding error         gain
//   1    the worst segment's    that of the largest integer
//   2    each segment's own     that of kBudgetShare of half the range, or more if samples show it
//   3    each segment's own     sampled in each segment
//
// The first two assume that errors add up coherently, and the third measures how far they do.
#pragma once

#include "cpu/fixed_point.h"

namespace mmaops::cpu {
namespace {

constexpr int kMaxIntegerRows = 64;
using RowMask = uint64_t;

template <class F>
MMAOPS_INLINE void for_each_row(RowMask rows, const F& f) {
  for (; rows; rows &= rows - 1) f(__builtin_ctzll(rows));
}

// One strip of one slice.
struct StripView {
  const Slice& slice;
  const ParameterSource& source;
  int stream;
  int column;  // Within the task.

  TileVecF32& get_norms(int segment) const { return source.get_norms(segment, stream).columns; }
  i64 get_index() const { return (slice.n + column) / kTileColumns; }
  float* get_accumulators(int row) const { return slice.accumulators[row] + column; }
};

// Writes the values of a strip's codes at an even k, and at the next.
using PairDecoder = void (*)(const Params&, i64 strip, uint64_t k, TileVecF32 (&values)[2]);

class ErrorEstimator {
 public:
  ErrorEstimator(const Params& p, Arena& arena, IntegerEncoding encoding, PairDecoder decode_pair)
      : p_(p),
        decode_pair_(decode_pair),
        tolerance_(get_error_budget(p).tolerance),
        variances_{arena.allocate<float>(p.tile_m * round_up(p.tile_n, kTileColumns)),
                   round_up(p.tile_n, kTileColumns)} {
    const auto square = [](float x) { return x * x; };
    const float half_range = encoding.default_zero_point;
    typical_gain_ = square(kBudgetShare * half_range);
    min_gain_ = square(half_range / 4);  // Weights that are 0 in a sample need not be elsewhere.
    max_gain_ = square(!has_zero_points(p)    ? half_range
                       : has_block_offsets(p) ? kMaxFloatZeroPoint
                                              : encoding.max_integer);
    // With offsets, the norms already are the squares of two extreme weights.
    if (p.has_offsets)
      min_gain_ = 1.f / 32, typical_gain_ = square(kBudgetShare) / 2, max_gain_ = 1;
  }

  // Call it for every slice. Before the last, it only records the variances, and returns 0.
  MMAOPS_NOINLINE RowMask find_inaccurate_rows(const StripView& strip, int segment_count,
                                               const RoundingError* errors) const {
    const Slice& slice = strip.slice;
    const auto add_earlier_slices = [&](int row, Columns variances) MMAOPS_INLINED {
      if (!slice.k) return variances;
      const Columns earlier = load<Columns>(variances_[row] + strip.column);
      return variances.add_product(errors[row].squared_unit_ratio, earlier.vectors);
    };
    const auto estimate_from_segments = [&](int row, const Columns& gains,
                                            float coherence) MMAOPS_INLINED {
      const SegmentError* segments = errors[row].segments;
      const auto get_error = [=](int i) {
        return segments[i].independent + coherence * segments[i].coherent;
      };
      return add_earlier_slices(row, sum_norms(strip, segment_count, get_error) * gains);
    };
    if (slice.k + slice.k_count < p_.k) {
      const float coherence = apply_sampled_gains(strip, segment_count);
      for (int row = 0; row < slice.row_count; ++row) {
        store(variances_[row] + strip.column,
              estimate_from_segments(row, Columns::fill(1), coherence));
      }
      return 0;
    }

    const Columns norms = sum_norms(strip, segment_count, [](int) { return 1.f; });
    const auto estimate_from_peak = [&](int row, float gain) MMAOPS_INLINED {
      return add_earlier_slices(row, norms * Columns::fill(errors[row].peak * gain));
    };
    Columns results[kMaxIntegerRows], slopes[kMaxIntegerRows];
    const auto get_typical = [&](int row)
                                 MMAOPS_INLINED { return estimate_from_peak(row, typical_gain_); };
    const bool has_slopes = evaluate_epilogue(strip, errors, get_typical, results, slopes);
    RowMask rows = ~RowMask{0} >> (kMaxIntegerRows - slice.row_count);
    const auto accept_rows = [&](const auto& estimate_variances) MMAOPS_INLINED {
      for_each_row(rows, [&](int row) MMAOPS_INLINED {
        const Columns variances = estimate_variances(row);
        VecF32 excess = {};
        MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const VecF32 limit = results[row].vectors[v] * (errors[row].inverse_unit * tolerance_);
          VecF32 variance = variances.vectors[v];
          if (has_slopes) variance *= slopes[row].vectors[v] * slopes[row].vectors[v];
          excess += variance - limit * limit;
        }
        if (!(sum_lanes(excess)[0] > 0)) rows ^= RowMask{1} << row;  // NaN results are kept.
      });
    };

    accept_rows([&](int row) MMAOPS_INLINED { return estimate_from_peak(row, max_gain_); });
    if (!rows) return 0;
    const Columns gains = estimate_typical_gains(strip, segment_count);
    accept_rows([&](int row)
                    MMAOPS_INLINED { return estimate_from_segments(row, gains, kFullCoherence); });
    if (!rows) return 0;
    const float coherence = apply_sampled_gains(strip, segment_count);
    accept_rows([&](int row) MMAOPS_INLINED {
      return estimate_from_segments(row, Columns::fill(1), coherence);
    });
    return rows;
  }

 private:
  // The factor of SegmentError::coherent that removes its margin.
  static constexpr float kFullCoherence = 1 / (kBudgetShare * kBudgetShare);
  static constexpr float kMaxFloatZeroPoint = 1e4f;

  struct Columns {
    TileVecF32 vectors;

    static MMAOPS_INLINE Columns fill(float value) {
      Columns columns;
      MMAOPS_UNROLL for (VecF32& x : columns.vectors) x = splat(value);
      return columns;
    }

    MMAOPS_INLINE Columns operator*(Columns other) const {
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) other.vectors[v] *= vectors[v];
      return other;
    }

    MMAOPS_INLINE Columns& add_product(float factor, const TileVecF32& x) {
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        vectors[v] = multiply_add(splat(factor), x[v], vectors[v]);
      }
      return *this;
    }
  };

  // The sum of each segment's norms times get_factor(segment).
  template <class F>
  static MMAOPS_INLINE Columns sum_norms(const StripView& strip, int segment_count,
                                         const F& get_factor) {
    Columns even = {}, odd = {};
    int i = 0;
    for (; i + 1 < segment_count; i += 2) {
      even.add_product(get_factor(i), strip.get_norms(i));
      odd.add_product(get_factor(i + 1), strip.get_norms(i + 1));
    }
    if (i < segment_count) even.add_product(get_factor(i), strip.get_norms(i));
    return even.add_product(1, odd.vectors);
  }

  // The mean square of two adjacent weights, and their product, in the units of the norms.
  struct Sample {
    Columns gains, products;
  };

  // At a pseudo-random k of the segment, so that no periodic pattern avoids the samples.
  MMAOPS_INLINE Sample sample_weights(const StripView& strip, int segment) const {
    const ParameterSource& source = strip.source;
    const i64 strip_index = strip.get_index();
    const uint32_t random = (strip_index + segment) * 0x9e3779b9;  // 2^32 over the golden ratio.
    const int begin = segment * source.sizes.get_segment_k();
    const uint64_t length = min(source.sizes.get_segment_k(), strip.slice.k_count - begin);
    const unsigned k = (begin + (random * length >> 32)) & ~1;

    TileVecF32 values[2];
    decode_pair_(p_, strip_index, strip.slice.k + k, values);
    const i64 index = source.get_first_index(strip.stream) +
                      source.block_indices[k / unsigned(source.sizes.block_k)];
    const IntegerEncoding& encoding = source.encoding;
    Sample sample;
    const auto set_vector = [&](int v, VecF32 x, VecF32 y, VecF32 factor) MMAOPS_INLINED {
      sample.gains.vectors[v] = (x * x + y * y) * factor * 0.5f;
      sample.products.vectors[v] = x * y * factor;
    };
    if (p_.has_offsets) {
      const FloatGroup group(p_, strip_index, index / kTileColumns - strip_index * p_.groups, 0);
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Dequantizer<VecF32> weights = group.get_vector(v);
        const VecF32 low = weights.offset, high = weights.apply(splat(encoding.max_integer));
        set_vector(v, weights.apply(values[0][v]), weights.apply(values[1][v]),
                   1 / max(low * low + high * high, splat(__FLT_MIN__)));
      }
    } else {
      TileVecF32 zero_points;
      load_parameters(source.zeros, index, encoding.value_zero_point, zero_points);
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        set_vector(v, values[0][v] - zero_points[v], values[1][v] - zero_points[v],
                   splat(1 / (encoding.unit * encoding.unit)));
      }
    }
    return sample;
  }

  // No integer is more than half the range from a default zero point. A stored one may be far from
  // the integers of a whole column, as it is where all weights have one sign.
  MMAOPS_INLINE Columns estimate_typical_gains(const StripView& strip, int segment_count) const {
    if (!has_zero_points(p_)) return Columns::fill(typical_gain_);
    constexpr int kSamples = 2;
    Columns gains = {};
    for (int i = 0; i < kSamples; ++i) {
      const int segment = segment_count * (2 * i + 1) / (2 * kSamples);
      gains.add_product(1.f / kSamples, sample_weights(strip, segment).gains.vectors);
    }
    MMAOPS_UNROLL for (VecF32& x : gains.vectors) x = max(x, splat(typical_gain_));
    return gains;
  }

  // Multiplies each segment's norms by its gains. Returns the factor of SegmentError::coherent,
  // from the share of the weights' squares that is due to their mean.
  MMAOPS_NOINLINE float apply_sampled_gains(const StripView& strip, int segment_count) const {
    VecF32 squares = {}, products = {};
    for (int i = 0; i < segment_count; ++i) {
      const Sample sample = sample_weights(strip, i);
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        VecF32& norm = strip.get_norms(i)[v];
        products += norm * sample.products.vectors[v];
        squares += norm *= max(sample.gains.vectors[v], splat(min_gain_));
      }
    }
    return max(sum_lanes(products)[0] / sum_lanes(squares)[0], 0.f) * kFullCoherence;
  }

  // Computes the final results. If their derivatives by the accumulators are not 1, also measures
  // those, over about the size of the error, and returns true.
  template <class F>
  static MMAOPS_INLINE bool evaluate_epilogue(const StripView& strip, const RoundingError* errors,
                                              const F& get_variances, Columns* results,
                                              Columns* slopes) {
    const Slice& slice = strip.slice;
    const Epilogue& epilogue = *slice.epilogue;
    const auto transform = [&](Columns* values) {
      epilogue.transform({reinterpret_cast<float*>(values), kTileColumns}, 0, strip.column,
                         slice.row_count, min(kTileColumns, slice.column_count - strip.column));
    };
    for (int row = 0; row < slice.row_count; ++row) {
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        results[row].vectors[v] = load_vector(strip.get_accumulators(row) + v * kLanes);
      }
    }
    transform(results);
    if (!epilogue.scale.data && epilogue.activation == Activation::kNone) return false;

    Columns steps[kMaxIntegerRows];
    for (int row = 0; row < slice.row_count; ++row) {
      const Columns variances = get_variances(row);
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const VecF32 step = estimate_square_root(variances.vectors[v]) * errors[row].unit;
        steps[row].vectors[v] = max(step, splat(__FLT_MIN__));
        slopes[row].vectors[v] = load_vector(strip.get_accumulators(row) + v * kLanes) + step;
      }
    }
    transform(slopes);
    for (int row = 0; row < slice.row_count; ++row) {
      MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        VecF32& slope = slopes[row].vectors[v];
        slope = (slope - results[row].vectors[v]) / steps[row].vectors[v];
      }
    }
    return true;
  }

  // Halves the exponent, which is within 7%.
  static MMAOPS_INLINE VecF32 estimate_square_root(VecF32 x) {
    return VecF32((VecU32(x) >> 1) + (VecU32(splat(1)) >> 1));
  }

  const Params& p_;
  const PairDecoder decode_pair_;
  const float tolerance_;
  float min_gain_, typical_gain_, max_gain_;
  const FloatRows variances_;  // Of the slices before this one.
};

}  // namespace
}  // namespace mmaops::cpu
