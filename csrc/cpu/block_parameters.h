// Converts scales, zero points and offsets of every dtype and level to the one form that
// IntegerProduct's main loop applies.
#pragma once

#include "cpu/group_parameters.h"
#include "cpu/integer_fragments.h"
#include "cpu/tasks.h"

namespace mmaops::cpu {
namespace {

constexpr int kMaxSegmentBlocks = kBlockK / kMinGroupSize;

// A K block of one strip represents (integer - zero_point) * scale + offset. A float zero point is
// split into an integer and an offset, so that a weight is still exactly 0 where it equals a code.
struct alignas(kLineBytes) BlockParameters {
  TileVecF32 scale, offset;
  TileVecI32 zero_point;
};

// For `ErrorEstimator`: a sum over the K blocks of one segment of a strip. Each adds the square of
// its scale; or, with Params::has_offsets, the squares of both ends of its range.
struct SegmentNorms {
  TileVecF32 columns;
};

// How a slice divides along k. A block lies in one group, and its activations share one step size.
// A segment is as many blocks as fit in kBlockK, and lies in one super-group.
struct BlockSizes {
  int block_k = kBlockK;
  int segment_blocks, segment_tiles;

  // Selects the largest block that spans neither two groups nor two slices.
  explicit BlockSizes(const Params& p) {
    while ((p.groups > 1 && p.group_size % block_k) || (p.tile_k < p.k && p.tile_k % block_k)) {
      block_k -= block_k > kTileK ? kTileK : kMinGroupSize;
    }
    segment_blocks = kBlockK / block_k, segment_tiles = get_segment_k() / kTileK;
  }

  int get_segment_k() const { return block_k * segment_blocks; }
  int count_segments(int k_count) const { return ceil_div(k_count, get_segment_k()); }
  static i64 get_max_segment_count(int k_count) { return ceil_div(k_count, kBlockK - kTileK); }
};
static_assert(kSuperGroupSize % kBlockK == 0);

// Whether each column has its own integer zero points.
MMAOPS_INLINE bool has_zero_points(const Params& p) { return p.zeros.data && !p.has_offsets; }

// Whether BlockParameters::offset is set.
MMAOPS_INLINE bool has_block_offsets(const Params& p) {
  return p.zeros.data && p.zeros.dtype != DType::kUInt8;
}

// BlockParameters::zero_point, unless `has_zero_points`.
MMAOPS_INLINE int get_shared_zero_point(const Params& p, IntegerEncoding encoding) {
  return (p.has_offsets ? 0 : encoding.default_zero_point) - encoding.operand_offset;
}

// Which group each K block of a slice lies in.
class BlockGroups {
 public:
  BlockGroups(const Params& p, Arena& arena)
      : indices_(arena.allocate<uint32_t>(round_up(p.tile_k, kBlockK) / kMinGroupSize)) {}

  // `first_k` must be a multiple of kBlockK.
  MMAOPS_NOINLINE void select_slice(const Params& p, BlockSizes sizes, i64 first_k, int k_count) {
    first_group_ = first_k / p.group_size;
    i64 group = first_group_, group_end = (group + 1) * p.group_size;
    block_count_ = ceil_div(round_up(k_count, kTileK), sizes.block_k);
    for (int block = 0; block < block_count_; ++block) {
      // The second half of the last tile may belong to no group.
      if (first_k + block * sizes.block_k == group_end && group + 1 < p.groups) {
        ++group, group_end += p.group_size;
      }
      indices_[block] = (group - first_group_) * kTileColumns;
    }
  }

  int get_block_count() const { return block_count_; }

  // A block's `get_group_index` is its strip's first index plus its entry of `get_indices`.
  MMAOPS_INLINE i64 get_first_index(const Params& p, i64 strip) const {
    return get_group_index(p, strip, first_group_);
  }
  const uint32_t* get_indices() const { return indices_; }

 private:
  uint32_t* const indices_;
  i64 first_group_ = 0;
  int block_count_ = 0;
};

// The parameters of one slice of the strips that are read concurrently, one stream each. It refers
// to no other struct, so that a loop can keep a copy in registers.
struct ParameterSource {
  Buffer scales, zeros, super_scales, super_offsets;
  IntegerEncoding encoding;
  BlockSizes sizes;
  const uint32_t* block_indices;
  i64 first_k;
  int block_count, stream_count;
  i64 first_index, first_super_index;        // Of the first stream.
  i64 stream_indices, stream_super_indices;  // From one stream to the next.
  SegmentNorms* norms;                       // [segment][stream]

  MMAOPS_INLINE i64 get_first_index(i64 stream) const {
    return first_index + stream * stream_indices;
  }
  MMAOPS_INLINE const uint32_t* get_block_indices(i64 segment) const {
    return block_indices + segment * sizes.segment_blocks;
  }
  MMAOPS_INLINE SegmentNorms& get_norms(i64 segment, i64 stream) const {
    return norms[segment * stream_count + stream];
  }
};

// What Params::zeros holds.
enum class Zeros { kAbsent, kIntegers, kFloats, kOffsets };

MMAOPS_INLINE Zeros get_zeros(const Params& p) {
  if (p.zeros.dtype == DType::kNone) return Zeros::kAbsent;
  if (p.has_offsets) return Zeros::kOffsets;
  return p.zeros.dtype == DType::kUInt8 ? Zeros::kIntegers : Zeros::kFloats;
}

// Reads the blocks of one segment of one strip.
template <class Scale, Zeros kZeros, bool kAllowsGlobalScale = true>
class SegmentReader {
 public:
  static constexpr bool kHasZeroPoints = kZeros == Zeros::kIntegers || kZeros == Zeros::kFloats;
  static constexpr bool kHasOffsets = kZeros >= Zeros::kFloats;

  static bool matches(const Params& p) {
    const auto is_scale = [](auto* x) { return std::is_same_v<decltype(x), Scale*>; };
    return to_matrix(p.scales).dispatch_parameter_type(is_scale) && get_zeros(p) == kZeros &&
           (kAllowsGlobalScale || !has_global_scale(p));
  }

  MMAOPS_INLINE void start_segment(const ParameterSource& source, i64 segment, i64 stream) {
    const i64 first_index = source.get_first_index(stream);
    encoding_ = source.encoding;
    scales_ = reinterpret_cast<const Scale*>(source.scales.data) + first_index;
    zeros_ = to_matrix(source.zeros);
    if (kZeros != Zeros::kAbsent) zeros_.data += first_index * get_zero_bytes();
    MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      scale_factor_[v] = splat(encoding_.unit), offset_factor_[v] = splat(1);
      norms_[v] = VecF32{};
    }
    i64 index = source.first_super_index + stream * source.stream_super_indices;
    if constexpr (kIsTwoLevel) {
      index += uint64_t(source.first_k + segment * kBlockK) / kSuperGroupSize * kTileColumns;
      apply_second_level<Float16>(source.super_scales, index, scale_factor_);
      if (kHasOffsets) apply_second_level<Float16>(source.super_offsets, index, offset_factor_);
    } else if (kAllowsGlobalScale && source.super_scales.data) {
      apply_second_level<float>(source.super_scales, index, scale_factor_);
    }
  }

  // `index` is the block's entry of BlockGroups::get_indices.
  MMAOPS_INLINE void read_block(i64 index, BlockParameters& to) {
    const i64 ahead = index + kPrefetchGroups * kTileColumns;
    prefetch(scales_, ahead * sizeof(Scale));
    if (kZeros != Zeros::kAbsent && !kHasNibbles) prefetch(zeros_.data, ahead * get_zero_bytes());
    MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v, index += kLanes) {
      const VecF32 scale = to.scale[v] = load_vector(scales_ + index) * scale_factor_[v];
      if (kZeros != Zeros::kOffsets) norms_[v] = multiply_add(scale, scale, norms_[v]);
      const int operand_offset = IntegerMma::kLaneK == 4 ? encoding_.operand_offset : 0;
      if constexpr (kZeros == Zeros::kIntegers) {
        to.zero_point[v] = widen_bytes(zeros_.data + index) - operand_offset;
      } else if constexpr (kZeros == Zeros::kFloats) {
        const VecF32 zero_point = load_float_zeros(index);
        const VecF32 code = clamp(zero_point, VecF32{}, splat(encoding_.max_integer));
        to.zero_point[v] = round_to_ints(code) - operand_offset;
        to.offset[v] = (round(code) - zero_point) * scale;
      } else if constexpr (kZeros == Zeros::kOffsets) {
        const VecF32 low = to.offset[v] = load_offsets(index, v);
        const VecF32 high = multiply_add(scale, splat(encoding_.max_integer), low);
        norms_[v] = multiply_add(high, high, multiply_add(low, low, norms_[v]));
      }
    }
  }

  MMAOPS_INLINE void store_norms(SegmentNorms& to) const {
    MMAOPS_UNROLL for (int v = 0; v < kTileVectors; ++v) to.columns[v] = norms_[v];
  }

 private:
  static constexpr bool kHasNibbles = std::is_same_v<Scale, LowNibble>;
  static constexpr bool kIsTwoLevel = kHasNibbles || std::is_same_v<Scale, int8_t>;

  MMAOPS_INLINE int get_zero_bytes() const {
    return kIsTwoLevel || kZeros == Zeros::kIntegers ? 1 : get_element_bytes(zeros_.dtype);
  }

  MMAOPS_INLINE VecF32 load_float_zeros(i64 index) const {
    return zeros_.dispatch_float_type([=](const auto* from)
                                          MMAOPS_INLINED { return load_vector(from + index); });
  }

  MMAOPS_INLINE VecF32 load_offsets(i64 index, int v) const {
    if constexpr (kHasNibbles) {
      return load_vector(reinterpret_cast<const HighNibble*>(scales_) + index) * offset_factor_[v];
    } else if constexpr (kIsTwoLevel) {
      return load_vector(reinterpret_cast<const int8_t*>(zeros_.data) + index) * offset_factor_[v];
    } else {
      return load_float_zeros(index);
    }
  }

  IntegerEncoding encoding_;
  const Scale* scales_;
  Matrix zeros_;
  TileVecF32 scale_factor_, offset_factor_;
  TileVecF32 norms_;
};

using SegmentParameters = BlockParameters[kWeightStreams][kMaxSegmentBlocks];

MMAOPS_NOINLINE void fill_zero_points(int zero_point, SegmentParameters& parameters) {
  for (int i = 0; i < IntegerMma::kStrips * kMaxSegmentBlocks; ++i) {
    BlockParameters& block = parameters[i / kMaxSegmentBlocks][i % kMaxSegmentBlocks];
    MMAOPS_UNROLL for (VecI32& x : block.zero_point) x = VecI32{} + zero_point;
  }
}

// Converts one segment of every strip into a buffer, and sets its norms. As a pointer, it lets all
// formats share one main loop.
using SegmentConverter = void (*)(const ParameterSource&, int segment, SegmentParameters&);

template <class Scale, Zeros kZeros>
void convert_segment(const ParameterSource& source, int segment, SegmentParameters& parameters) {
  const int segment_blocks = source.sizes.segment_blocks;
  const int block_count = min(segment_blocks, source.block_count - segment * segment_blocks);
  const uint32_t* indices = source.get_block_indices(segment);
  for (int stream = 0; stream < source.stream_count; ++stream) {
    SegmentReader<Scale, kZeros> reader;
    reader.start_segment(source, segment, stream);
    for (int i = 0; i < block_count; ++i) reader.read_block(indices[i], parameters[stream][i]);
    reader.store_norms(source.get_norms(segment, stream));
  }
}

SegmentConverter select_segment_converter(const Params& p) {
  const Zeros zeros = get_zeros(p);
  if (p.scales.dtype == DType::kLowNibble) return convert_segment<LowNibble, Zeros::kOffsets>;
  if (p.scales.dtype == DType::kInt8) {
    return p.has_offsets ? convert_segment<int8_t, Zeros::kOffsets>
                         : convert_segment<int8_t, Zeros::kAbsent>;
  }
  return to_matrix(p.scales).dispatch_scale_type([&](auto* scales) -> SegmentConverter {
    using Scale = std::remove_pointer_t<decltype(scales)>;
    if (zeros == Zeros::kAbsent) return convert_segment<Scale, Zeros::kAbsent>;
    if (zeros == Zeros::kIntegers) return convert_segment<Scale, Zeros::kIntegers>;
    if (zeros == Zeros::kFloats) return convert_segment<Scale, Zeros::kFloats>;
    return convert_segment<Scale, Zeros::kOffsets>;
  });
}

}  // namespace
}  // namespace mmaops::cpu
