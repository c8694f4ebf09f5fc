// gpu/arch/arch.h's interface on the host, for every target at once. MMAOPS_EMULATOR is the
// subgroup size.
#pragma once

#include "emulator/api.h"

#define MMAOPS_KERNEL(name, threads, occupancy)                                                  \
  static void name##_body(const mmaops::Params& p);                                              \
  extern "C" __attribute__((visibility("default"))) const char* name(                            \
      const mmaops::Params& p, const mmaops::Geometry& geometry, const mmaops::Span* spans) {    \
    return mmaops::emulator::launch({#name, name##_body, threads, MMAOPS_EMULATOR}, p, geometry, \
                                    spans);                                                      \
  }                                                                                              \
  static void name##_body(const mmaops::Params& p)

namespace mmaops::gpu::arch {

using emulator::arrive;
using emulator::arrive_after_copies;
using emulator::commit_copies;
using emulator::float_to_half;
using emulator::half_to_float;
using emulator::init_barrier;
using emulator::prefetch;
using emulator::start_async_copy;
using emulator::start_bulk_copy;
using emulator::sync_cluster;
using emulator::sync_subgroup;
using emulator::sync_workgroup;
using emulator::wait_for_barrier;
using emulator::wait_for_previous_kernel;
using emulator::wgmma_commit;
using emulator::wgmma_fence;
using emulator::wgmma_wait;

inline int thread_index() { return emulator::position().thread; }
inline int thread_count() { return emulator::position().geometry->threads; }
inline u32 workgroup_x() { return emulator::position().workgroup[0]; }
inline u32 workgroup_y() { return emulator::position().workgroup[1]; }
inline u32 workgroup_z() { return emulator::position().workgroup[2]; }
inline u32 workgroup_count_x() { return emulator::position().geometry->grid[0]; }

template <int kLanes>
int subgroup_index() {
  static_assert(kLanes == MMAOPS_EMULATOR);
  return thread_index() / kLanes;
}

// Memory. The counters tell one instruction from another by its return address, hence the inlining.

#define MMAOPS_ACCESS __attribute__((always_inline)) inline

template <int kBytes>
MMAOPS_ACCESS Bytes<kBytes> load(const char* from) {
  Bytes<kBytes> words = {};
  emulator::load_global(&words, from, kBytes);
  return words;
}

MMAOPS_ACCESS Vector load_once(const char* from) { return load<kVectorBytes>(from); }

template <int kBytes>
MMAOPS_ACCESS void store(char* to, const Bytes<kBytes>& words) {
  emulator::store_global(to, &words, kBytes);
}

template <int kBytes>
MMAOPS_ACCESS Bytes<kBytes> load_cluster(int rank, int offset) {
  Bytes<kBytes> words = {};
  emulator::load_shared(&words, rank, offset, kBytes);
  return words;
}

template <int kBytes>
MMAOPS_ACCESS Bytes<kBytes> load_shared(int offset) {
  return load_cluster<kBytes>(emulator::kOwnRank, offset);
}

template <int kBytes>
MMAOPS_ACCESS void store_shared(int offset, const Bytes<kBytes>& words) {
  emulator::store_shared(offset, &words, kBytes);
}

template <bool kTransposed>
MMAOPS_ACCESS Vector load_matrices(int offset) {
  Vector words;
  emulator::load_matrices(words.at, offset, kTransposed);
  return words;
}

inline u32 shared_address(int offset) { return offset; }

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

// Between lanes

inline float shuffle_xor(float value, int mask) {
  return bit_cast<float>(emulator::shuffle_xor(bit_cast<u32>(value), mask));
}

inline u32 swap_halves(u32 value) { return emulator::shuffle_xor(value, 16); }

inline bool is_true_in_any_lane(bool condition) {
  u32 found = condition;
  for (int mask = 1; mask < MMAOPS_EMULATOR; mask *= 2) found |= emulator::shuffle_xor(found, mask);
  return found;
}

// Arithmetic

inline u32 and_or(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }

inline float reciprocal(float x) { return 1 / x; }
inline float exp2(float x) { return __builtin_exp2f(x); }

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64{high} << 32 | low;
  u32 picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return picked;
}

// For a selector over 7, prmt and v_perm_b32 give signs or constants, which no kernel means to use.
template <int kSelectorBits>
u32 select_bytes(u32 low, u32 high, u32 selector) {
  u32 nibbles = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 index = selector >> kSelectorBits * i & ((1 << kSelectorBits) - 1);
    if (index > 7) return ~0u;
    nibbles |= index << 4 * i;
  }
  return permute_bytes(low, high, nibbles);
}

inline u32 e4m3_to_halves(u32 bits) {
  const auto convert = [](u32 code) -> u32 {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    if (exponent == 15 && mantissa == 7) return 0x7FFF;
    const float magnitude =
        exponent ? __builtin_ldexpf(8 + mantissa, exponent - 10) : mantissa / 512.f;
    return float_to_half(code & 0x80 ? -magnitude : magnitude);
  };
  return convert(bits) | convert(bits >> 8) << 16;
}

// The product is exact in a double. libm's fmaf would be a call for every weight.
inline float fma(float a, float b, float c) { return double{a} * b + c; }

constexpr bool kRoundsPairs = true;

template <class T>
u32 round_pair(float low, float high) {
  const auto round = [](float value) -> u32 {
    if constexpr (kSame<T, Half>) return float_to_half(value);
    const u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// It rounds through float32, which the kernels cannot see: their results are exact.
template <class T>
u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto widen = [](u32 bits) {
    return kSame<T, Half> ? half_to_float(bits) : bit_cast<float>(bits << 16);
  };
  return round_pair<T>(fma(widen(a), widen(b), widen(c)),
                       fma(widen(a >> 16), widen(b >> 16), widen(c >> 16)));
}

template <class T>
u32 add_pairs(u32 a, u32 b) {
  static_assert(kSame<T, Half>);
  return fma_pairs<T>(a, 0x3C003C00, b);
}

// What a matrix core reads: on gfx90a, subnormals count as zero.
template <class T, int kWords>
Words<kWords> read_matrix_operand(Words<kWords> pairs) {
#if defined(MMAOPS_FLUSHES_SUBNORMALS)
  constexpr u32 kExponent = kSame<T, Half> ? 0x7C00 : 0x7F80;
  for (u32& pair : pairs.at) {
    pair &= (pair & kExponent ? 0xFFFF : 0) | (pair >> 16 & kExponent ? 0xFFFF0000 : 0);
  }
#endif
  return pairs;
}

inline void add_halves_to_floats(float (&c)[4], const Words<2>& halves) {
  const Words<2> operand = read_matrix_operand<Half>(halves);
  for (int i = 0; i < 4; ++i) c[i] += half_to_float(operand[i / 2] >> i % 2 * 16);
}

template <Instruction kInstruction, class T, int kAccumulators, int kWordsA, int kWordsB>
void mma(float (&c)[kAccumulators], const Words<kWordsA>& a, const Words<kWordsB>& b) {
  emulator::mma(kInstruction, kSame<T, BFloat16>, c, read_matrix_operand<T>(a).at,
                read_matrix_operand<T>(b).at);
}

template <class T, int kTiles>
void wgmma(float (&c)[kTiles][4], const Words<4>& a, u64 b) {
  emulator::wgmma(8 * kTiles, kSame<T, BFloat16>, c[0], a.at, b);
}

// These steer the hardware's scheduler or the compiler, and change no result.

inline void keep(const char*&) {}
inline void keep_loads() {}
inline u32 hide_constant(u32 value) { return value; }
inline void allow_next_kernel() {}
template <class Register>
void pin(Register&) {}
template <int kRegisters>
void release_registers() {}
template <int kRegisters>
void claim_registers() {}
template <int kLeading, int kMfma, int kVector, int kRepeats>
void interleave_mfma() {}

}  // namespace mmaops::gpu::arch
