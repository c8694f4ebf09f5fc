// The split-K reduction adds up slices of k from the workspace, in order. It also applies the
// epilogue to the library's product: one slice, or with no workspace, the result itself.
//
// Config: T, kBatched, kDependent, kCluster (false), kThreads.
#pragma once

#include "gpu/epilogue.h"

namespace mmaops::gpu {

// accumulators += the first `count` elements at `from`.
template <class E, int kCount>
MMAOPS_DEVICE void add_values(float (&accumulators)[kCount], const char* from, i64 count) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    accumulators[i] +=
        to_float<E>(arch::load<kSize<E>>(from + min<i64>(i, count - 1) * kSize<E>)[0]);
  }
}

// A workgroup takes kColumns of one row.
template <class C>
MMAOPS_DEVICE void split_k_reduction(const Params& p) {
  using T = typename C::T;
  constexpr int kCount = 4, kColumns = kCount * C::kThreads;
  begin_kernel<C>();
  const auto tile_offset = TileScheduler<C::kBatched, 1, kColumns>::get_tile(p);
  const Epilogue<C> epilogue(p, tile_offset.batch);
  const i64 m = tile_offset.m, n = tile_offset.n + kCount * arch::thread_index();
  wait_for_operands<C>();
  if (n >= p.n) return;

  float accumulators[kCount] = {};
  if (p.workspace.dtype != DType::kNone) {
#pragma unroll 4
    for (int slice = 0; slice < p.split_k; ++slice) {
      add_values<float>(accumulators, epilogue.get_partial_address(slice, m, n), p.n - n);
    }
  } else {
    add_values<T>(accumulators, epilogue.address(p.out, m, n), p.n - n);
  }
  epilogue.finish(m, n, accumulators);
}

}  // namespace mmaops::gpu
