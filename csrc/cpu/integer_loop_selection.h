// Which instances of IntegerMainLoop exist, and which one a weight uses.
#pragma once

#include "cpu/decoders.h"
#include "cpu/integer_main_loop.h"

namespace mmaops::cpu {
namespace {

template <class Decoder>
class OneRowLoops {
 public:
  // The formats that checkpoints and `quantize` produce have their own loop. Others get none.
  static MainLoop select(const Params& p, int block_k) {
    OneRowLoops loops{p, block_k};
    constexpr int kBits = Decoder::kBits;
    if constexpr (std::is_same_v<Decoder, E2M1Decoder>) {
      loops.consider<Float8E4M3, Zeros::kAbsent, 16>();  // NVFP4
      loops.consider<Float8E8M0, Zeros::kAbsent, 32>();  // MXFP4
    } else if constexpr (std::is_same_v<Decoder, Iq4Decoder>) {
      loops.consider<Float16, Zeros::kAbsent, 32>();  // IQ4_NL
      loops.consider<int8_t, Zeros::kAbsent, 32>();   // IQ4_XS
    } else {
      if constexpr (kBits == 2) {
        loops.consider<LowNibble, Zeros::kOffsets, 16>();  // Q2_K
      } else if constexpr (kBits == 3 || kBits == 6) {
        loops.consider<int8_t, Zeros::kAbsent, 16>();  // Q3_K, Q6_K
      } else {
        loops.consider<Float16, Zeros::kAbsent, 32>();  // Q4_0, Q5_0, Q8_0
      }
      if constexpr (kBits == 4 || kBits == 5) {
        loops.consider<Float16, Zeros::kOffsets, 32>();  // Q4_1, Q5_1
        loops.consider<int8_t, Zeros::kOffsets, 32>();   // Q4_K, Q5_K
      }
      loops.consider_float_scales<Zeros::kIntegers>();
      if constexpr (Decoder::kIsCommon) loops.consider_float_scales<Zeros::kAbsent>();
    }
    return loops.selected_;
  }

 private:
  OneRowLoops(const Params& p, int block_k) : p_(p), block_k_(block_k) {}

  template <class Scale, Zeros kZeros, int kFixedK>
  void consider() {
    using Reader = SegmentReader<Scale, kZeros, std::is_same_v<Scale, Float8E4M3>>;
    const bool has_block_k = kFixedK ? block_k_ == kFixedK : block_k_ % kTileK == 0;
    if (!selected_.multiply && has_block_k && Reader::matches(p_)) {
      selected_ = IntegerMainLoop<Decoder, kFixedK>::template get_one_row_loop<Reader>();
    }
  }

  template <Zeros kZeros>
  void consider_float_scales() {
    consider<Float16, kZeros, kAnyWholeTiles>();
    consider<BFloat16, kZeros, kAnyWholeTiles>();
    consider<float, kZeros, kAnyWholeTiles>();
  }

  const Params& p_;
  const int block_k_;
  MainLoop selected_;
};

template <class Decoder>
MainLoop select_main_loop(const Params& p, int block_k, int row_count) {
  if constexpr (kHasOneRowLoops) {
    const MainLoop loop = row_count == 1 ? OneRowLoops<Decoder>::select(p, block_k) : MainLoop{};
    if (loop.multiply) return loop;
  }
  return block_k < kTileK ? IntegerMainLoop<Decoder, kMinGroupSize>::select(row_count)
                          : IntegerMainLoop<Decoder, kAnyWholeTiles>::select(row_count);
}

}  // namespace
}  // namespace mmaops::cpu
