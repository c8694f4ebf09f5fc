// The GEMM kernel: tiles of both operands stream through a pipeline of kStages in shared memory.
//
// Grid: (tiles x batches, slices of k). A slice is every split_k-th K block.
// Config, beyond operands.h:
//   kSubgroupsM, kSubgroupsN   how the subgroups share the tile
//   kLoaders                   the threads that fill the pipeline: here, all
//   kAsyncCopy                 the target copies to shared memory without registers
//   kSharedBytes               what the launch provides
#pragma once

#include "gpu/gating.h"
#include "gpu/tiles.h"

namespace mmaops::gpu {

template <class C>
MMAOPS_DEVICE void gemm(const Params& p) {
  using Mma = typename C::Mma;
  constexpr int kSubgroupM = C::kTilesM * Mma::kTileM, kSubgroupN = C::kTilesN * Mma::kTileN;
  constexpr int kTileM = C::kSubgroupsM * kSubgroupM, kTileN = C::kSubgroupsN * kSubgroupN;
  using A = PlainTile<C, typename C::T, C::kAccessA, kTileM>;
  using B = WeightTile<C, C::kSubgroupsN * C::kTilesN>;
  constexpr int kStageBytes = ceil_div(A::kBytes + B::kBytes, 128) * 128;  // Whole rows of banks.
  constexpr int kPipelineBytes = C::kStages * kStageBytes;
  static_assert(C::kThreads == C::kSubgroupsM * C::kSubgroupsN * Mma::kLanes);
  static_assert(C::kLoaders == C::kThreads && C::kStages >= 2 && kPipelineBytes <= C::kSharedBytes);
  begin_kernel<C>();

  // Find the tile, and this subgroup's part of it.
  const int thread = arch::thread_index(), lane = u32(thread) % Mma::kLanes;
  const u32 subgroup = arch::subgroup_index<Mma::kLanes>();
  const int first_m = subgroup / C::kSubgroupsN * kSubgroupM;
  const int first_tile_n = subgroup % C::kSubgroupsN * C::kTilesN;
  const auto tile_offset = TileScheduler<C::kBatched, kTileM, kTileN>::get_tile(p);
  const u32 slice = arch::workgroup_y(), slices = p.split_k;
  const u32 k_block_count = ceil_div<u64>(p.k, C::kBlockK);
  A a(p, p.a, tile_offset.batch.offset(p.a), tile_offset.m, p.m, thread);
  B b(p, tile_offset, thread);

  // A group of copies is committed even if empty, so that the wait's count stays a constant.
  const auto issue_load = [&](int stage, u32 k_block) {
    if (k_block < k_block_count) {
      b.issue_load(stage + A::kBytes, k_block);
      a.issue_load(stage, k_block);
    }
    if constexpr (C::kAsyncCopy) arch::commit_copies();
  };
  const auto store_to_shared = [&](int stage, u32 k_block) {
    if (k_block >= k_block_count) return;
    b.store_to_shared(stage + A::kBytes);
    a.store_to_shared(stage);
  };

  if (first_m == 0) prefetch_weights<C>(p, tile_offset, first_tile_n, lane);
  wait_for_operands<C>();

  // Fill all stages but one.
#pragma unroll 1
  for (int i = 0; i < C::kStages - 1; ++i) {
    issue_load(i * kStageBytes, slice + i * slices);
    store_to_shared(i * kStageBytes, slice + i * slices);
  }

  // One barrier per K block says both that this stage is full and that the last one is free.
  Accumulator<C> accumulators;
  int stage = 0, free_stage = kPipelineBytes - kStageBytes;
#pragma unroll 1
  for (u32 k_block = slice; k_block < k_block_count; k_block += slices) {
    if constexpr (C::kAsyncCopy) arch::wait_for_copies<C::kStages - 2>();
    arch::sync_workgroup();
    // Codes take few registers, so their reads can hide behind the issue of the next copies.
    const u32 ahead = k_block + (C::kStages - 1) * slices;
    Weights<C> weights;
    if constexpr (!C::Decoder::kScaled) issue_load(free_stage, ahead);
    b.read(weights, stage + A::kBytes, lane, first_tile_n, k_block);
    if constexpr (C::Decoder::kScaled) issue_load(free_stage, ahead);
    accumulators.template multiply_k_block<Mma::kHighRegisterPressure>(
        weights, [&](int m, int run) {
          return A::read(stage, lane, first_m + m * Mma::kTileM, Mma::get_m_lane(lane), run);
        });
    store_to_shared(free_stage, ahead);
    free_stage = stage;
    stage = stage + kStageBytes == kPipelineBytes ? 0 : stage + kStageBytes;
  }

  accumulators.units.load(p, tile_offset.n, first_tile_n, lane);

  // The accumulators leave through the pipeline's memory, as many rows at a time as it holds, so
  // that the epilogue reads and writes along rows.
  constexpr int kPassRows = C::kSharedBytes / kRowBytes<kTileN> / Mma::kTileM * Mma::kTileM;
  static_assert(kPassRows > 0);
  const Epilogue<C> epilogue(p, tile_offset.batch);
  const int tile_rows = min<i64>(kTileM, p.m - tile_offset.m);
#pragma unroll 1
  for (int done = 0; done < tile_rows; done += kPassRows) {
    const int rows = min(kPassRows, tile_rows - done);
    arch::sync_workgroup();
    accumulators.template store_to_shared<kTileN>(lane, 0, first_m - done,
                                                  first_tile_n * Mma::kTileN, rows);
    if constexpr (!C::kCluster) arch::sync_workgroup();
    if constexpr (C::kGated) {
      write_gated_rows<C, kTileN, 4>(p, rows, tile_offset.m + done, tile_offset.n);
    } else {
      epilogue.template write_rows<kTileN, 4>(0, rows, tile_offset.m + done, tile_offset.n, slice,
                                              thread, C::kThreads);
    }
    if constexpr (kPassRows >= kTileM) break;  // Tells the compiler that the accumulators are dead.
  }
}

}  // namespace mmaops::gpu
