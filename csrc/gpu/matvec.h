// The decode kernel: a few rows of activations against weights that are read once.
//
// A workgroup takes up to kPasses tiles of the result, and each of its subgroups a slice of k:
// every `step`-th K block. A K block's activations are loaded once, and multiply each tile in a
// *pass*. A subgroup keeps kStages K blocks in flight and shares nothing, so the main loop has no
// workgroup barrier. The slices meet once, in shared memory, and are added in order.
//
// Grid: (workgroups along n x batches, slices across workgroups, tiles of m). A workgroup's tiles
// are a grid's width apart.
// Config, beyond operands.h:
//   kActivationStages  2 loads the activations a K block ahead, with kAsyncCopy
//   kHasRemainderK      k may end within a K block
//   kAsyncCopy    weights in flight wait in shared memory, not in registers
//   kLoaders      the subgroup size
//   kSliceBytes   the shared memory that the launch provides for each subgroup
#pragma once

#include "gpu/gating.h"
#include "gpu/matvec_loops.h"

namespace mmaops::gpu {

template <class C>
MMAOPS_DEVICE void matvec(const Params& p) {
  using Mma = typename C::Mma;
  constexpr int kTileM = C::kTilesM * Mma::kTileM, kTileN = C::kTilesN * Mma::kTileN;
  constexpr int kColumns = C::kPasses * kTileN;
  static_assert(kTileM * kRowBytes<kColumns> <= C::kSliceBytes);
  static_assert(C::kPasses == 1 ||
                (Weights<C>::kPacked && !C::kBatched && !C::kCluster && !C::kIndexed));
  begin_kernel<C>();

  // Find the tiles and the slice.
  const int thread = arch::thread_index(), lane = u32(thread) % Mma::kLanes;
  const u32 subgroup = arch::subgroup_index<Mma::kLanes>();
  const u32 subgroups = u32(arch::thread_count()) / Mma::kLanes;
  using Scheduler = TileScheduler<C::kBatched, kTileM, kTileN>;
  const auto tile_offset = Scheduler::template get_decode_tile<C::kIndexed>(p);
  Slice slice = {arch::workgroup_y() * subgroups + subgroup, p.split_k * subgroups,
                 u32(ceil_div<u64>(p.k, C::kBlockK)), 1, 0};
  if constexpr (C::kPasses > 1) {
    slice.pass_tiles = arch::workgroup_count_x() * C::kTilesN;
    slice.pass_count = Scheduler::template count_decode_tiles<C::kPasses>(p);
  }

  // In the end each thread finishes an *item* of kCount elements of a row, or a few.
  constexpr int kCount = Mma::kIsMmaSync && C::kTilesM > 1 && !C::kCluster ? 4 : 1;
  constexpr int kItemsPerRow = kColumns / kCount;
  const Epilogue<C> epilogue(p, tile_offset.batch);
  const auto get_row = [&](u32 item) { return tile_offset.m + item / kItemsPerRow; };
  const auto get_column = [&](u32 item) {
    const u32 column = item % kItemsPerRow * kCount;
    return tile_offset.n + i64{column / kTileN} * slice.pass_tiles * Mma::kTileN + column % kTileN;
  };
  const auto get_addresses = [&](u32 item) {
    return epilogue.get_addresses(min(get_row(item), p.m - 1), min(get_column(item), p.n - 1));
  };

  // While the previous kernel drains, pull the weights into L2 in the order that they are needed,
  // and work out every address. The first K block goes before the addresses, in case that kernel
  // has already ended. The others go after: ptxas would lift the wait above all that shares its
  // block.
  const auto prefetch = [&](u32 first, u32 end) {
    if constexpr (C::kDependent && Weights<C>::kPacked && !C::kIndexed) {
      if (lane != 0) return;
#pragma unroll 1
      for (u32 k_block = first; k_block < min(end, p.prefetch_k_blocks); k_block += slice.step) {
#pragma unroll 1
        for (u32 pass = slice.pass_count; pass-- > 0;) {
#pragma unroll
          for (int i = 0; i < C::kTilesN; ++i) {
            PackedTile<C>(p, tile_offset.n, pass * slice.pass_tiles + i).prefetch(k_block);
          }
        }
      }
    }
  };
  prefetch(slice.first, slice.first + 1);
  MatvecLoop<C> loop(p, tile_offset, lane, subgroup);
  auto element = get_addresses(thread);
  prefetch(slice.first + slice.step, slice.end);
  wait_for_operands<C>();

  // A first item of one element has its bias, scale and residual travel with the first K blocks.
  constexpr bool kLoadsOperandsFirst = kCount == 1 && !C::kCluster && !C::kGated;
  EpilogueOperands<kCount> operands;
  if constexpr (kLoadsOperandsFirst) epilogue.load(operands, element, 1);
  Accumulator<C> accumulators[C::kPasses];
#pragma unroll
  for (int pass = 0; pass < C::kPasses; ++pass) {
    accumulators[pass].units.load(p, tile_offset.n, pass * slice.pass_tiles, lane);
  }
  if (slice.first < slice.end) loop.run(accumulators, slice);

  // Add up this workgroup's slices, an item to a thread.
  const int rows = min<i64>(kTileM, p.m - tile_offset.m);
#pragma unroll
  for (int pass = 0; pass < C::kPasses; ++pass) {
    accumulators[pass].template store_to_shared<kColumns>(lane, subgroup * C::kSliceBytes, 0,
                                                          pass * kTileN, rows);
  }
  arch::sync_workgroup();
  if constexpr (C::kGated) {
    write_gated_rows<C, kColumns, 1>(p, rows, 0, tile_offset.n, subgroups, C::kSliceBytes);
  }
  const int item_count = C::kGated ? 0 : rows * kItemsPerRow;
#pragma unroll 1
  for (int item = thread; item < item_count; item += arch::thread_count()) {
    const int offset =
        u32(item) / kItemsPerRow * kRowBytes<kColumns> + u32(item) % kItemsPerRow * 4 * kCount;
    float sum[kCount] = {};
#pragma unroll
    for (u32 i = 0; i < C::kThreads / Mma::kLanes; ++i) {
      if (i >= subgroups) continue;
      const auto words = arch::load_shared<4 * kCount>(offset + i * C::kSliceBytes);
#pragma unroll
      for (int j = 0; j < kCount; ++j) sum[j] += get_float<float>(words, j);
    }
    const i64 m = get_row(item), n = get_column(item);
    if constexpr (C::kCluster) {
      arch::store_shared<4>(offset, {bit_cast<u32>(sum[0])});
    } else if (n < p.n && kLoadsOperandsFirst && item == thread && !epilogue.is_deferred()) {
      epilogue.finish(element.out, sum, operands, 1);
    } else if (n < p.n) {
      epilogue.write(arch::workgroup_y(), m, n, sum);
    }
  }
  if constexpr (C::kCluster) {
    epilogue.template write_rows<kTileN, 1>(0, rows, tile_offset.m, tile_offset.n,
                                            arch::workgroup_y(), thread, arch::thread_count());
  }
}

}  // namespace mmaops::gpu
