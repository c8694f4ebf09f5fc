// Operations on vectors that are the same for every instruction set.
#pragma once

#include <type_traits>
#include <utility>

#include "cpu/isa/types.h"

namespace mmaops::cpu {
namespace {

constexpr int kLineBytes = 64;

// A constant that a generic lambda can take as an argument.
template <auto kValue>
struct Constant {
  static constexpr auto value = kValue;
  constexpr operator decltype(kValue)() const { return kValue; }
};

// Of scalars, or lane by lane. If either is NaN the result is `y`.
template <class T>
MMAOPS_INLINE constexpr T min(T x, T y) {
  return x < y ? x : y;
}
template <class T>
MMAOPS_INLINE constexpr T max(T x, T y) {
  return x > y ? x : y;
}
template <class T>
MMAOPS_INLINE constexpr T clamp(T x, T lower, T upper) {
  return min(max(x, lower), upper);
}

constexpr i64 ceil_div(i64 x, i64 y) { return (x + y - 1) / y; }
constexpr i64 round_up(i64 x, i64 multiple) { return ceil_div(x, multiple) * multiple; }

// Calls f(Constant<count>), for a count from 1 to kMaxCount.
template <int kMaxCount, class F>
MMAOPS_INLINE void dispatch_count(int count, const F& f) {
  if constexpr (kMaxCount > 1) {
    if (count < kMaxCount) return dispatch_count<kMaxCount - 1>(count, f);
  }
  f(Constant<kMaxCount>{});
}

// The address need not be mapped.
template <int kLocality = 3>
MMAOPS_INLINE void prefetch(const void* base, i64 offset_bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset_bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}

// --- Arithmetic ----------------------------------------------------------------------------------

MMAOPS_INLINE VecF32 abs(VecF32 x) { return VecF32(VecI32(x) & 0x7fffffff); }

// One ulp of this value is 1, so adding it rounds to nearest and leaves the result in
// the low bits. For magnitudes below 2^22.
constexpr float kRoundingBias = 0x1.8p23f;
MMAOPS_INLINE VecF32 round(VecF32 x) { return x + kRoundingBias - kRoundingBias; }
MMAOPS_INLINE VecI32 round_to_ints(VecF32 x) {
  return VecI32(VecU32(x + kRoundingBias) - VecU32(splat(kRoundingBias)));
}

// --- Shuffles ------------------------------------------------------------------------------------

template <class Permutation, class V, int... kLane>
MMAOPS_INLINE V shuffle(V x, V y, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, Permutation::get_source_lane(kLane)...);
#else
  return __builtin_shuffle(
      x, y, decltype(x == y){Constant<Permutation::get_source_lane(kLane)>::value...});
#endif
}

// Lane i of the result is lane `Permutation::get_source_lane(i)` of x followed by y.
template <class Permutation, class V>
MMAOPS_INLINE V shuffle(V x, V y) {
  return shuffle<Permutation>(x, y, std::make_integer_sequence<int, sizeof x / sizeof x[0]>{});
}

template <class Table, int... kByte>
constexpr VecU8 create_byte_table(std::integer_sequence<int, kByte...>) {
  return VecU8{Table::get_byte(kByte % 16)...};
}

// The `table` of `lookup_bytes` whose entries are `Table::get_byte(index)`.
template <class Table>
constexpr VecU8 kByteTable =
    create_byte_table<Table>(std::make_integer_sequence<int, sizeof(VecU8)>{});

// Interleaves the low or high halves of each 16 bytes, for vectors of kCount elements. With floats
// that is x0 y0 x1 y1, or x2 y2 x3 y3.
template <int kHalf, int kCount = kLanes>
struct Zip {
  static constexpr int kRun = kCount * 4 / kLanes;
  static constexpr int get_source_lane(int i) {
    return i / kRun * kRun + kHalf * kRun / 2 + i % kRun / 2 + i % 2 * kCount;
  }
};

// Transposes each 4 x 4 bytes.
struct TransposeBytes {
  static constexpr int get_source_lane(int i) { return i / 16 * 16 + i % 4 * 4 + i % 16 / 4; }
};

// The even elements of each run of kRun, and then its odd ones.
template <int kRun>
struct Unzip {
  static constexpr int get_source_lane(int i) {
    return i / kRun * kRun + i % (kRun / 2) * 2 + i % kRun / (kRun / 2);
  }
};

// Alternates the even or odd runs of kRun lanes of x and y.
template <int kRun, int kOdd>
struct InterleaveRuns {
  static constexpr int get_source_lane(int i) {
    return (i & ~kRun) + kOdd * kRun + (i & kRun ? kLanes : 0);
  }
};

template <int kDistance>
struct SwapLanes {
  static constexpr int get_source_lane(int i) { return i ^ kDistance; }
};

// Combines the lanes whose indices agree modulo kOutputLanes.
template <int kOutputLanes = 1, int kDistance = kLanes / 2, class V, class F>
MMAOPS_INLINE V reduce_lanes(V x, const F& f) {
  if constexpr (kDistance < kOutputLanes) {
    return x;
  } else {
    return reduce_lanes<kOutputLanes, kDistance / 2>(f(x, shuffle<SwapLanes<kDistance>>(x, x)), f);
  }
}

template <int kOutputLanes = 1, class V>
MMAOPS_INLINE V sum_lanes(V x) {
  return reduce_lanes<kOutputLanes>(x, [](V y, V z) { return y + z; });
}

template <class V>
MMAOPS_INLINE auto max_lane(V x) {
  return reduce_lanes(x, [](V y, V z) { return max(y, z); })[0];
}

// The sums of four vectors, in the first four lanes.
MMAOPS_INLINE VecF32 sum_four_vectors(const VecF32 (&x)[4]) {
  const auto pair = [](VecF32 y, VecF32 z) {
    return shuffle<Zip<0>>(y, z) + shuffle<Zip<1>>(y, z);
  };
  return sum_lanes<4>(pair(pair(x[0], x[2]), pair(x[1], x[3])));
}

template <class Low, class High, int kDistance>
MMAOPS_INLINE void apply_butterfly(VecF32 (&x)[kLanes]) {
  MMAOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & kDistance) continue;
    const VecF32 y = x[i], z = x[i + kDistance];
    x[i] = shuffle<Low>(y, z), x[i + kDistance] = shuffle<High>(y, z);
  }
}

// First inside each 4 x 4 block, where x86 shuffles are cheapest, and then the blocks.
template <int kSize = kLanes>
MMAOPS_INLINE void transpose(VecF32 (&x)[kLanes]) {
  if constexpr (kSize == 4) {
    apply_butterfly<Zip<0>, Zip<1>, 2>(x);
    apply_butterfly<Zip<0>, Zip<1>, 1>(x);
  } else {
    transpose<kSize / 2>(x);
    apply_butterfly<InterleaveRuns<kSize / 2, 0>, InterleaveRuns<kSize / 2, 1>, kSize / 2>(x);
  }
}

}  // namespace
}  // namespace mmaops::cpu
