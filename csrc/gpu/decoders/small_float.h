// The decoder of e4m3 and e2m1.
//
// With its sign, exponent and mantissa moved to those fields of a 16-bit float, a code is its value
// times a power of two, subnormals included. One multiplication removes that power:
//
//   float16    s 0 0 0 e e m 0 0 0 0 0 0 0 0 0   e2m1 * 2^-14
//   bfloat16   s 0 0 0 0 e e e e m m m 0 0 0 0   e4m3 * 2^-120
#pragma once

#include "gpu/decoders/decoder.h"

namespace mmaops::gpu {

// Each format turns a word of codes into pairs of P, which are 2^kExponentGap times too small.
template <class P, bool kHasInstruction, bool kMayBeNaN>
struct E4M3Format {
  static constexpr int kBits = 8;
  static constexpr bool kConverts = kHasInstruction && kSame<P, Half>;
  static constexpr int kExponentGap = kConverts ? 0 : kSame<P, Half> ? 8 : 120;

  MMAOPS_DEVICE static Words<2> expand(u32 word) {
    if constexpr (kConverts) {
      const u32 adjacent = arch::permute_bytes(word, 0, 0x3120);
      return {arch::e4m3_to_halves(adjacent), arch::e4m3_to_halves(adjacent >> 16)};
    } else {
      return {expand_upper_bytes(word << 8), expand_upper_bytes(word)};
    }
  }

  // One pair, from two codes that are zero-extended.
  MMAOPS_DEVICE static u32 expand_pair(u32 first, u32 second) {
    if constexpr (kConverts) {
      return arch::e4m3_to_halves(first | second << 8);
    } else {
      return expand_upper_bytes(first << 8 | second << 24);
    }
  }

 private:
  MMAOPS_DEVICE static u32 expand_upper_bytes(u32 word) {
    constexpr u32 kSigns = 0x80008000, kMagnitudes = 0x7F007F00;
    constexpr int kShift = kSame<P, Half> ? 1 : 4;
    const u32 pair = (word & kSigns) | (word >> kShift & kMagnitudes >> kShift);
    if constexpr (!kMayBeNaN) return pair;
    const u32 is_nan = ((word & kMagnitudes) + 0x01000100) & kSigns;
    return pair | (is_nan - (is_nan >> 15));
  }
};

template <class P>
struct E2M1Format {
  static constexpr int kBits = 4, kExponentGap = kSame<P, Half> ? 14 : 126;

  MMAOPS_DEVICE static Words<4> expand(u32 word) {
    if constexpr (kSame<P, Half>) {  // All four bits land in the upper byte: four codes at a time.
      const u32 even = (word << 4 & 0x80808080) | (word << 1 & 0x0E0E0E0E);
      const u32 odd = (word & 0x80808080) | (word >> 3 & 0x0E0E0E0E);
      return {arch::permute_bytes(even, 0, 0x2404), arch::permute_bytes(odd, 0, 0x2404),
              even & 0xFF00FF00, odd & 0xFF00FF00};
    } else {  // A multiplication makes two shifted copies: one for the sign, one for the rest.
      Words<4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 codes = word >> i / 2 * 8 & 0x000F000Fu << i % 2 * 4;
        pairs[i] = codes * (0x1040u >> i % 2 * 4) & 0x81C081C0;
      }
      return pairs;
    }
  }
};

// The type that pairs are multiplied in.
template <class C>
using PairType = ConditionalType<C::Mma::kIsMmaSync, typename C::Mma::DecodedType, Half>;

template <class C, class Format>
struct SmallFloatDecoder : CodeDecoder<C, Format::kBits> {
  using Base = CodeDecoder<C, Format::kBits>;
  using Mma = typename C::Mma;
  using Decoded = typename Base::Decoded;
  using P = PairType<C>;
  using ScaleFormat = E4M3Format<P, C::kConvertsE4M3, false>;
  static constexpr int kPairs = Base::kPairs, kGap = Format::kExponentGap;

  // NVFP4: an e2m1 code times an e4m3 scale has 6 significant bits, so it is exact in any P. The
  // multiplier is scale * 2^kScaleExponent, which P holds up to the largest scale, 448.
  static constexpr bool kScalesWeights =
      Format::kBits == 4 && kSame<typename C::Scale, E4M3> && C::kSpanIsGroup && C::kSpanK == 16;
  static constexpr int kScaleExponent = kSame<P, Half> ? 7 : 118;
  static constexpr int kRemainingGap = kScalesWeights ? kGap - kScaleExponent : 0;

  MMAOPS_DEVICE static constexpr float get_unit() {
    return 1 << (!kMultiplies ? kGap : C::kFlushesSubnormals ? 0 : kRemainingGap);
  }

  struct Row {
    float scale;
    u32 multipliers;
  };

  MMAOPS_DEVICE static void load_rows(const Group (&groups)[Mma::kRows], Row (&rows)[Mma::kRows]) {
    if constexpr (kScalesWeights) {
      constexpr int kExponent = ScaleFormat::kExponentGap + kScaleExponent;
      constexpr int kFirstExponent = min(kExponent, 127);
      u32 pair = ScaleFormat::expand_pair(groups[0].scale_bits, groups[Mma::kRows - 1].scale_bits);
      pair = multiply_pairs<P>(pair, get_power_pair<P>(kFirstExponent));
      if constexpr (kExponent > kFirstExponent) {
        pair = multiply_pairs<P>(pair, get_power_pair<P>(kExponent - kFirstExponent));
      }
#pragma unroll
      for (int i = 0; i < Mma::kRows; ++i) {
        rows[i] = {1, Mma::kRows == 1 ? pair : arch::permute_bytes(pair, 0, i ? 0x3232 : 0x1010)};
      }
    } else {
#pragma unroll
      for (int i = 0; i < Mma::kRows; ++i) {
        rows[i] = {groups[i].scale, get_power_pair<P>(kGap)};
      }
    }
  }

  template <int kWords>
  MMAOPS_DEVICE static auto decode(const Words<kWords>& stored, const Row (&rows)[Mma::kRows],
                                   int) {
    Words<kWords * kPairs> pairs;
#pragma unroll
    for (int i = 0; i < kWords; ++i) pairs.set(i * kPairs, Format::expand(stored[i]));
#pragma unroll
    for (int i = 0; i < (kMultiplies ? kWords * kPairs : 0); ++i) {
      pairs[i] = multiply_pairs<P>(pairs[i], rows[i % Mma::kRows].multipliers);
      if constexpr (kScalesWeights && C::kFlushesSubnormals) {
        pairs[i] = multiply_pairs<P>(pairs[i], get_power_pair<P>(kRemainingGap));
      }
    }
    return widen(pairs);
  }

 private:
  // Otherwise the gap goes into the unit. bfloat16's is so wide that products would underflow, and
  // RDNA's documents do not say that its matrix instructions keep subnormal inputs.
  static constexpr bool kMultiplies = kScalesWeights || kSame<P, BFloat16> || C::kRescales ||
                                      C::kFlushesSubnormals ||
                                      (!Mma::kIsNvidia && !Mma::kIsMfma && kSame<Decoded, Half>);

  template <int kCount>
  MMAOPS_DEVICE static auto widen(const Words<kCount>& pairs) {
    typename Mma::template Fragment<Decoded> fragment;
    if constexpr (kSame<Decoded, P>) {
      fragment = pairs;
    } else if constexpr (kSame<Decoded, float>) {
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) fragment[i] = bit_cast<u32>(get_float<Half>(pairs, i));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        fragment.set(i, add_halves_as_bfloat16(pairs.template slice<2>(i), 0, 0));
      }
    }
    return fragment;
  }
};

// Packing rejects NaN codes, so only a compiled graph's plain weight may have them.
template <class C, bool kMayBeNaN = false>
struct E4M3Decoder : SmallFloatDecoder<C, E4M3Format<PairType<C>, C::kConvertsE4M3, kMayBeNaN>> {};

template <class C>
struct E2M1Decoder : SmallFloatDecoder<C, E2M1Format<PairType<C>>> {};

}  // namespace mmaops::gpu
