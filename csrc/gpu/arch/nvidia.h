// NVIDIA, from Turing on. The interface is listed in arch.h.
#pragma once

#define MMAOPS_DEVICE __device__ __forceinline__
#define MMAOPS_COPY memcpy
#define MMAOPS_KERNEL(name, threads, occupancy) \
  extern "C" __global__ void __launch_bounds__(threads, occupancy) name(const mmaops::Params p)

#include "gpu/types.h"

// wgmma's swizzle is a function of the address, and repeats every 1024 bytes.
extern __shared__ __align__(1024) char mmaops_shared[];

namespace mmaops::gpu::arch {

MMAOPS_DEVICE int thread_index() { return threadIdx.x; }
MMAOPS_DEVICE int thread_count() { return blockDim.x; }
MMAOPS_DEVICE u32 workgroup_x() { return blockIdx.x; }
MMAOPS_DEVICE u32 workgroup_y() { return blockIdx.y; }
MMAOPS_DEVICE u32 workgroup_z() { return blockIdx.z; }
MMAOPS_DEVICE u32 workgroup_count_x() { return gridDim.x; }

// The shuffle proves to the compiler that branches on it keep the warp together.
template <int kLanes>
MMAOPS_DEVICE int subgroup_index() {
  static_assert(kLanes == 32);
  return __shfl_sync(~0u, threadIdx.x / 32, 0);
}

// Memory

template <int kBytes>
MMAOPS_DEVICE Bytes<kBytes> load(const char* from) {
  if constexpr (kBytes == 16) {
    const uint4 v = *reinterpret_cast<const uint4*>(from);
    return {v.x, v.y, v.z, v.w};
  } else if constexpr (kBytes == 8) {
    const uint2 v = *reinterpret_cast<const uint2*>(from);
    return {v.x, v.y};
  } else if constexpr (kBytes == 4) {
    return {*reinterpret_cast<const u32*>(from)};
  } else if constexpr (kBytes == 2) {
    return {*reinterpret_cast<const unsigned short*>(from)};
  } else {
    return {*reinterpret_cast<const u8*>(from)};
  }
}

template <int kBytes>
MMAOPS_DEVICE void store(char* to, const Bytes<kBytes>& v) {
  if constexpr (kBytes == 16) {
    *reinterpret_cast<uint4*>(to) = uint4{v[0], v[1], v[2], v[3]};
  } else if constexpr (kBytes == 8) {
    *reinterpret_cast<uint2*>(to) = uint2{v[0], v[1]};
  } else if constexpr (kBytes == 4) {
    *reinterpret_cast<u32*>(to) = v[0];
  } else {
    static_assert(kBytes == 2);
    *reinterpret_cast<unsigned short*>(to) = v[0];
  }
}

// Not .nc: that would let the load move above the wait for the kernel that wrote the data.
MMAOPS_DEVICE Vector load_once(const char* from) {
  Vector v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])
               : "l"(__cvta_generic_to_global(from)));
  return v;
}

template <int kBytes>
MMAOPS_DEVICE Bytes<kBytes> load_shared(int offset) {
  return load<kBytes>(mmaops_shared + offset);
}

template <int kBytes>
MMAOPS_DEVICE void store_shared(int offset, const Bytes<kBytes>& v) {
  store<kBytes>(mmaops_shared + offset, v);
}

MMAOPS_DEVICE u32 shared_address(int offset) {
  return static_cast<u32>(__cvta_generic_to_shared(mmaops_shared)) + offset;
}

#define MMAOPS_LDMATRIX(order)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3])                            \
               : "r"(shared_address(offset))                                               \
               : "memory")

// Four 8 x 8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8.
template <bool kTransposed>
MMAOPS_DEVICE Vector load_matrices(int offset) {
  Vector v;
  if constexpr (kTransposed) {
    MMAOPS_LDMATRIX(".trans");
  } else {
    MMAOPS_LDMATRIX("");
  }
  return v;
}

#undef MMAOPS_LDMATRIX

// One vector into shared memory; zeros, and no read, unless `inside`.
MMAOPS_DEVICE void start_async_copy(int offset, const char* from, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(offset)),
               "l"(__cvta_generic_to_global(from)), "r"(inside ? 16 : 0)
               : "memory");
}

MMAOPS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
MMAOPS_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Makes the compiler finish an address here, instead of rebuilding it at each use.
MMAOPS_DEVICE void keep(const char*& address) {
  u64 global = __cvta_generic_to_global(address);
  asm volatile("" : "+l"(global));
  address = static_cast<const char*>(__cvta_global_to_generic(global));
}

// The value is finished here: work on it does not move past this point, nor does any load.
MMAOPS_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
MMAOPS_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// A constant that stays in a register. ptxas would move it into one before each use; it cannot know
// that workgroups have one axis.
MMAOPS_DEVICE u32 hide_constant(u32 value) { return value | threadIdx.z; }

// ptxas orders loads as it sees fit.
MMAOPS_DEVICE void keep_loads() {}

// Between lanes

MMAOPS_DEVICE void sync_workgroup() { __syncthreads(); }
MMAOPS_DEVICE void sync_subgroup() { __syncwarp(); }
MMAOPS_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Arithmetic

// (x & mask) | bits. Left to itself the compiler takes two instructions, one for each constant.
MMAOPS_DEVICE u32 and_or(u32 x, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

// Byte i of the result is the byte of high:low that nibble i of `selector` names.
MMAOPS_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  return __byte_perm(low, high, selector);
}

// The same for a selector that is not a constant. The top bit of each of its four nibbles must be
// clear, which __byte_perm would spend an instruction on.
template <int kSelectorBits>
MMAOPS_DEVICE u32 select_bytes(u32 low, u32 high, u32 selector) {
  static_assert(kSelectorBits == 4);
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

MMAOPS_DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }

MMAOPS_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MMAOPS_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Of the low 16 bits.
MMAOPS_DEVICE float half_to_float(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
  return value;
}

MMAOPS_DEVICE u32 float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// The two low bytes, in order. From sm_89 on.
MMAOPS_DEVICE u32 e4m3_to_halves(u32 bits) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(bits)));
  return pair;
}

constexpr bool kRoundsPairs = __CUDA_ARCH__ >= 800;

// To nearest, ties to even.
template <class T>
MMAOPS_DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// a * b + c in each half, with subnormal operands and results.
template <class T>
MMAOPS_DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (kSame<T, Half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

#define MMAOPS_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

template <Instruction kInstruction, class T>
MMAOPS_DEVICE void mma(float (&c)[4], const Words<4>& a, const Words<2>& b) {
  static_assert(kInstruction == Instruction::kMma16x8x16);
  if constexpr (kSame<T, Half>) {
    MMAOPS_MMA("f16");
  } else {
    MMAOPS_MMA("bf16");
  }
}

#undef MMAOPS_MMA

// Named by code that only AMD's targets instantiate.
template <class T>
MMAOPS_DEVICE u32 add_pairs(u32 a, u32 b);
MMAOPS_DEVICE u32 swap_halves(u32 value);
MMAOPS_DEVICE void add_halves_to_floats(float (&c)[4], const Words<2>& halves);
MMAOPS_DEVICE bool is_true_in_any_lane(bool condition);

}  // namespace mmaops::gpu::arch
