// Reading plain matrices, and waiting for the kernel that writes them.
//
// Every kernel is a function template over a Config, which runtime/gpu/sources.py writes:
//   T, Mma, Decoder         the activations' type, the intrinsic (mma.h), the decoder (decoders/)
//   kAccessA, kAccessB      how each operand can be read
//   kTilesM, kTilesN        the intrinsic's tiles per subgroup
//   kBlockK                 the k of one step of the main loop: a *K block*
//   kSpanK                  the k that is sure to share a scale: a *span*, which divides a K block
//   kStages                 K blocks in flight
//   kMatrixLoads            both operands come by ldmatrix, with k numbered as in the manual. Plain
//                           rows' runs would have to be moved into mma.sync's order, for each use.
//   kBatched                whether there are batch loops
//   kDependent, kCluster    Hopper's dependent launch, and split-K over a cluster
//   kIndexed, kGated        for products over experts: experts.h
//   kConvertsE4M3, kFlushesSubnormals   the target has that conversion, or such matrix cores
// what group_parameters.h lists, and what its own file does.
#pragma once

#include "gpu/elements.h"
#include "gpu/tile_scheduler.h"

namespace mmaops::gpu {

enum class Access {
  kPacked,    // A packed weight.
  kKMajor,    // Rows are whole, aligned vectors.
  kMnMajor,   // Columns are: a transposed operand.
  kStrided,   // Any strides and alignment.
  kGathered,  // The same, through an act-order weight's `order`.
};

// The column of a that an act-order weight's column k meets. A buffer may come from anywhere.
MMAOPS_DEVICE i64 get_ordered_column(const Params& p, i64 k) {
  return min<i64>(arch::load<4>(p.order.data + 4 * k)[0], p.k - 1);
}

// kCount elements of a row from `k` on, one load each. Those past the row's end are zero.
template <class E, Access kAccess, int kCount>
MMAOPS_DEVICE auto load_elements(const Params& p, const char* row, i64 stride, i64 k) {
  Bytes<kCount * kSize<E>> words = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    // Reading the last element again spares a branch, so that the loads go out together.
    const i64 inside = min(k + i, p.k - 1);
    const i64 column = kAccess == Access::kGathered ? get_ordered_column(p, inside) : inside;
    const u32 bits = arch::load<kSize<E>>(row + column * stride * kSize<E>)[0];
    set_bits<E>(words, i, k + i < p.k ? bits : 0);
  }
  return words;
}

// The same from `k + ahead` on, by vectors if the operand allows. Unless kIsMasked, all are known
// to be inside the row. `ahead` is a constant, and kept apart so that it stays one in the
// instruction.
template <class E, Access kAccess, int kCount, bool kIsMasked = true>
MMAOPS_DEVICE auto load_k_major(const Params& p, const char* row, i64 stride, i64 k,
                                int ahead = 0) {
  if constexpr (kAccess == Access::kKMajor) {
    constexpr int kBytes = kCount * kSize<E>, kStep = min(kBytes, kVectorBytes);
    Bytes<kBytes> words = {};
#pragma unroll
    for (int at = 0; at < kBytes; at += kStep) {
      if (!kIsMasked || k + ahead + at / kSize<E> < p.k) {
        words.set(at / 4, arch::load<kStep>(row + k * kSize<E> + (ahead * kSize<E> + at)));
      }
    }
    return words;
  } else {
    return load_elements<E, kAccess, kCount>(p, row, stride, k + ahead);
  }
}

// Lets the next kernel's prologue overlap this kernel.
template <class C>
MMAOPS_DEVICE void begin_kernel() {
  if constexpr (C::kDependent) arch::allow_next_kernel();
}

// Ends a kernel's prologue, which may touch no global memory.
template <class C>
MMAOPS_DEVICE void wait_for_operands() {
  if constexpr (C::kDependent) arch::wait_for_previous_kernel();
}

}  // namespace mmaops::gpu
