// Hopper's warpgroup GEMM. One warpgroup fills a pipeline, and two multiply from it. Weights are
// the A operand, decoded into registers as for mma.sync; the tensor cores read the activations from
// shared memory. Those come from the staging kernel, already in the order and swizzle that wgmma
// reads, so a stage of them is one bulk copy and needs no tensor map.
//
// No weight is rounded, and there is only one set of accumulators: they count in units of the
// current group's scale, and are multiplied by the ratio of two scales between groups. One
// warpgroup rescales while the tensor cores work for the other.
//
// Grid: (persistent workgroups, slices of k). A slice is every split_k-th K block.
// Config: as for gemm.h, with kLoaders one warpgroup, and
//   kRescales     a row has more than one scale, which the decoder does not apply itself
#pragma once

#include "gpu/fragment_epilogue.h"
#include "gpu/pipeline.h"
#include "gpu/stage_activations.h"
#include "gpu/tiles.h"

namespace mmaops::gpu {

template <class C>
class WarpgroupGemm {
  using T = typename C::T;
  using Mma = typename C::Mma;
  using Decoder = typename C::Decoder;
  using W = Weights<C>;
  using B = WeightTile<C, C::kSubgroupsN * C::kTilesN>;
  using Accumulators = float[C::kTilesN][C::kTilesM][4];
  static constexpr int kWarps = C::kSubgroupsN, kTileM = C::kTilesM * Mma::kTileM;
  using Scheduler = TileScheduler<false, kTileM, kWarps * C::kTilesN * Mma::kTileN>;

  // Shared memory: [stages of a][stages of b][barriers].
  static constexpr int kBoxBytes = kTileM * kBoxK * kSize<T>;
  static constexpr int kABytes = C::kBlockK / kBoxK * kBoxBytes;
  static constexpr int kBBytes = ceil_div(B::kBytes, 128) * 128, kBOffset = C::kStages * kABytes;
  using PipelineState = Pipeline<C::kStages, kBOffset + C::kStages * kBBytes>;

  static_assert(Mma::kIsMmaSync && C::kTilesN <= 2 && C::kSubgroupsM == 1 && kWarps == 8);
  static_assert(C::kLoaders == 128 && C::kThreads == 384 && C::kBlockK % kBoxK == 0);
  static_assert(kBoxBytes % 1024 == 0 && PipelineState::kEndOffset <= C::kSharedBytes);
  static_assert(C::kAsyncCopy && !C::kBatched && !C::kCluster && !Decoder::kAddsOffset);
  static_assert(Decoder::kTerms == 1 && !(Decoder::kScalesWeights && C::kRescales));
  static_assert(C::kAccessB != Access::kStrided, "the full barrier waits for async copies only");
  static_assert(C::kStages >= 2, "consumers read a stage before they release the previous one");

 public:
  MMAOPS_DEVICE static void run(const Params& p) {
    begin_kernel<C>();
    const int thread = arch::thread_index(), warp = arch::subgroup_index<Mma::kLanes>();
    const int lane = u32(thread) % Mma::kLanes;
    PipelineState::init(thread, C::kLoaders + 1, kWarps);
    if (warp < kWarps) prefetch_weights<C>(p, Scheduler::get_tile(p), warp * C::kTilesN, lane);
    arch::sync_workgroup();
    wait_for_operands<C>();

    // The launch gives each thread 168 registers: 56 + 2 * 224 in all.
    if (warp >= kWarps) {
      arch::release_registers<56>();
      load_tiles(p, thread - kWarps * Mma::kLanes);
    } else {
      arch::claim_registers<224>();
      compute_tiles(p, warp, lane);
    }
  }

 private:
  MMAOPS_DEVICE static u32 get_block_count(const Params& p) {
    return ceil_div<u64>(p.k, C::kBlockK);
  }

  MMAOPS_DEVICE static void load_tiles(const Params& p, int thread) {
    PipelineState pipeline;
    Scheduler::for_each_tile(p, [&](const TileOffset<false>& tile) {
      B b(p, tile, thread);
      const char* a = p.a.data + tile.m * p.a.row * kSize<T>;
#pragma unroll 1
      for (u32 block = arch::workgroup_y(); block < get_block_count(p); block += p.split_k) {
        pipeline.wait_until_empty();
        if (thread == 0) {
          arch::start_bulk_copy(pipeline.get_stage() * kABytes, a + u64{block} * kABytes, kABytes,
                                pipeline.get_full_barrier());
        }
        b.issue_load(kBOffset + pipeline.get_stage() * kBBytes, block);
        arch::arrive_after_copies(pipeline.get_full_barrier());
        pipeline.advance();
      }
    });
    // A thread must outlive its copies.
    arch::commit_copies();
    arch::wait_for_copies<0>();
  }

  // A warp's main loop over one tile. A K block is an even number of *steps*, in the order [k][n
  // tile], and each is decoded while the one before multiplies. No wgmma is in flight at the loop's
  // back edge, or ptxas would serialise them all.
  class MainLoop {
    static constexpr int kSteps = max(2, (C::kRescales ? W::kSpans : 1) * C::kTilesN);
    static constexpr int kStepRuns = W::kRuns * C::kTilesN / kSteps;
    static constexpr int kStepK = kStepRuns * Mma::kDepth;

   public:
    MMAOPS_DEVICE MainLoop(const Params& p, const TileOffset<false>& tile,
                           Accumulators& accumulators, int warp, int lane)
        : b_(p, tile, 0), accumulators_(accumulators), warp_(warp), lane_(lane) {
#pragma unroll
      for (int i = 0; i < 2 * C::kTilesN; ++i) units_[i / 2][i % 2] = 1;
    }

    MMAOPS_DEVICE void run(const Params& p, const TileOffset<false>& tile,
                           PipelineState& pipeline) {
      const u32 block_count = get_block_count(p);
      u32 block = arch::workgroup_y();
      if (block >= block_count) return;
      read_block(pipeline, block);
      decode_step(0);
#pragma unroll
      for (int n = 0; n < C::kTilesN; ++n) Accumulator<C>::pin(accumulators_[n]);
#pragma unroll 1
      while (block < block_count) {
        const PipelineState current = pipeline;
        pipeline.advance();
        block += p.split_k;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const int next = (step + 1) % kSteps;
          issue_step(step, current.get_stage() * kABytes);
          // Dense fragments are weights_'s own registers, which read_block overwrites.
          if (!Decoder::kScaled && next == 0) arch::wgmma_wait();
          // ptxas lifts the wait above all that shares its basic block, so this branch also keeps
          // the next K block's decoding ahead of the wait.
          const bool has_next = next > 0 || block < block_count;
          if (has_next && next == 0) read_block(pipeline, block);
          if (has_next) decode_step(next);
          arch::wgmma_wait();
          Accumulator<C>::pin(accumulators_[step % C::kTilesN]);
          if (next == 0) current.release(lane_);
          if (has_next) rescale_step(next);
        }
      }
      if constexpr (Decoder::kScaled) {
        RowUnits<C> row_units;
        row_units.load(p, tile.n, warp_ * C::kTilesN, lane_);
#pragma unroll
        for (int n = 0; n < C::kTilesN; ++n) {
          scale_accumulators(
              n, {units_[n][0] * row_units.get(n, 0), units_[n][1] * row_units.get(n, 1)});
        }
      }
    }

   private:
    MMAOPS_DEVICE static constexpr int get_first_k(int step) { return step / C::kTilesN * kStepK; }

    MMAOPS_DEVICE void decode_step(int step) {
      const int n = step % C::kTilesN, k = get_first_k(step);
      if (!Decoder::kScalesWeights && k % C::kSpanK == 0) read_rows(n, k / C::kSpanK);
      auto& fragments = fragments_[step % 2];
#pragma unroll
      for (int run = 0; run < kStepRuns; ++run) {
        if constexpr (Decoder::kScalesWeights)
          weights_.read_run_rows(n, k / Mma::kDepth + run, rows_);
        fragments.set(8 * run, weights_.fragment(n, k / Mma::kDepth + run, rows_));
      }
#pragma unroll
      for (int i = 0; i < 8 * kStepRuns; ++i) arch::pin(fragments[i]);
    }

    MMAOPS_DEVICE void read_block(const PipelineState& pipeline, u32 block) {
      pipeline.wait_until_full();
      arch::sync_subgroup();  // Lanes may leave the wait apart, and wgmma needs them together.
      b_.read(weights_, kBOffset + pipeline.get_stage() * kBBytes, lane_, warp_ * C::kTilesN,
              block);
    }

    MMAOPS_DEVICE void read_rows(int n, int span) {
      weights_.read_rows(n, span, rows_);
      if constexpr (Decoder::kScaled) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (C::kRescales) {
            normalize_scale<T>(rows_[i]);
            ratios_[i] = units_[n][i] * arch::reciprocal(rows_[i].scale);
          }
          units_[n][i] = rows_[i].scale;
        }
      }
    }

    // No wgmma may be in flight, even on the other n tile: ptxas would serialise them all.
    MMAOPS_DEVICE void rescale_step(int step) {
      if constexpr (C::kRescales) {
        if (get_first_k(step) % C::kSpanK != 0) return;
        scale_accumulators(step % C::kTilesN, ratios_);
        Accumulator<C>::pin(accumulators_[step % C::kTilesN]);
      }
    }

    MMAOPS_DEVICE void issue_step(int step, int activation_offset) {
      const u32 start = (arch::shared_address(activation_offset) & 0x3FFFF) / 16;
      arch::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kStepRuns; ++i) {
        const int k = get_first_k(step) + 16 * i;
        const int offset = k / kBoxK * kBoxBytes + k % kBoxK * kSize<T>;
        arch::wgmma<T>(accumulators_[step % C::kTilesN],
                       fragments_[step % 2].template slice<4>(4 * i),
                       get_matrix_descriptor(start + offset / 16));
      }
      arch::wgmma_commit();
    }

    MMAOPS_DEVICE void scale_accumulators(int n, const float (&factors)[2]) {
#pragma unroll
      for (int i = 0; i < 4 * C::kTilesM; ++i) {
        accumulators_[n][i / 4][i % 4] *= factors[Mma::get_accumulator_row(i % 4)];
      }
    }

    // Fields count 16 bytes: the start; a leading offset, unused with a swizzle; 1024 bytes from
    // one eight rows to the next. The top bits select the 128-byte swizzle.
    MMAOPS_DEVICE static u64 get_matrix_descriptor(u32 start) {
      return bit_cast<u64>(Words<2>{start + (1 << 16), 1024 / 16 | 1 << 30});
    }

    const B b_;
    Accumulators& accumulators_;
    int warp_, lane_;
    W weights_;
    typename W::Rows rows_;
    Words<8 * kStepRuns> fragments_[2];
    float units_[C::kTilesN][2];  // The true value is the accumulator times its row's unit.
    float ratios_[2];
  };

  // The accumulators of a plain b are for rows r and r + 8 of a tile. Trading one with the next
  // quad makes them adjacent, as for a packed b. Returns the lane's first row.
  MMAOPS_DEVICE static int pair_adjacent_rows(Accumulators& accumulators, int lane) {
    const int quad = Mma::get_n_lane(lane);
    if constexpr (!W::kPacked) {
#pragma unroll
      for (int i = 0; i < C::kTilesN * C::kTilesM * 2; ++i) {
        auto& fragment = accumulators[i / 2 / C::kTilesM][i / 2 % C::kTilesM];
        float &low = fragment[i % 2], &high = fragment[2 + i % 2];
        const float received = arch::shuffle_xor(quad % 2 ? low : high, Mma::kLanesK);
        low = quad % 2 ? received : low, high = quad % 2 ? high : received;
      }
    }
    return W::kPacked ? 2 * quad : quad + quad % 2 * 7;
  }

  // Each warp writes its own columns, while the pipeline fills for the next tile.
  MMAOPS_DEVICE static void compute_tiles(const Params& p, int warp, int lane) {
    PipelineState pipeline;
    Scheduler::for_each_tile(p, [&](const TileOffset<false>& tile) {
      Accumulators accumulators = {};
      MainLoop(p, tile, accumulators, warp, lane).run(p, tile, pipeline);
      const u32 m = tile.m + Mma::get_accumulator_m(lane, 0);
      const u32 n =
          tile.n + warp * C::kTilesN * Mma::kTileN + pair_adjacent_rows(accumulators, lane);
      FragmentEpilogue<C>(p, {m, n}).write(accumulators, arch::workgroup_y());
    });
  }
};

template <class C>
MMAOPS_DEVICE void wgmma(const Params& p) {
  WarpgroupGemm<C>::run(p);
}

}  // namespace mmaops::gpu
