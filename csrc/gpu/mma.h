// One interface over mma.sync, MFMA, WMMA and plain FMA: a tile of weights times one of
// activations.
//
// The contract. A lane owns kRows rows of the weight tile. Of those rows, and of one row of the
// activations, it holds a *run*: 8 adjacent k. The lanes along k hold successive runs, so one
// `multiply` covers kDepth = 8 * kLanesK of k. That is not how the manuals number k, but a sum
// takes its terms in any order as long as both operands agree.
//
// A lane's accumulators all belong to its own weight rows, so it needs no other lane's scales. That
// makes weights the instruction's A on NVIDIA, and its B on AMD.
//
// Weights come in register order, [pair of k][row][2]. layout/gpu_tiling.py stores them so.
#pragma once

#include "gpu/elements.h"

namespace mmaops::gpu {

constexpr int kRunLength = 8;

template <class E>
using Run = Bytes<kRunLength * kSize<E>>;

template <int kLaneCountN, int kLaneCountK, int kRowsPerLane, bool kKFastest>
struct LaneGrid {
  static constexpr int kLanesN = kLaneCountN, kLanesK = kLaneCountK, kRows = kRowsPerLane;
  static constexpr int kLanes = kLanesN * kLanesK;
  static constexpr bool kIsNvidia = kKFastest;
  static constexpr float kUnit = 1;  // The true value of an accumulator of 1.
  static constexpr int kStrideK = kKFastest ? 1 : kLanesN;
  static constexpr int kTileN = kLanesN * kRows, kDepth = kLanesK * kRunLength;

  template <class E>
  using Fragment = Bytes<kRows * kRunLength * kSize<E>>;

  MMAOPS_DEVICE static int get_n_lane(u32 lane) {
    return kKFastest ? lane / kLanesK : lane % kLanesN;
  }
  MMAOPS_DEVICE static int get_k_lane(u32 lane) { return lane / kStrideK % kLanesK; }

  // Where a fragment holds element `i` of a row's run.
  MMAOPS_DEVICE static constexpr int position(int row, int i) {
    return (i / 2 * kRows + row) * 2 + i % 2;
  }
};

// The layouts of layout/gpu_tiling.py.
using MmaLanes = LaneGrid<8, 4, 2, true>;
using Mfma16Lanes = LaneGrid<16, 4, 1, false>;
using Mfma32Lanes = LaneGrid<32, 2, 1, false>;
using WmmaLanes = LaneGrid<16, 2, 1, false>;

// What the matrix instructions have in common. Each adds:
//   get_accumulator_row(i)        accumulator i's row among the lane's weight rows
//   get_accumulator_m(lane, i)    its row of the activations
//   multiply<E>(accumulators, w, x)    accumulators += w * x, for weights of type E
template <class Grid, class T, int kRowsOfM>
struct MatrixCore : Grid {
  static_assert(kSize<T> == 2);
  using DecodedType = T;  // What codes become.
  static constexpr int kTileM = kRowsOfM;
  static constexpr int kAccumulators = Grid::kTileN * kTileM / Grid::kLanes;
  static constexpr bool kIsMmaSync = false, kIsMfma = false;
  // Whether a K block's operands would not all fit in registers.
  static constexpr bool kHighRegisterPressure = false;

  // The row of the activations that a lane loads.
  MMAOPS_DEVICE static int get_m_lane(int lane) { return Grid::get_n_lane(lane); }

  // Adds the lanes' partial accumulators. False in a lane whose result another lane stores.
  MMAOPS_DEVICE static bool reduce_lanes(int, float&) { return true; }
};

template <class T>
struct MmaSync : MatrixCore<MmaLanes, T, 8> {
  static constexpr bool kIsMmaSync = true;  // So ldmatrix and packed bfloat16 arithmetic are there.

  MMAOPS_DEVICE static constexpr int get_accumulator_row(int i) { return i / 2; }
  MMAOPS_DEVICE static int get_accumulator_m(int lane, int i) {
    return 2 * MmaLanes::get_k_lane(lane) + i % 2;
  }

  template <class E>
  MMAOPS_DEVICE static void multiply(float (&accumulators)[4], const Words<8>& w,
                                     const Words<4>& x) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      arch::mma<Instruction::kMma16x8x16, T>(accumulators, w.slice<4>(4 * i), x.slice<2>(2 * i));
    }
  }
};

// MFMA and WMMA. An instruction takes kWords of each lane's run, and its accumulators come in
// blocks of kBlock adjacent rows, dealt to the lanes along k in turn.
template <Instruction kInstruction, class Grid, class T, int kWords, int kBlock>
struct AmdCore : MatrixCore<Grid, T, Grid::kTileN> {
  static constexpr bool kHighRegisterPressure = kInstruction == Instruction::kWmmaRdna3;
  static constexpr bool kIsMfma = Grid::kLanes == 64;

  MMAOPS_DEVICE static constexpr int get_accumulator_row(int) { return 0; }
  MMAOPS_DEVICE static int get_accumulator_m(int lane, int i) {
    return (i / kBlock * Grid::kLanesK + Grid::get_k_lane(lane)) * kBlock + i % kBlock;
  }

  template <class E, int kAccumulators>
  MMAOPS_DEVICE static void multiply(float (&accumulators)[kAccumulators], const Words<4>& w,
                                     const Words<4>& x) {
    if constexpr (kInstruction == Instruction::kWmmaRdna3) {
      arch::mma<kInstruction, T>(accumulators, duplicate_halves(x), duplicate_halves(w));
    } else {
#pragma unroll
      for (int i = 0; i < 4; i += kWords) {
        arch::mma<kInstruction, T>(accumulators, x.slice<kWords>(i), w.slice<kWords>(i));
      }
    }
  }

  // Schedules the preceding decode of kFragments weight fragments ahead of their multiplies. The
  // compiler would put each MFMA directly after the instructions that produce its operands, and pad
  // the hazard with s_nop. The group sizes gave the shortest loops on gfx942.
  template <int kFragments>
  MMAOPS_DEVICE static void interleave_decode() {
    constexpr int kMultiplies = kFragments * 4 / kWords;
    if constexpr (kSame<T, Half>) {
      arch::interleave_mfma<12, 1, 10 * kWords / 4, kMultiplies>();
    } else {  // Decoding a bfloat16 fragment takes two more MFMAs.
      arch::interleave_mfma<12 + kFragments, 4, 9, ceil_div(kMultiplies + 2 * kFragments, 4)>();
    }
  }

  // RDNA3 wants all 16 k in both halves of the wave. Trading runs halves the loads and widening.
  MMAOPS_DEVICE static Words<8> duplicate_halves(const Words<4>& own) {
    const bool upper = arch::thread_index() & 16;
    Words<8> both;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 other = arch::swap_halves(own[i]);
      both[i] = upper ? other : own[i];
      both[i + 4] = upper ? own[i] : other;
    }
    return both;
  }
};

template <class T>
using Mfma16x16x16 = AmdCore<Instruction::kMfma16x16x16, Mfma16Lanes, T, 2, 4>;
template <class T>
using Mfma16x16x32 = AmdCore<Instruction::kMfma16x16x32, Mfma16Lanes, T, 4, 4>;
template <class T>
using Mfma32x32x8 = AmdCore<Instruction::kMfma32x32x8, Mfma32Lanes, T, 2, 4>;
template <class T>
using Mfma32x32x16 = AmdCore<Instruction::kMfma32x32x16, Mfma32Lanes, T, 4, 4>;
template <class T>
using WmmaRdna3 = AmdCore<Instruction::kWmmaRdna3, WmmaLanes, T, 4, 1>;
template <class T>
using WmmaRdna4 = AmdCore<Instruction::kWmmaRdna4, WmmaLanes, T, 4, 8>;

// Exact float32 on any layout. A tile is one row of activations, and the lanes along k keep
// separate accumulators until the end.
template <class Grid, class T>
struct Fma : Grid {
  using DecodedType = float;
  static constexpr int kTileM = 1, kAccumulators = Grid::kRows;
  static constexpr bool kIsMmaSync = false, kIsMfma = false, kHighRegisterPressure = true;

  MMAOPS_DEVICE static int get_m_lane(int) { return 0; }
  MMAOPS_DEVICE static constexpr int get_accumulator_row(int i) { return i; }
  MMAOPS_DEVICE static int get_accumulator_m(int, int) { return 0; }

  template <class E, int kWords>
  MMAOPS_DEVICE static void multiply(float (&accumulators)[kAccumulators], const Words<kWords>& w,
                                     const Run<T>& x) {
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
#pragma unroll
      for (int row = 0; row < Grid::kRows; ++row) {
        accumulators[row] = arch::fma(get_float<E>(w, Grid::position(row, i)), get_float<T>(x, i),
                                      accumulators[row]);
      }
    }
  }

  MMAOPS_DEVICE static bool reduce_lanes(int lane, float& sum) {
#pragma unroll
    for (int step = 1; step < Grid::kLanesK; step *= 2) {
      sum += arch::shuffle_xor(sum, step * Grid::kStrideK);
    }
    return Grid::get_k_lane(lane) == 0;
  }
};

}  // namespace mmaops::gpu
