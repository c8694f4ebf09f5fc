// Decoders: from stored bits to an intrinsic's operand. Every kernel is written against these.
//
// An element in torch_mmaops/weights/elements.py names its decoder, as a template over the kernel's
// Config. A decoder of codes derives from CodeDecoder, and defines:
//
//   Row                          what decoding needs of one group of one row
//   load_rows(groups, rows)      a lane's Rows, from their quantization parameters
//   decode(stored, rows, term)   a Fragment<Decoded>, from the words that hold a lane's run
//
// such that   weight = decode(...) * row.scale * get_unit().   The scale applies to float32
// accumulators, so `decode` must be exact in Decoded. The unit applies once, after the main loop.
// It and these constants of CodeDecoder can be overridden:
//
//   kTerms          the value is the sum of this many terms, each with its own multiply
//   kAddsOffset     row.offset is added to each weight; the unit must be a power of two
//   kScalesWeights  `decode` applies the scale. Where a group is shorter than Mma::kDepth, this
//                   saves one multiply for each further group.
#pragma once

#include "gpu/mma.h"

namespace mmaops::gpu {

// The quantization parameters of one group of one row.
struct Group {
  float scale, offset;        // Times their super-scale and super-offset, if there are any.
  u32 scale_bits, zero_bits;  // As stored.
};

template <class C, class T>
struct DenseDecoder {
  using Stored = T;
  using Decoded = T;
  static constexpr int kBits = 8 * kSize<T>, kContainerBits = kBits, kTerms = 1;
  static constexpr bool kScaled = false, kScalesWeights = false, kAddsOffset = false;

  MMAOPS_DEVICE static constexpr float get_unit() { return 1; }

  struct Row {};

  template <int kWords>
  MMAOPS_DEVICE static Words<kWords> decode(const Words<kWords>& stored,
                                            const Row (&)[C::Mma::kRows], int) {
    return stored;
  }
};

// The order of codes in the words that `decode` receives. Weights::fragment has merged the bit
// planes, so each code is zero-extended to a field of kContainerBits.
template <class C, int kWidth, class Code = u8>
struct CodeDecoder {
  using Stored = Code;
  using Decoded = typename C::Mma::DecodedType;
  static constexpr int kBits = kWidth, kContainerBits = kBits <= 4 ? 4 : 8, kTerms = 1;
  static constexpr bool kScaled = true, kScalesWeights = false, kAddsOffset = false;

  MMAOPS_DEVICE static constexpr float get_unit() { return 1; }

  // A word holds kPairs pairs of codes, each pair 16 bits apart. With 4 bits:
  //   bit   0   4   8   12  16  20  24  28
  //   pair  0   1   2   3   0   1   2   3
  // Pair p of a fragment is in word p / kPairs, and belongs to row p % Mma::kRows.
  static constexpr int kPairs = 16 / kContainerBits;

  MMAOPS_DEVICE static constexpr int get_pair_shift(int pair) {
    return pair % kPairs * kContainerBits;
  }
};

// Two copies of 2^exponent, in a 16-bit type.
template <class T>
MMAOPS_DEVICE constexpr u32 get_power_pair(int exponent) {
  return (kSame<T, Half> ? (exponent + 15) << 10 : (exponent + 127) << 7) * 0x00010001u;
}

// Ampere has no bfloat16 multiply: a * b + -0.
template <class T>
MMAOPS_DEVICE u32 multiply_pairs(u32 a, u32 b) {
  return arch::fma_pairs<T>(a, b, 0x80008000);
}

// Makes row.scale safe for wgmma.h to divide accumulators by, in a decoder whose last step
// multiplies pairs of T by row.multipliers. bfloat16 has the range to take a small scale's exponent
// into the weights. A scale too small to reach the result, zero among them, becomes 1 with weights
// of zero.
template <class T, class Row>
MMAOPS_DEVICE void normalize_scale(Row& row) {
  constexpr u32 kExponentMask = 0x7F800000, kOne = 0x3F800000;
  constexpr u32 kHalfThreshold = (127u - 70) << 23;
  const u32 exponent = bit_cast<u32>(row.scale) & kExponentMask;
  if constexpr (kSame<T, Half>) {
    if (exponent < kHalfThreshold) row.scale = 1, row.multipliers = 0;
  } else {
    const u32 power = min(exponent, kOne);
    row.scale = power ? row.scale * bit_cast<float>(2 * kOne - power) : 1;
    row.multipliers = multiply_pairs<T>(arch::permute_bytes(power, 0, 0x3232), row.multipliers);
  }
}

// AMD has no packed bfloat16 arithmetic, so decoders work in float16. One mixed-precision addition
// per four values gives float32, whose upper halves are the bfloat16 of a value with 8 bits or
// less.
template <int kWords>
MMAOPS_DEVICE Words<kWords> add_halves_as_bfloat16(const Words<kWords>& halves, float first,
                                                   float second) {
  float values[4] = {first, first, second, second};
  arch::add_halves_to_floats(values, halves);
  return {arch::permute_bytes(bit_cast<u32>(values[0]), bit_cast<u32>(values[1]), 0x7632),
          arch::permute_bytes(bit_cast<u32>(values[2]), bit_cast<u32>(values[3]), 0x7632)};
}

}  // namespace mmaops::gpu
