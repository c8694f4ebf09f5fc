// AMD's CDNA and RDNA. Builtins, so that the compiler places the waits and the hazard no-ops; see
// sync_workgroup for the one exception. The interface is listed in arch.h.
#pragma once

#define MMAOPS_DEVICE __attribute__((device, always_inline)) inline
#define MMAOPS_COPY __builtin_memcpy
#define MMAOPS_KERNEL(name, threads, occupancy)                              \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads), \
                            amdgpu_waves_per_eu(occupancy))) void            \
  name(const mmaops::Params p)

#include "gpu/types.h"

extern __attribute__((shared, aligned(16))) char mmaops_shared[];

namespace mmaops::gpu::arch {

template <class E, int kCount>
using Native = E __attribute__((ext_vector_type(kCount)));

MMAOPS_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
MMAOPS_DEVICE int thread_count() { return __builtin_amdgcn_workgroup_size_x(); }
MMAOPS_DEVICE u32 workgroup_x() { return __builtin_amdgcn_workgroup_id_x(); }
MMAOPS_DEVICE u32 workgroup_y() { return __builtin_amdgcn_workgroup_id_y(); }
MMAOPS_DEVICE u32 workgroup_z() { return __builtin_amdgcn_workgroup_id_z(); }

// In a scalar register, and so is all the addressing that follows from it.
template <int kLanes>
MMAOPS_DEVICE int subgroup_index() {
  return __builtin_amdgcn_readfirstlane(thread_index() / kLanes);
}

// Memory

template <int kBytes>
struct Unit {
  using Type = Native<u32, kBytes / 4>;
};
template <>
struct Unit<2> {
  using Type = unsigned short;
};
template <>
struct Unit<1> {
  using Type = u8;
};

// A pointer of no address space would compile to flat loads, which also wait on shared memory.
template <int kBytes>
MMAOPS_DEVICE auto in_global(const char* address) {
  using Type = typename Unit<kBytes>::Type;
  return (__attribute__((address_space(1))) Type*)address;
}

template <int kBytes>
MMAOPS_DEVICE auto in_shared(int offset) {
  return reinterpret_cast<typename Unit<kBytes>::Type*>(mmaops_shared + offset);
}

template <int kBytes>
MMAOPS_DEVICE Bytes<kBytes> to_words(typename Unit<kBytes>::Type unit) {
  if constexpr (kBytes < 4) {
    return {unit};
  } else {
    return bit_cast<Bytes<kBytes>>(unit);
  }
}

template <int kBytes>
MMAOPS_DEVICE typename Unit<kBytes>::Type to_unit(const Bytes<kBytes>& words) {
  if constexpr (kBytes < 4) {
    return words[0];
  } else {
    return bit_cast<typename Unit<kBytes>::Type>(words);
  }
}

template <int kBytes>
MMAOPS_DEVICE Bytes<kBytes> load(const char* from) {
  return to_words<kBytes>(*in_global<kBytes>(from));
}

template <int kBytes>
MMAOPS_DEVICE void store(char* to, const Bytes<kBytes>& v) {
  *in_global<kBytes>(to) = to_unit<kBytes>(v);
}

MMAOPS_DEVICE Vector load_once(const char* from) {
  return to_words<kVectorBytes>(__builtin_nontemporal_load(in_global<kVectorBytes>(from)));
}

template <int kBytes>
MMAOPS_DEVICE Bytes<kBytes> load_shared(int offset) {
  return to_words<kBytes>(*in_shared<kBytes>(offset));
}

template <int kBytes>
MMAOPS_DEVICE void store_shared(int offset, const Bytes<kBytes>& v) {
  *in_shared<kBytes>(offset) = to_unit<kBytes>(v);
}

// The compiler splits addresses into scalar and vector parts better than a hint would.
MMAOPS_DEVICE void keep(const char*&) {}

// The value is finished here: work on it does not move past this point, nor does any load.
MMAOPS_DEVICE void pin(float& value) { asm volatile("" : "+v"(value)::"memory"); }

// A constant that stays in a register: counting the bits of an empty mask adds 0. Unlike an empty
// asm statement, it can be hoisted out of a loop.
MMAOPS_DEVICE u32 hide_constant(u32 value) { return __builtin_amdgcn_mbcnt_lo(0, value); }

// Keeps the loads so far ahead of all that follows. Moved, they would be waited for too early.
MMAOPS_DEVICE void keep_loads() {
  __atomic_signal_fence(__ATOMIC_SEQ_CST);
  __builtin_amdgcn_sched_barrier(0);
}

// Asks the scheduler to order the preceding instructions as kLeading vector ALU instructions, then
// kRepeats times kMfma MFMAs and kVector vector ALU instructions. Dependencies take precedence.
template <int kLeading, int kMfma, int kVector, int kRepeats>
MMAOPS_DEVICE void interleave_mfma() {
  constexpr int kVectorMask = 0x2, kMfmaMask = 0x8;
  __builtin_amdgcn_sched_group_barrier(kVectorMask, kLeading, 0);
#pragma unroll
  for (int i = 0; i < kRepeats; ++i) {
    __builtin_amdgcn_sched_group_barrier(kMfmaMask, kMfma, 0);
    __builtin_amdgcn_sched_group_barrier(kVectorMask, kVector, 0);
  }
}

// Between lanes

// s_barrier does not wait for a wave's stores to shared memory. The fence asks for that wait, but
// the compiler drops it at the top of a loop that is entered with none in flight, whatever the back
// edge brings. So this one wait is spelt out.
//
// Waves exchange data only through LDS, so the fences name that address space. A fence over global
// memory would also invalidate RDNA's vector cache at every barrier.
MMAOPS_DEVICE void sync_workgroup() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
#if defined(__GFX9__) || defined(__GFX10__) || defined(__GFX11__)
  asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#else
  asm volatile("s_wait_dscnt 0" ::: "memory");
#endif
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

MMAOPS_DEVICE float shuffle_xor(float value, int mask) {
  const int lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
  return bit_cast<float>(__builtin_amdgcn_ds_bpermute((lane ^ mask) * 4, bit_cast<int>(value)));
}

// The value of the lane 16 away, in a wave of 32.
MMAOPS_DEVICE u32 swap_halves(u32 value);
#if defined(__GFX11__)
MMAOPS_DEVICE u32 swap_halves(u32 value) {
  return __builtin_amdgcn_permlanex16(value, value, 0x76543210, 0xFEDCBA98, true, false);
}
#endif

// In a wave of 64. It is expected to be false.
MMAOPS_DEVICE bool is_true_in_any_lane(bool condition);
#if defined(__GFX9__)
MMAOPS_DEVICE bool is_true_in_any_lane(bool condition) {
  return __builtin_expect(__builtin_amdgcn_ballot_w64(condition) != 0, false);
}
#endif

// Arithmetic

// One instruction, which takes one constant.
MMAOPS_DEVICE u32 and_or(u32 x, u32 mask, u32 bits) { return (x & mask) | hide_constant(bits); }

// Byte i of the result is the byte of high:low that byte i of `selector` names, from 0 to 7.
template <int kSelectorBits>
MMAOPS_DEVICE u32 select_bytes(u32 low, u32 high, u32 selector) {
  static_assert(kSelectorBits == 8);
  return __builtin_amdgcn_perm(high, low, selector);
}

// The same by nibble i of a constant `selector`.
MMAOPS_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  selector = (selector | selector << 8) & 0x00FF00FF;
  return select_bytes<8>(low, high, (selector | selector << 4) & 0x0F0F0F0F);
}

MMAOPS_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
MMAOPS_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
MMAOPS_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }

// Of the low 16 bits.
MMAOPS_DEVICE float half_to_float(u32 bits) {
  return bit_cast<_Float16>(static_cast<unsigned short>(bits));
}

MMAOPS_DEVICE u32 float_to_half(float value) {
  return bit_cast<unsigned short>(static_cast<_Float16>(value));
}

template <class T>
MMAOPS_DEVICE u32 add_pairs(u32 a, u32 b) {
  static_assert(kSame<T, Half>, "there is no packed bfloat16 arithmetic");
  return bit_cast<u32>(bit_cast<Native<_Float16, 2>>(a) + bit_cast<Native<_Float16, 2>>(b));
}

// a * b + c in each half, with subnormal operands and results.
template <class T>
MMAOPS_DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  static_assert(kSame<T, Half>, "there is no packed bfloat16 arithmetic");
  using Pair = Native<_Float16, 2>;
  return bit_cast<u32>(
      __builtin_elementwise_fma(bit_cast<Pair>(a), bit_cast<Pair>(b), bit_cast<Pair>(c)));
}

// c[i] += float16 element i of `halves`, in float32. Every lane of the wave must be active.
//
// CDNA does it in one instruction. The 4x4x4 MFMA multiplies 16 independent blocks of four lanes:
// lane j of a block holds row j of A, and column j of B, C and D. With A the identity, D = B + C
// within each lane. RDNA takes one v_fma_mix_f32 per element.
MMAOPS_DEVICE void add_halves_to_floats(float (&c)[4], const Words<2>& halves) {
  using Halves = Native<_Float16, 4>;
#if defined(__GFX9__)
  constexpr u64 kHalfOne = 0x3C00;
  const Halves identity_row = bit_cast<Halves>(kHalfOne << thread_index() % 4 * 16);
  const Native<float, 4> result = __builtin_amdgcn_mfma_f32_4x4x4f16(
      identity_row, bit_cast<Halves>(halves), Native<float, 4>{c[0], c[1], c[2], c[3]}, 0, 0, 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] = result[i];
#else
  float one = 1;  // Opaque, or the compiler would split the FMA into a conversion and an addition.
  asm("" : "+s"(one));
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] = fma(bit_cast<Halves>(halves)[i], one, c[i]);
#endif
}

// The operands' types depend on the template's arguments, so a compiler that predates one of these
// builtins does not look it up until a kernel asks for it.
#define MMAOPS_ISSUE(instruction, half, bfloat, BFloat, ...)                                  \
  if constexpr (kInstruction == Instruction::instruction) {                                   \
    if constexpr (kSame<T, Half>) {                                                           \
      using Operand = Native<_Float16, 2 * kWords>;                                           \
      accumulators =                                                                          \
          __builtin_amdgcn_##half(bit_cast<Operand>(a), bit_cast<Operand>(b), __VA_ARGS__);   \
    } else {                                                                                  \
      using Operand = Native<BFloat, 2 * kWords>;                                             \
      accumulators =                                                                          \
          __builtin_amdgcn_##bfloat(bit_cast<Operand>(a), bit_cast<Operand>(b), __VA_ARGS__); \
    }                                                                                         \
  }

template <Instruction kInstruction, class T, int kAccumulators, int kWords>
MMAOPS_DEVICE void mma(float (&c)[kAccumulators], const Words<kWords>& a, const Words<kWords>& b) {
  Native<float, kAccumulators> accumulators;
#pragma unroll
  for (int i = 0; i < kAccumulators; ++i) accumulators[i] = c[i];
  // clang-format off
  MMAOPS_ISSUE(kMfma16x16x16, mfma_f32_16x16x16f16, mfma_f32_16x16x16bf16_1k, short, accumulators, 0, 0, 0)
  MMAOPS_ISSUE(kMfma32x32x8, mfma_f32_32x32x8f16, mfma_f32_32x32x8bf16_1k, short, accumulators, 0, 0, 0)
  MMAOPS_ISSUE(kMfma16x16x32, mfma_f32_16x16x32_f16, mfma_f32_16x16x32_bf16, __bf16, accumulators, 0, 0, 0)
  MMAOPS_ISSUE(kMfma32x32x16, mfma_f32_32x32x16_f16, mfma_f32_32x32x16_bf16, __bf16, accumulators, 0, 0, 0)
  MMAOPS_ISSUE(kWmmaRdna3, wmma_f32_16x16x16_f16_w32, wmma_f32_16x16x16_bf16_w32, short, accumulators)
  MMAOPS_ISSUE(kWmmaRdna4, wmma_f32_16x16x16_f16_w32_gfx12, wmma_f32_16x16x16_bf16_w32_gfx12,
               short, accumulators)
  // clang-format on
#pragma unroll
  for (int i = 0; i < kAccumulators; ++i) c[i] = accumulators[i];
}

#undef MMAOPS_ISSUE

// Named by code that only NVIDIA's targets instantiate.
constexpr bool kRoundsPairs = false;
template <class T>
MMAOPS_DEVICE u32 round_pair(float low, float high);
MMAOPS_DEVICE u32 e4m3_to_halves(u32 bits);
template <bool kTransposed>
MMAOPS_DEVICE Vector load_matrices(int offset);
MMAOPS_DEVICE u32 workgroup_count_x();
MMAOPS_DEVICE void sync_subgroup();
MMAOPS_DEVICE void start_async_copy(int offset, const char* from, bool inside);
MMAOPS_DEVICE void commit_copies();
template <int kPending>
MMAOPS_DEVICE void wait_for_copies();
MMAOPS_DEVICE void allow_next_kernel();
MMAOPS_DEVICE void wait_for_previous_kernel();
MMAOPS_DEVICE void prefetch(const char* from, u32 bytes);
MMAOPS_DEVICE void sync_cluster();
template <int kBytes>
MMAOPS_DEVICE Bytes<kBytes> load_cluster(int rank, int offset);

}  // namespace mmaops::gpu::arch
