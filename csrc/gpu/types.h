// The vocabulary of the GPU kernels. There is no standard library here: NVRTC has none.
#pragma once

#include "common/params.h"

namespace mmaops::gpu {

using u8 = unsigned char;
using i8 = signed char;
using u32 = unsigned;
using u64 = unsigned long long;

// Element types are tags with a size. Their values travel in Words.
enum class Half : unsigned short {};
enum class BFloat16 : unsigned short {};
enum class E4M3 : u8 {};
enum class E8M0 : u8 {};
enum class NibblePair : u8 {};  // An unsigned scale, and an offset above it.
struct Absent {};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Conditional {
  using Type = A;
};
template <class A, class B>
struct Conditional<false, A, B> {
  using Type = B;
};
template <bool kFirst, class A, class B>
using ConditionalType = typename Conditional<kFirst, A, B>::Type;

template <class E>
constexpr int kSize = sizeof(E);

// Registers. Every index must be a constant once loops are unrolled, or they move to memory.
template <int kCount>
struct Words {
  u32 at[kCount];

  MMAOPS_DEVICE u32& operator[](int i) { return at[i]; }
  MMAOPS_DEVICE u32 operator[](int i) const { return at[i]; }

  template <int kLength>
  MMAOPS_DEVICE Words<kLength> slice(int first) const {
    Words<kLength> part;
#pragma unroll
    for (int i = 0; i < kLength; ++i) part[i] = at[first + i];
    return part;
  }

  template <int kLength>
  MMAOPS_DEVICE void set(int first, const Words<kLength>& part) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) at[first + i] = part[i];
  }
};

// What a load of this many bytes returns, zero-extended.
template <int kBytes>
using Bytes = Words<(kBytes + 3) / 4>;

constexpr int kVectorBytes = 16;  // The widest load of every GPU.
using Vector = Bytes<kVectorBytes>;

enum class Instruction {
  kMma16x8x16,
  kMfma16x16x16,
  kMfma32x32x8,
  kMfma16x16x32,
  kMfma32x32x16,
  kWmmaRdna3,
  kWmmaRdna4,
};

template <class T>
MMAOPS_DEVICE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
MMAOPS_DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
MMAOPS_DEVICE constexpr T ceil_div(T x, int y) {
  return (x + (y - 1)) / y;
}

template <class To, class From>
MMAOPS_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  MMAOPS_COPY(&to, &from, sizeof(To));
  return to;
}

}  // namespace mmaops::gpu
