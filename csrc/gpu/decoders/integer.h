// The decoder of integer codes, with zero points or offsets.
#pragma once

#include "gpu/decoders/decoder.h"

namespace mmaops::gpu {

// A float with `mantissa` bits whose bit `shift` counts ones. Put an integer there, and it is that
// integer plus a power of two, which a subtraction takes off exactly, along with the zero point.
MMAOPS_DEVICE constexpr u32 get_magic_bias(int exponent_bias, int mantissa, int shift) {
  return static_cast<u32>(exponent_bias + mantissa - shift) << mantissa;
}

// (code - zero) * scale. The matrix core sees only small integers, at most times a power of two,
// which every type holds exactly; scales apply to float32 accumulators. Code is u8, or i8 for
// signed bytes.
template <class C, int kWidth, class Code, int kDefaultZero>
struct IntegerDecoder : CodeDecoder<C, kWidth, Code> {
  using Base = CodeDecoder<C, kWidth, Code>;
  using Mma = typename C::Mma;
  using Zero = typename C::Zero;
  using Decoded = typename Base::Decoded;
  static constexpr int kPairs = Base::kPairs;
  // A zero point that may be a fraction, or lie outside the codes' range, leaves an offset too.
  static constexpr bool kAddsOffset = C::kHasOffsets || !(kSame<Zero, Absent> || kSame<Zero, Code>);

  MMAOPS_DEVICE static constexpr float get_unit() { return kDecodeDivisor; }

  struct Row {
    float scale;
    u32 zero;         // The code that `decode` subtracts, unsigned.
    float offset;     // That code's weight.
    u32 multipliers;  // For decode_subnormal_pair: a pair of powers of two, or of zeros.
  };

  MMAOPS_DEVICE static void load_rows(const Group (&groups)[Mma::kRows], Row (&rows)[Mma::kRows]) {
#pragma unroll
    for (int i = 0; i < Mma::kRows; ++i) {
      const Group& group = groups[i];
      u32 zero = (kSame<Zero, Absent> ? kDefaultZero : group.zero_bits) ^ kSignBit;
      float offset = 0;
      if constexpr (C::kHasOffsets) {
        // An outlier that meets a weight near zero leaves the rounding error of its product with
        // code - zero. Only a float32 result can show that, for the middle code.
        zero = kSame<Decoded, float>
                   ? find_nearest_code(-group.offset * arch::reciprocal(group.scale))
                   : 1 << (kWidth - 1);
        offset = arch::fma(zero + kLowestCode, group.scale, group.offset);
      } else if constexpr (kAddsOffset) {
        const float zero_point = to_float<Zero>(group.zero_bits);
        zero = find_nearest_code(zero_point);
        offset = (zero + kLowestCode - zero_point) * group.scale;
      }
      rows[i] = {group.scale, zero, offset, kMaxMultipliers};
    }
  }

  template <int kWords>
  MMAOPS_DEVICE static auto decode(const Words<kWords>& stored, const Row (&rows)[Mma::kRows],
                                   int) {
    typename Mma::template Fragment<Decoded> fragment;
    if constexpr (kSame<Decoded, BFloat16> && !Mma::kIsMmaSync) {
      return decode_through_half(stored, rows[0].zero);
    }
#pragma unroll
    for (int pair = 0; pair < kWords * kPairs; ++pair) {
      const u32 word = stored[pair / kPairs] ^ kSignBit * 0x01010101u;
      const u32 zero = rows[pair % Mma::kRows].zero;
      const int shift = Base::get_pair_shift(pair);
      if constexpr (Mma::kIsMmaSync) {
        fragment[pair] = decode_subnormal_pair(word, shift, rows[pair % Mma::kRows]);
      } else if constexpr (kIsHalf) {
        fragment[pair] = widen_pair(word, shift, zero);
      } else if constexpr (kSame<Decoded, float>) {
        fragment[2 * pair] = widen_one(word, shift, zero);
        fragment[2 * pair + 1] = widen_one(word >> 16, shift, zero);
      }
    }
    return fragment;
  }

 private:
  static constexpr int kSignBit = kSame<Code, i8> ? 0x80 : 0;
  static constexpr float kLowestCode = -kSignBit, kHighestCode = (1 << kWidth) - 1 - kSignBit;
  static constexpr bool kIsHalf = kSame<Decoded, Half>;

  // Unsigned. The lowest for NaN.
  MMAOPS_DEVICE static u32 find_nearest_code(float value) {
    const float inside = value > kLowestCode ? min(value, +kHighestCode) : kLowestCode;
    return static_cast<u32>(inside + (0.5f - kLowestCode));
  }

  // The bits i < 256 are the float16 i * 2^-24, and the bfloat16 i * 2^-133. So a mask alone makes
  // a pair of codes two floats, and one exact FMA scales them up and subtracts the zero point. With
  // the largest power of two, 2^15 or 2^127, the result is (code - zero) / kDecodeDivisor.
  static constexpr u32 kMaxMultipliers = get_power_pair<Decoded>(kIsHalf ? 15 : 127);
  static constexpr float kDecodeDivisor = !Mma::kIsMmaSync ? 1 : kIsHalf ? 512 : 64;

  MMAOPS_DEVICE static u32 decode_subnormal_pair(u32 word, int shift, const Row& row) {
    constexpr u32 kSixteenths = get_power_pair<Decoded>(-4), kSigns = 0x80008000;
    const u32 zeros =
        multiply_pairs<Decoded>(arch::permute_bytes(row.zero, 0, 0x4040), row.multipliers ^ kSigns);
    const u32 codes = Base::kContainerBits == 4
                          ? word >> shift / 8 * 8 & 0x000F000Fu << shift % 8
                          : arch::permute_bytes(word, 0, shift ? 0x4341 : 0x4240);
    const u32 multipliers =
        shift % 8 == 4 ? multiply_pairs<Decoded>(row.multipliers, kSixteenths) : row.multipliers;
    return arch::fma_pairs<Decoded>(codes, multipliers, zeros);
  }

  // Two codes in two instructions. Codes that lie within the mantissa are widened where they are.
  MMAOPS_DEVICE static u32 widen_pair(u32 word, int shift, u32 zero) {
    constexpr u32 kBoth = 0x00010001, kNegative = 0x8000;
    const int within = shift % 8;
    const u32 base = get_magic_bias(15, 10, within);
    const u32 mask = ((1u << kWidth) - 1) << within;
    const u32 biased = arch::and_or(word >> (shift - within), mask * kBoth, base * kBoth);
    return arch::add_pairs<Decoded>(biased, zero * (kBoth << within) + (base | kNegative) * kBoth);
  }

  // Codes are placed in float16 mantissas, two to an instruction, and the conversion to bfloat16
  // subtracts the bias and the zero point.
  //
  // Multiplying the biased codes and correcting by the activations' sum would be shorter, but an
  // outlier in the activations would then leave its rounding error where its weight is zero.
  template <int kWords>
  MMAOPS_DEVICE static auto decode_through_half(const Words<kWords>& stored, u32 zero) {
    static_assert(Mma::kRows == 1 && kPairs % 2 == 0);
    constexpr u32 kBoth = 0x00010001;
    Words<kWords * kPairs> fragment;
#pragma unroll
    for (int first = 0; first < kWords * kPairs; first += 2) {
      const u32 word = stored[first / kPairs] ^ kSignBit * 0x01010101u;
      Words<2> biased;
      float addends[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int shift = Base::get_pair_shift(first + i), within = shift % 8;
        const u32 mask = ((1u << kWidth) - 1) << within;
        biased[i] = arch::and_or(word >> (shift - within), mask * kBoth,
                                 get_magic_bias(15, 10, within) * kBoth);
        const float bias = 1024 >> within;
        addends[i] = -bias - static_cast<float>(zero);
      }
      fragment.set(first, add_halves_as_bfloat16(biased, addends[0], addends[1]));
    }
    return fragment;
  }

  // The bits of a float32. Converting an integer would be slower on NVIDIA, and no faster on AMD.
  MMAOPS_DEVICE static u32 widen_one(u32 word, int shift, u32 zero) {
    const u32 base = get_magic_bias(127, 23, shift);
    const u32 biased = arch::and_or(word, ((1u << kWidth) - 1) << shift, base);
    return bit_cast<u32>(bit_cast<float>(biased) - bit_cast<float>(base + (zero << shift)));
  }
};

}  // namespace mmaops::gpu
