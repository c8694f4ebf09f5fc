// Activations as 16-bit integers, with one step size for each K block of a row.
//
// The rounding error of each element is then 9e-6 of its block's maximum, which is harmless unless
// that is far above the rest. Such outliers are replaced by zeros, and listed to be accumulated in
// float32. Every decision here depends on one row only, so the result is batch-invariant.
#pragma once

#include "cpu/block_parameters.h"
#include "cpu/matmul.h"
#include "cpu/outliers.h"

namespace mmaops::cpu {
namespace {

// Representable as two signed bytes, and does not overflow when a code is added.
constexpr int kFixedPointMax = INT16_MAX - 255;
static_assert(i64{kFixedPointMax} * 255 * kBlockK <= INT32_MAX);

constexpr float kBudgetShare = 0.75f;  // The rest is a margin for the errors of estimates.

// The error that rounding the activations may add to a result.
struct ErrorBudget {
  // Relative to the result's norm: kBudgetShare of the documented tolerance, less the result's own
  // rounding.
  float tolerance;
  // Blocks whose maximum is this many times the mean magnitude use about all of `tolerance`.
  float max_ratio;
};

ErrorBudget get_error_budget(const Params& p) {
  // Errors do not average out over a few outputs, so all their activations count as outliers.
  if (p.n < 2 * kTileColumns) return {0, 0};
  if (get_tolerance_dtype(p) == DType::kBFloat16) return {2.4e-3f, 128};
  return get_tolerance_dtype(p) == DType::kFloat16 ? ErrorBudget{4e-4f, 32}
                                                   : ErrorBudget{7.5e-5f, 12};
}

// The squared rounding error of the worst K block in one segment of a row. Errors add up in squares
// against weights of mean 0, but linearly against equal weights.
struct SegmentError {
  float independent;
  float coherent;  // What equal weights add to that, beyond the margin of ErrorBudget.
};

// Of one row's slice.
struct RoundingError {
  // Errors are counted in this unit, in which their squares neither overflow nor underflow.
  float unit, inverse_unit;
  float squared_unit_ratio;  // Of the previous slice's unit to this one's.
  SegmentError* segments;
  float peak;  // The largest sum of both kinds.
};

class FixedPointActivations {
 public:
  // `sum_factor` multiplies ActivationScale::sum.
  FixedPointActivations(const Params& p, Arena& arena, int sum_factor)
      : p_(p),
        sum_factor_(sum_factor),
        capacity_(round_up(p.tile_k, kTileK)),
        integers_(arena.allocate<int16_t>(p.tile_m * capacity_)),
        scales_(arena.allocate<ActivationScale>(p.tile_m * capacity_ / kMinGroupSize)),
        outliers_(arena.allocate<OutlierList>(p.tile_m)),
        errors_(arena.allocate<RoundingError>(p.tile_m)),
        segment_errors_(
            arena.allocate<SegmentError>(p.tile_m * BlockSizes::get_max_segment_count(p.tile_k))),
        floats_(arena.allocate<float>(capacity_)),
        positions_(arena.allocate<uint16_t>(p.tile_m * capacity_)) {}

  // Stored as [k / 32][row][32]: one cache line per row, so that rows are at constant offsets.
  MMAOPS_INLINE int16_t* get_line(int row, unsigned k) const {
    return integers_ + k / kTileK * kTileK * row_count_ + row * kTileK + k % kTileK;
  }
  MMAOPS_INLINE ActivationScale* get_scales(int block) const {
    return scales_ + block * row_count_;
  }
  const RoundingError* get_rounding_errors() const { return errors_; }
  const OutlierList& get_outliers(int row) const { return outliers_[row]; }

  MMAOPS_NOINLINE void convert_slice(const Slice& slice, BlockSizes sizes,
                                     ActivationArranger arrange) {
    row_count_ = slice.row_count;
    const int k_count = round_up(slice.k_count, kTileK);
    const float max_ratio = get_error_budget(p_).max_ratio;
    uint16_t* positions = positions_;
    for (int row = 0; row < slice.row_count; ++row) {
      load_padded_row(p_, slice.a.offset_by(row, 0), slice.k, slice.k_count, floats_);
      const float threshold =
          max_ratio ? compute_outlier_threshold(floats_, k_count, max_ratio) : 0;
      outliers_[row].positions = positions;
      extract_outliers(floats_, k_count, threshold, outliers_[row]);
      positions += outliers_[row].count;

      RoundingError& error = errors_[row];
      const float previous_unit = slice.k ? error.unit : kMinMagnitude;
      const float unit = max(threshold / kFixedPointMax, previous_unit);
      error = {unit, 1 / unit, previous_unit / unit * (previous_unit / unit),
               segment_errors_ + row * sizes.count_segments(k_count), 0};
      convert_row(row, k_count, sizes, error);
      arrange(get_line(row, 0), row_count_ * kTileK, k_count / kTileK);
      if (IntegerMma::kHasRowCorrection && row > 0) {
        for (int k = 0, block = 0; k < k_count; k += sizes.block_k, ++block) {
          get_scales(block)[row].correction = IntegerMma::compute_row_correction(
              get_line(row, k), row_count_ * kTileK, min(sizes.block_k, k_count - k));
        }
      }
    }
  }

 private:
  static constexpr float kMinMagnitude = 0x1p-110f;  // Keeps a step a normal number.

  static MMAOPS_INLINE float get_worst_square(float sum, float sum_of_squares) {
    return max(sum * sum * (kBudgetShare * kBudgetShare), sum_of_squares);
  }

  MMAOPS_INLINE void convert_row(int row, int k_count, BlockSizes sizes, RoundingError& error) {
    float row_sum = 0, row_square = 0;
    int block = 0, segment_count = 0;
    for (int k = 0; k < k_count; ++segment_count) {
      float peak = 0, independent = 0;
      for (int i = 0; i < sizes.segment_blocks && k < k_count; ++i, ++block, k += sizes.block_k) {
        VecF32 errors = {}, squares = {};
        const ActivationScale scale =
            convert_block(row, k, min(k + sizes.block_k, k_count), errors, squares);
        get_scales(block)[row] = scale;
        const VecF32 sums =
            sum_lanes<2>(shuffle<Zip<0>>(errors, squares) + shuffle<Zip<1>>(errors, squares));
        const float step = scale.step * error.inverse_unit;
        const float square = get_worst_square(sums[0], sums[1]) * step * step;
        row_sum += sums[0] * step, row_square += square, peak = max(peak, square);
        independent = max(independent, sums[1] * step * step);
      }
      error.segments[segment_count] = {independent, peak - independent};
    }

    const float excess = (get_worst_square(row_sum, row_square) - row_square) / block;
    for (int i = 0; i < segment_count; ++i) {
      SegmentError& segment = error.segments[i];
      segment.coherent += excess;
      error.peak = max(error.peak, segment.independent + segment.coherent);
    }
  }

  // Adds the rounding errors, in steps, to `errors`, and their squares to `squares`.
  MMAOPS_INLINE ActivationScale convert_block(int row, int begin, int end, VecF32& errors,
                                              VecF32& squares) {
    VecI32 maximum = get_magnitude_bits(splat(kMinMagnitude));
    for (int k = begin; k < end; k += kMinGroupSize) {
      MMAOPS_UNROLL for (int i = 0; i < kMinGroupSize; i += kLanes) {
        maximum = max(maximum, get_magnitude_bits(load_vector(floats_ + k + i)));
      }
    }
    float step = max_lane(VecF32(maximum)) * (1.f / kFixedPointMax);
    if (get_tolerance_dtype(p_) != DType::kFloat32) {
      // Rounded up to a power of two, so that the larger 16-bit floats convert and cancel exactly.
      const uint32_t bits = (load<uint32_t>(&step) + 0x7fffff) & 0x7f800000;
      step = load<float>(&bits);
    }

    const float inverse_step = 1 / step;
    VecI32 sums = {};
    for (int k = begin; k < end; k += kMinGroupSize) {
      int16_t* line = get_line(row, k);
      VecF32 partial_errors, partial_squares;  // They shorten the dependency chains.
      MMAOPS_UNROLL for (int i = 0; i < kMinGroupSize; i += kLanes) {
        const VecF32 exact = load_vector(floats_ + k + i) * inverse_step;
        const VecF32 error = exact - round(exact);
        const VecI32 x = round_to_ints(exact);
        partial_errors = i ? partial_errors + error : error;
        partial_squares = i ? multiply_add(error, error, partial_squares) : error * error;
        sums += x;
        store(line + i, narrow(x));
      }
      errors += partial_errors, squares += partial_squares;
    }
    const int sum = sum_lanes(sums)[0];
    return {step, sum * sum_factor_, step * sum, 0};
  }

  const Params& p_;
  const int sum_factor_;
  const i64 capacity_;
  i64 row_count_ = 0;
  int16_t* const integers_;
  ActivationScale* const scales_;
  OutlierList* const outliers_;
  RoundingError* const errors_;
  SegmentError* const segment_errors_;
  float* const floats_;
  uint16_t* const positions_;
};

}  // namespace
}  // namespace mmaops::cpu
