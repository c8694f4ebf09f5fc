// The main loop of IntegerProduct. For each K block, in order:
//
//   accumulator += (dot(activations, integers) - zero_point * sum(activations)) * (step * scale)
//   accumulator += offset * (step * sum(activations))
//
// The first factor is an exact integer, so the result is the same for any number of rows.
#pragma once

#include "cpu/block_parameters.h"

namespace mmaops::cpu {
namespace {

// The operands of one slice of the strips that are read concurrently.
struct IntegerOperands {
  ParameterSource source;
  SegmentConverter convert_segment;
  const char* codes;  // The first strip's first tile.
  i64 stream_bytes;   // From one stream to the next.
  i64 stream_columns;
  const int16_t* activations;
  const ActivationScale* scales;
  FloatRows accumulators;
  int row_count, tile_count, segment_count;
  int shared_zero_point;
  bool has_zero_points, has_offsets;

  // An unpaired strip is read twice, and the copy's results go to the accumulators' padding.
  MMAOPS_INLINE int get_pair_stride() const { return source.stream_count > 1; }

  // Calls f(stream) for the first of each IntegerMma::kStrips streams.
  template <class F>
  MMAOPS_INLINE void for_each_stream(const F& f) const {
    i64 stream = 0;
    do {
      f(stream);
    } while (IntegerMma::kStrips == 1 && ++stream < source.stream_count);
  }
};
static_assert(IntegerMma::kStrips == 1 || (IntegerMma::kStrips == 2 && kWeightStreams == 2));

// A loop is compiled for blocks of a fixed length, half a tile or one, or else for kAnyWholeTiles.
constexpr int kAnyWholeTiles = 0;
constexpr int get_tile_span(int fixed_k) { return fixed_k ? fixed_k : kTileK; }

// The K blocks of one segment of IntegerMma::kStrips strips, from some row on.
template <int kFixedK>
class Segment {
  static constexpr int kTileSpan = get_tile_span(kFixedK);

 public:
  // It is rebuilt where it is needed: copying it would stall on its narrow stores.
  MMAOPS_INLINE Segment(const IntegerOperands& operands, i64 row_count, i64 index, i64 stream) {
    const BlockSizes& sizes = operands.source.sizes;
    first_tile_ = index * sizes.segment_tiles;
    tile_count_ = min<int>(sizes.segment_tiles, operands.tile_count - first_tile_);
    block_tiles_ = kFixedK ? 1 : sizes.block_k / unsigned{kTileK};
    row_count_ = row_count;
    codes_ = operands.codes + stream * operands.stream_bytes;
    strip_bytes_ = operands.get_pair_stride() * operands.stream_bytes;
    activations_ = operands.activations + first_tile_ * row_count * kTileK;
    scales_ = operands.scales + index * sizes.segment_blocks * row_count;
    strip_columns_ = operands.stream_columns;
    accumulators_ = operands.accumulators.offset_by(0, stream * strip_columns_);
  }

  MMAOPS_INLINE void skip_rows(int count) {
    activations_ += count * kTileK, scales_ += count;
    accumulators_.data = accumulators_[count];
  }

  // Calls f(Constant<first k within the tile>, block, its index in the segment) for each block.
  template <int kBytesPerTile, class F>
  MMAOPS_INLINE void for_each_block(const F& f) const {
    const int step = block_tiles_;
    int remaining = tile_count_;
    IntegerMma::Block block{{}, activations_, row_count_ * kTileK, scales_, 0, 1};
    MMAOPS_UNROLL for (int i = 0; i < IntegerMma::kStrips; ++i) {
      block.codes[i] = codes_ + first_tile_ * kBytesPerTile + i * strip_bytes_;
    }
    i64 index = 0;
    do {
      if (!kFixedK) block.tile_count = min(remaining, step);
      f(Constant<0>{}, block, index++);
      block.activations += kTileSpan % kTileK, block.cache_k += kTileSpan % kTileK;
      block.scales += row_count_;
      if constexpr (kTileSpan < kTileK) {
        f(Constant<kTileSpan>{}, block, index++);
        block.activations -= kTileSpan, block.cache_k -= kTileSpan, block.scales += row_count_;
      }
      MMAOPS_UNROLL for (const char*& codes : block.codes) codes += step * kBytesPerTile;
      block.activations += step * block.activation_stride, block.cache_k += step * kTileK;
    } while ((remaining -= step) > 0);
  }

  // With kCentered, `products` already exclude the integer zero points. The strips' parameters are
  // `stride` apart.
  template <bool kCentered, bool kHasZeroPoints, bool kHasOffsets, int kRows>
  MMAOPS_INLINE void accumulate(const IntegerMma::Accumulator<kRows>& products,
                                const ActivationScale* scales, const BlockParameters* parameters,
                                i64 stride) const {
    constexpr bool kLacksZeroPoint = kHasOffsets && !kHasZeroPoints && get_operand_offset(8) == 0;
    MMAOPS_UNROLL for (int row = 0; row < kRows; ++row) {
      const VecI32 sum = VecI32{} + scales[row].sum;
      const VecF32 step = splat(scales[row].step), scaled_sum = splat(scales[row].scaled_sum);
      IntegerMma::for_each_vector([&](int strip, int v) MMAOPS_INLINED {
        const BlockParameters& block = parameters[strip * stride];
        VecI32 product = products.get_sums(row, strip, v);
        if (!kCentered && !kLacksZeroPoint)
          product -= kHasZeroPoints ? block.zero_point[v] * sum : sum;
        float* to = accumulators_[row] + strip * strip_columns_ + v * kLanes;
        VecF32 x = multiply_add(to_floats(product), step * block.scale[v], load_vector(to));
        if (kHasOffsets) x = multiply_add(block.offset[v], scaled_sum, x);
        store(to, x);
      });
    }
  }

 private:
  i64 row_count_, first_tile_;
  int tile_count_, block_tiles_;
  const char* codes_;  // The first tile of the slice.
  const int16_t* activations_;
  const ActivationScale* scales_;
  FloatRows accumulators_;
  i64 strip_bytes_, strip_columns_;  // From one strip to the next.
};

// The parameters that a SegmentConverter has written for one Segment.
struct BufferedParameters {
  const BlockParameters* blocks;
  int strip_stride;
  bool has_zero_points, has_offsets;

  MMAOPS_INLINE BufferedParameters(const IntegerOperands& operands, const BlockParameters* blocks)
      : blocks(blocks),
        strip_stride(operands.get_pair_stride() * kMaxSegmentBlocks),
        has_zero_points(operands.has_zero_points),
        has_offsets(operands.has_offsets) {}

  template <bool kCentered, class Segment, class Products>
  MMAOPS_INLINE void apply(const Segment& segment, const Products& products,
                           const ActivationScale* scales, i64 index) const {
    const auto accumulate = [&](auto zero_points, auto offsets) MMAOPS_INLINED {
      segment.template accumulate<kCentered, zero_points.value, offsets.value>(
          products, scales, blocks + index, strip_stride);
    };
    const auto dispatch_offsets = [&](auto zero_points) MMAOPS_INLINED {
      has_offsets ? accumulate(zero_points, Constant<true>{})
                  : accumulate(zero_points, Constant<false>{});
    };
    if constexpr (!kCentered) {
      if (has_zero_points) return dispatch_offsets(Constant<true>{});
    }
    dispatch_offsets(Constant<false>{});
  }
};

// The rows from `first_row` on read cached codes, which are the same for every decoder.
template <int kFixedK>
MMAOPS_NOINLINE void multiply_cached_rows(const IntegerOperands& operands, i64 segment_index,
                                          int first_row, const BlockParameters* blocks,
                                          const IntegerMma::CodeCache& cache) {
  const int row_count = operands.row_count;
  const BufferedParameters parameters(operands, blocks);
  Segment<kFixedK> segment(operands, row_count, segment_index, 0);
  segment.skip_rows(first_row);
  for (int row = first_row; row < row_count; row += IntegerMma::kCachedRows) {
    dispatch_count<IntegerMma::kCachedRows>(row_count - row, [&](auto count) MMAOPS_INLINED {
      segment.template for_each_block<0>([&](auto, const auto& block, i64 index) MMAOPS_INLINED {
        IntegerMma::Accumulator<count.value> products = {};
        IntegerMma::multiply_cached<get_tile_span(kFixedK)>(block, cache, products);
        parameters.apply<IntegerMma::kSubtractsZeroPoints>(segment, products, block.scales, index);
      });
    });
    segment.skip_rows(IntegerMma::kCachedRows);
  }
}

struct MainLoop {
  void (*multiply)(const IntegerOperands&) = nullptr;
  ActivationArranger arrange_activations = nullptr;
  int max_stream_count = kWeightStreams;
};

template <class Decoder, int kFixedK>
class IntegerMainLoop {
 public:
  static MainLoop select(int row_count) {
    // Loops are slow to compile, so only the commonest weights have one for each small row count.
    constexpr int kFewRows = Decoder::kIsCommon && !kFixedK ? Mma::kUnpackRows : 1;
    MainLoop loop = {multiply_many_rows<Mma::kUnpackRows>, kArranger<Mma>, Mma::kStrips};
    if (row_count <= kFewRows) {
      dispatch_count<kFewRows>(row_count, [&](auto count) {
        loop = {multiply_few_rows<count>, kArranger<RowMma<count>>};
      });
    } else if constexpr (kFewRows == 1) {
      if (row_count < Mma::kUnpackRows) loop.multiply = multiply_many_rows<2>;
    }
    return loop;
  }

  template <class Reader>
  static MainLoop get_one_row_loop() {
    return {multiply_one_row<Reader>, kArranger<RowMma<1>>};
  }

 private:
  using Mma = IntegerMma;
  template <int kRows>
  using RowMma = std::conditional_t<kRows == 1 && Decoder::kIntegerEncoding.max_integer <=
                                                      SmallCodeMma::kMaxInteger,
                                    SmallCodeMma, Mma>;
  template <class M>
  static constexpr ActivationArranger kArranger =
      arrange_activations<M::kLaneK, kWordK<Decoder::kBits> / M::kLaneK>;
  template <class M, int kFirstK>
  using Fragments = IntegerFragments<Decoder, M::kLaneK, kFirstK, get_tile_span(kFixedK)>;
  static constexpr int kBytes = kTileBytes<Decoder::kBits>;
  // The prefetch distance of codes: in a steady stream, and in one that is read in bursts.
  static constexpr int kStreamPrefetchBytes = get_code_prefetch_bytes(kBytes);
  static constexpr int kBurstPrefetchBytes = 4096;

  // One row, of a weight that `Reader` matches. Its parameters never leave the registers.
  template <class Reader>
  static void multiply_one_row(const IntegerOperands& shared_operands) {
    IntegerOperands operands = shared_operands;  // No store can alias a copy.
    operands.source.encoding = Decoder::kIntegerEncoding;
    const ParameterSource& source = operands.source;
    for (i64 segment_index = 0; segment_index < operands.segment_count; ++segment_index) {
      const uint32_t* indices = source.get_block_indices(segment_index);
      operands.for_each_stream([&](i64 first_stream) MMAOPS_INLINED {
        Reader readers[Mma::kStrips];
        MMAOPS_UNROLL for (int i = 0; i < Mma::kStrips; ++i) {
          const i64 stream = first_stream + i * operands.get_pair_stride();
          readers[i].start_segment(source, segment_index, stream);
        }
        const Segment<kFixedK> segment(operands, 1, segment_index, first_stream);
        segment.template for_each_block<kBytes>(
            [&](auto k, const auto& block, i64 index) MMAOPS_INLINED {
              Mma::Accumulator<1> products = {};
              RowMma<1>::template multiply<Fragments<RowMma<1>, k.value>>(
                  block, kStreamPrefetchBytes, products);
              BlockParameters parameters[Mma::kStrips];
              MMAOPS_UNROLL for (int i = 0; i < Mma::kStrips; ++i) {
                readers[i].read_block(indices[index], parameters[i]);
              }
              segment.template accumulate<false, Reader::kHasZeroPoints, Reader::kHasOffsets>(
                  products, block.scales, parameters, 1);
            });
        MMAOPS_UNROLL for (int i = 0; i < Mma::kStrips; ++i) {
          readers[i].store_norms(
              source.get_norms(segment_index, first_stream + i * operands.get_pair_stride()));
        }
      });
    }
  }

  template <int kRows>
  static MMAOPS_NOINLINE void multiply_few_rows(const IntegerOperands& shared_operands) {
    const IntegerOperands operands = shared_operands;
    SegmentParameters buffer;
    for (i64 segment_index = 0; segment_index < operands.segment_count; ++segment_index) {
      operands.convert_segment(shared_operands.source, segment_index, buffer);
      operands.for_each_stream([&](i64 stream) MMAOPS_INLINED {
        const BufferedParameters parameters(operands, buffer[stream]);
        const Segment<kFixedK> segment(operands, kRows, segment_index, stream);
        segment.template for_each_block<kBytes>(
            [&](auto k, const auto& block, i64 index) MMAOPS_INLINED {
              Mma::Accumulator<kRows> products = {};
              RowMma<kRows>::template multiply<Fragments<RowMma<kRows>, k.value>>(
                  block, kStreamPrefetchBytes, products);
              parameters.apply<false>(segment, products, block.scales, index);
            });
      });
    }
  }

  // The first kUnpackRows rows unpack the codes, and cache them for the rest.
  template <int kUnpackRows>
  static MMAOPS_NOINLINE void multiply_many_rows(const IntegerOperands& operands) {
    Mma::CodeCache cache;
    SegmentParameters buffer;
    if (Mma::kSubtractsZeroPoints) {
      fill_zero_points(operands.shared_zero_point, buffer);
    }
    const BufferedParameters parameters(operands, buffer[0]);
    for (i64 segment_index = 0; segment_index < operands.segment_count; ++segment_index) {
      operands.convert_segment(operands.source, segment_index, buffer);
      const Segment<kFixedK> segment(operands, operands.row_count, segment_index, 0);
      segment.template for_each_block<kBytes>(
          [&](auto k, const auto& block, i64 index) MMAOPS_INLINED {
            Mma::Fragment zero_points = {};
            Mma::for_each_vector([&](int strip, int v) MMAOPS_INLINED {
              if (!Mma::kSubtractsZeroPoints) return;
              zero_points[strip][v] =
                  parameters.blocks[index + strip * parameters.strip_stride].zero_point[v];
            });
            Mma::Accumulator<kUnpackRows> products = {};
            Mma::multiply_and_cache<Fragments<Mma, k.value>>(block, kBurstPrefetchBytes,
                                                             zero_points, cache, products);
            parameters.apply<Mma::kSubtractsZeroPoints>(segment, products, block.scales, index);
          });
      multiply_cached_rows<kFixedK>(operands, segment_index, kUnpackRows, buffer[0], cache);
    }
  }
};

}  // namespace
}  // namespace mmaops::cpu
