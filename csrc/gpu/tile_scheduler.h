// The tile scheduler: which tile of the result, in which batch, a workgroup computes.
#pragma once

#include "gpu/arch/arch.h"

namespace mmaops::gpu {

// One index of the batch loops.
template <bool kBatched>
class Batch {
 public:
  MMAOPS_DEVICE Batch(const Params& p, u32 linear) : linear_(kBatched ? linear : 0) {
    if constexpr (kBatched) {
#pragma unroll
      for (int i = kMaxBatchLoops - 1; i >= 0; --i) {
        index_[i] = 0;
        if (i < p.batch_loops) {
          const u32 extent = p.batch[i];
          index_[i] = linear % extent, linear /= extent;
        }
      }
    }
  }

  MMAOPS_DEVICE u32 linear() const { return linear_; }

  // In elements. A broadcast axis has stride 0.
  MMAOPS_DEVICE i64 offset(const View& view) const {
    i64 offset = 0;
    if constexpr (kBatched) {
#pragma unroll
      for (int i = 0; i < kMaxBatchLoops; ++i) offset += index_[i] * view.batch[i];
    }
    return offset;
  }

 private:
  u32 linear_, index_[kMaxBatchLoops];
};

// Where a workgroup's tile of the result starts.
template <bool kBatched>
struct TileOffset {
  i64 m, n;
  Batch<kBatched> batch;
};

template <bool kBatched, int kTileM, int kTileN>
class TileScheduler {
 public:
  using Offset = TileOffset<kBatched>;

  // Work tiles are numbered down groups of kGroupSizeM rows of tiles. Those that run together then
  // form a block, and find each other's operands in L2.
  MMAOPS_DEVICE static Offset get_tile(const Params& p, u32 index = arch::workgroup_x()) {
    constexpr u32 kGroupSizeM = 8;
    const u32 tiles_m = ceil_div<u64>(p.m, kTileM), tiles_n = get_tile_count_n(p);
    const u32 batch = kBatched ? index / (tiles_m * tiles_n) : 0;
    index -= batch * tiles_m * tiles_n;
    const u32 first = index / tiles_n / kGroupSizeM * kGroupSizeM;
    const u32 height = min(kGroupSizeM, tiles_m - first);
    index -= first * tiles_n;
    return {i64{first + index % height} * kTileM, i64{index / height} * kTileN, {p, batch}};
  }

  // Calls function(offset) for a persistent workgroup's tiles: every gridDim.x-th.
  template <class Function>
  MMAOPS_DEVICE static void for_each_tile(const Params& p, Function function) {
    static_assert(!kBatched);
    const u32 tile_count = ceil_div<u32>(p.m, kTileM) * get_tile_count_n(p);
    u32 index = arch::workgroup_x();
#pragma unroll 1
    do {
      function(get_tile(p, index));
    } while ((index += arch::workgroup_count_x()) < tile_count);
  }

  // Decode has no time to divide: grid axis z counts along m, and x along n. With
  // kIndexed, z has already selected the rows.
  template <bool kIndexed>
  MMAOPS_DEVICE static Offset get_decode_tile(const Params& p) {
    const u32 batch = kBatched ? arch::workgroup_x() / get_tile_count_n(p) : 0;
    const u32 tile_n = arch::workgroup_x() - batch * get_tile_count_n(p);
    return {kIndexed ? 0 : i64{arch::workgroup_z()} * kTileM, i64{tile_n} * kTileN, {p, batch}};
  }

  // A decode workgroup also takes every gridDim.x-th tile along n after that one, up to kMaxCount.
  template <int kMaxCount>
  MMAOPS_DEVICE static u32 count_decode_tiles(const Params& p) {
    u32 count = 1;
#pragma unroll
    for (int i = 1; i < kMaxCount; ++i) {
      count += arch::workgroup_x() + i * arch::workgroup_count_x() < get_tile_count_n(p);
    }
    return count;
  }

 private:
  MMAOPS_DEVICE static u32 get_tile_count_n(const Params& p) { return ceil_div<u64>(p.n, kTileN); }
};

}  // namespace mmaops::gpu
