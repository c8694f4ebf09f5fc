// Chooses the file that defines mmaops::gpu::arch: the only code that may hold asm, builtins or a
// vendor's #if. Each defines what the rows of its targets make kernels call.
//
// Every target
//   thread_index, thread_count, subgroup_index, workgroup_x, workgroup_y, workgroup_z
//   load<bytes>, store<bytes>, load_once      global memory; load_once bypasses the nearest cache
//   load_shared<bytes>, store_shared<bytes>   shared memory, addressed by offset
//   keep, keep_loads, pin, hide_constant      hints to the compiler
//   sync_workgroup, shuffle_xor
//   and_or, permute_bytes, fma, fma_pairs<Half>, reciprocal, exp2, half_to_float, float_to_half
//   select_bytes<selector bits>               a permute by run-time selectors: NVIDIA 4, AMD 8
//   kRoundsPairs                              whether round_pair<T> exists
//   mma<instruction, T>(c, a, b)              one matrix instruction, in its own register order
// With converts_e4m3       e4m3_to_halves
// With async_copy          start_async_copy, commit_copies, wait_for_copies<pending>,
//                          sync_subgroup, workgroup_count_x
// With mma.sync            load_matrices<transposed>, fma_pairs<BFloat16>
// With MFMA or WMMA        add_pairs<Half>, add_halves_to_floats
// With MFMA                is_true_in_any_lane; interleave_mfma, a hint to the compiler
// With RDNA3's WMMA        swap_halves
// With dependent_launch    hopper.h, up to its warpgroup instructions
// With wgmma               the rest of hopper.h
//
// MMAOPS_KERNEL(name, threads, occupancy) opens a kernel's definition; its argument is `p`.
// `occupancy` is what the compiler must leave registers for: workgroups per SM on NVIDIA, waves per
// SIMD on AMD.
#pragma once

#if defined(MMAOPS_EMULATOR)
#include "emulator/arch.h"
#elif defined(__AMDGCN__)
#include "gpu/arch/amd.h"
#else
#include "gpu/arch/hopper.h"
#include "gpu/arch/nvidia.h"
#endif
