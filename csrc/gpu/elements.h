// Elements within words: reading, converting and rounding them.
#pragma once

#include "gpu/arch/arch.h"

namespace mmaops::gpu {

template <class E>
constexpr bool kIsFloat = kSame<E, Half> || kSame<E, BFloat16> || kSame<E, float>;

// The bits of element `index`, zero-extended.
template <class E, int kWords>
MMAOPS_DEVICE u32 get_bits(const Words<kWords>& words, int index) {
  constexpr int kPerWord = 4 / kSize<E>, kBits = 8 * kSize<E>;
  return words[index / kPerWord] >> (index % kPerWord * kBits) & (~0u >> (32 - kBits));
}

// Sets an element that is zero so far.
template <class E, int kWords>
MMAOPS_DEVICE void set_bits(Words<kWords>& words, int index, u32 bits) {
  constexpr int kPerWord = 4 / kSize<E>;
  words[index / kPerWord] |= bits << (index % kPerWord * 8 * kSize<E>);
}

template <class E>
MMAOPS_DEVICE float to_float(u32 bits) {
  if constexpr (kSame<E, Half>) {
    return arch::half_to_float(bits);
  } else if constexpr (kSame<E, E4M3>) {  // Never NaN: packing rejects that, as for E8M0.
    return arch::half_to_float((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256;
  } else if constexpr (kSame<E, E8M0>) {  // The smallest, 2^-127, is subnormal.
    return bit_cast<float>(max(bits << 23, 1u << 22));
  } else if constexpr (kIsFloat<E>) {
    return bit_cast<float>(bits << (32 - 8 * kSize<E>));
  } else {
    return static_cast<E>(bits);
  }
}

template <class E, int kWords>
MMAOPS_DEVICE float get_float(const Words<kWords>& words, int index) {
  return to_float<E>(get_bits<E>(words, index));
}

// To nearest, ties to even.
template <class E>
MMAOPS_DEVICE u32 round_to(float value) {
  const u32 bits = bit_cast<u32>(value);
  if constexpr (kSame<E, Half>) {
    return arch::float_to_half(value);
  } else if constexpr (kSame<E, BFloat16> && arch::kRoundsPairs) {
    return arch::round_pair<E>(value, 0);
  } else if constexpr (kSame<E, BFloat16>) {
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  } else {
    return bits;
  }
}

// Two values of a 16-bit type, in one word.
template <class E>
MMAOPS_DEVICE u32 round_to_pair(float low, float high) {
  if constexpr (arch::kRoundsPairs) {
    return arch::round_pair<E>(low, high);
  } else {
    return round_to<E>(low) | round_to<E>(high) << 16;
  }
}

// Rounds and stores the first `count` of kCount adjacent values, in vectors where it can.
template <class E, int kCount>
MMAOPS_DEVICE void store_values(char* to, const float (&values)[kCount], i64 count) {
  constexpr int kBytes = kCount * kSize<E>, kStep = min(kBytes, kVectorBytes);
  Bytes<kBytes> words = {};
  if constexpr (kSize<E> == 2 && kCount % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) words[i / 2] = round_to_pair<E>(values[i], values[i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) set_bits<E>(words, i, round_to<E>(values[i]));
  }
  if (kCount == 1 || (count >= kCount && reinterpret_cast<u64>(to) % kStep == 0)) {
#pragma unroll
    for (int at = 0; at < kBytes; at += kStep) {
      arch::store<kStep>(to + at, words.template slice<ceil_div(kStep, 4)>(at / 4));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) arch::store<kSize<E>>(to + i * kSize<E>, {get_bits<E>(words, i)});
    }
  }
}

}  // namespace mmaops::gpu
