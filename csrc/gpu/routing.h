// The kernels around a product over experts. None waits on another workgroup or uses an atomic.
//
//   sort_pairs     gives each pair a row, in the order of the experts, and lists the RowTiles
//   gather_rows    copies activations to their rows, as whole vectors and in an act-order's order
//   apply_gate     combines a gate and an up projection that one kernel could not compute
//   combine_rows   takes the rows back to their tokens
//
// Config: T, kDependent, kThreads, and for gather_rows kAccessA.
#pragma once

#include "gpu/gating.h"

namespace mmaops::gpu {

constexpr int kNoExpert = -1;

MMAOPS_DEVICE int get_expert(const Experts& experts, u32 pair) {
  const View& ids = experts.ids;
  const i64 index = pair / u32(experts.top) * ids.row + pair % u32(experts.top) * ids.col;
  // Both types come as two words, without a branch between the loads.
  const int size = ids.dtype == DType::kInt64 ? 8 : 4;
  const u32 low = arch::load<4>(ids.data + index * size)[0];
  const u32 high = arch::load<4>(ids.data + index * size + size - 4)[0];
  return low < u32(experts.expert_count) && (size == 4 || high == 0) ? int(low) : kNoExpert;
}

// Of a pair that has an expert.
MMAOPS_DEVICE u32 get_row(const Experts& experts, u32 pair) {
  return experts.tile_rows ? arch::load<4>(experts.rows.data + 4 * pair)[0] : pair;
}

// Unless they are sorted, each pair is a tile.
MMAOPS_DEVICE RowTile get_row_tile(const Experts& experts, u32 index) {
  if (experts.tile_rows) {
    return bit_cast<RowTile>(arch::load<kVectorBytes>(experts.tiles.data + index * kVectorBytes));
  }
  const int expert = get_expert(experts, index);
  return {expert, int(index), expert != kNoExpert};
}

template <class T>
MMAOPS_DEVICE char* get_activations(const Params& p, u32 pair, u32 row) {
  const u32 top = p.experts.top;
  const i64 index =
      p.experts.a_has_rows ? row * p.a.row : pair / top * p.a.row + pair % top * p.a.batch[0];
  return p.a.data + index * kSize<T>;
}

// The same Params with one expert's weight. Kernels never read a section that is absent.
MMAOPS_DEVICE Params select_expert(const Params& all, int expert) {
  Params p = all;
  const i64 bytes = expert * all.experts.expert_bytes;
  p.b.data += bytes, p.scales.data += bytes, p.zeros.data += bytes, p.order.data += bytes;
  p.super_scales.data += bytes, p.super_offsets.data += bytes, p.experts.up.data += bytes;
  return p;
}

// Workgroup e sorts the pairs of expert e, and each thread scans a range of the ids. An expert's
// first RowTile follows from its first row alone, so a few between experts are empty.
template <class C>
MMAOPS_DEVICE void sort_pairs(const Params& p) {
  const Experts& experts = p.experts;
  const int expert = arch::workgroup_x(), thread = arch::thread_index();
  const int pair_count = experts.token_count * experts.top;
  const int begin = thread * ceil_div(pair_count, C::kThreads);
  const int end = min(pair_count, begin + ceil_div(pair_count, C::kThreads));
  begin_kernel<C>();
  wait_for_operands<C>();

  Words<2> counts = {};  // Of this thread's pairs with an earlier expert, and with this one.
#pragma unroll 4
  for (int pair = begin; pair < end; ++pair) {
    const int id = get_expert(experts, pair);
    counts[0] += u32(id) < u32(expert), counts[1] += id == expert;
  }
  arch::store_shared<8>(8 * thread, counts);
  arch::sync_workgroup();
  int first_row = 0, row_count = 0, preceding_count = 0;
#pragma unroll 8
  for (int other = 0; other < C::kThreads; ++other) {
    const Words<2> theirs = arch::load_shared<8>(8 * other);
    first_row += theirs[0], row_count += theirs[1];
    preceding_count += other < thread ? theirs[1] : 0;
  }

  u32 row = first_row + preceding_count;
#pragma unroll 1
  for (int pair = begin; pair < end && counts[1] > 0; ++pair) {
    if (get_expert(experts, pair) == expert) arch::store<4>(experts.rows.data + 4 * pair, {row++});
  }

  const auto get_first_tile = [&](int of_expert, int at_row) {
    if (of_expert == experts.expert_count) return experts.tile_count;
    return experts.tile_count == pair_count ? at_row : at_row / experts.tile_rows + of_expert;
  };
  const int first_tile = get_first_tile(expert, first_row);
  const int tile_count = get_first_tile(expert + 1, first_row + row_count) - first_tile;
#pragma unroll 1
  for (int i = thread; i < tile_count; i += C::kThreads) {
    const int done = i * experts.tile_rows;
    const u32 rows = max(0, min(experts.tile_rows, row_count - done));
    arch::store<kVectorBytes>(experts.tiles.data + (first_tile + i) * kVectorBytes,
                              {u32(expert), u32(first_row + done), rows, 0});
  }
}

// In the other three, grid axis z numbers pairs or rows of the result, and a thread takes kCount
// columns. This waits for the operands, and returns the thread's first column.
template <class C, int kCount>
MMAOPS_DEVICE i64 begin_row_kernel() {
  begin_kernel<C>();
  wait_for_operands<C>();
  return (i64{arch::workgroup_x()} * C::kThreads + arch::thread_index()) * kCount;
}

// Rows of `out` are zero from k to the end of its last K block.
template <class C>
MMAOPS_DEVICE void gather_rows(const Params& all) {
  using T = typename C::T;
  constexpr int kCount = kVectorBytes / kSize<T>, kPaddedK = 128;
  const i64 k = begin_row_kernel<C, kCount>();
  const u32 pair = arch::workgroup_z();
  const int expert = get_expert(all.experts, pair);
  if (expert == kNoExpert || k >= ceil_div(all.k, kPaddedK) * kPaddedK) return;
  const Params p = select_expert(all, expert);
  const u32 row = get_row(p.experts, pair);
  const auto words =
      load_k_major<T, C::kAccessA, kCount>(p, get_activations<T>(p, pair, row), p.a.col, k);
  arch::store<kVectorBytes>(p.out.data + (row * p.out.row + k) * kSize<T>, words);
}

constexpr int kFloatsPerVector = kVectorBytes / 4;

// Float32 rows in the workspace are whole vectors.
MMAOPS_DEVICE Vector load_row_floats(const View& rows, u32 row, i64 n) {
  return arch::load<kVectorBytes>(rows.data + (row * rows.row + n) * 4);
}

// `a` and Experts::up are the two projections' rows.
template <class C>
MMAOPS_DEVICE void apply_gate(const Params& p) {
  using T = typename C::T;
  const i64 n = begin_row_kernel<C, kFloatsPerVector>();
  if (n >= p.n || get_expert(p.experts, arch::workgroup_z()) == kNoExpert) return;
  const u32 row = get_row(p.experts, arch::workgroup_z());
  const Vector gate = load_row_floats(p.a, row, n), up = load_row_floats(p.experts.up, row, n);
  float values[kFloatsPerVector];
#pragma unroll
  for (int i = 0; i < kFloatsPerVector; ++i) {
    values[i] = compute_gated(p, get_float<float>(gate, i), get_float<float>(up, i));
  }
  store_values<T>(p.out.data + (row * p.out.row + n) * kSize<T>, values, p.n - n);
}

// Each row of the result is the weighted sum of k pairs' rows of `a`, in order. T is its type.
template <class C>
MMAOPS_DEVICE void combine_rows(const Params& p) {
  using T = typename C::T;
  const View& weights = p.experts.routing_weights;
  const i64 n = begin_row_kernel<C, kFloatsPerVector>();
  const u32 m = arch::workgroup_z();
  if (n >= p.n) return;
  float sums[kFloatsPerVector] = {};
#pragma unroll 4
  for (u32 choice = 0; choice < p.k; ++choice) {
    const u32 pair = m * u32(p.k) + choice;
    if (get_expert(p.experts, pair) == kNoExpert) continue;
    EpilogueOperand<1> weight;
    weight.load(
        weights,
        weights.data + (m * weights.row + choice * weights.col) * get_element_bytes(weights), 1);
    const Vector values = load_row_floats(p.a, get_row(p.experts, pair), n);
#pragma unroll
    for (int i = 0; i < kFloatsPerVector; ++i) {
      sums[i] = arch::fma(get_float<float>(values, i), weight.value(weights, 0, 1), sums[i]);
    }
  }
  store_values<T>(p.out.data + (m * p.out.row + n) * kSize<T>, sums, p.n - n);
}

}  // namespace mmaops::gpu
