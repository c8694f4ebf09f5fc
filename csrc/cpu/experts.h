// The kernels of `indexed_linear` and `moe`. Params::experts defines pairs and rows.
//
//   SortPairs        gives each pair a row, in the order of the experts, and lists the RowTiles
//   GatherRows       copies x to those rows
//   IndexedProduct   runs an ordinary matmul kernel on each RowTile, with that expert's weight
//   ApplyGate        combines a gate and an up projection that differ in format
//   CombineRows      takes the rows back to their tokens
#pragma once

#include "cpu/matmul.h"

namespace mmaops::cpu {
namespace {

constexpr int kNoRow = -1;
constexpr int kRowBlockColumns = 1024;  // Of the kernels that take a row at a time.

int count_pairs(const Experts& experts) { return experts.token_count * experts.top; }

// The pair's expert, or -1 if its id is out of range.
int get_expert(const Experts& experts, int pair) {
  const View& ids = experts.ids;
  const i64 index = pair / experts.top * ids.row + pair % experts.top * ids.col;
  const i64 id = ids.dtype == DType::kInt64 ? load<int64_t>(ids.data + 8 * index)
                                            : load<int32_t>(ids.data + 4 * index);
  return 0 <= id && id < experts.expert_count ? id : -1;
}

int* get_rows(const Experts& experts) { return reinterpret_cast<int*>(experts.rows.data); }
RowTile* get_tiles(const Experts& experts) {
  return reinterpret_cast<RowTile*>(experts.tiles.data);
}

// A counting sort, on one thread. tile_n is the number of experts.
class SortPairs {
 public:
  static i64 count_tasks(const Params&) { return 1; }

  SortPairs(const Params& p, Arena& arena)
      : experts_(p.experts), next_rows_(arena.allocate<int>(p.tile_n)) {}

  void run(i64) const {
    int* const rows = get_rows(experts_);
    __builtin_memset(next_rows_, 0, experts_.expert_count * sizeof(int));
    for (int pair = 0; pair < count_pairs(experts_); ++pair) {
      rows[pair] = get_expert(experts_, pair);
      if (rows[pair] >= 0) ++next_rows_[rows[pair]];
    }
    list_tiles();
    for (int pair = 0; pair < count_pairs(experts_); ++pair) {
      rows[pair] = rows[pair] >= 0 ? next_rows_[rows[pair]]++ : kNoRow;
    }
  }

 private:
  // Replaces each expert's count by its first row. Its tiles are of near-equal size, and the empty
  // ones come last.
  void list_tiles() const {
    RowTile* tile = get_tiles(experts_);
    for (int expert = 0, row = 0; expert < experts_.expert_count; ++expert) {
      const int end = row + next_rows_[expert];
      next_rows_[expert] = row;
      for (int remaining = ceil_div(end - row, experts_.tile_rows); remaining > 0; --remaining) {
        const int row_count = ceil_div(end - row, remaining);
        *tile++ = {expert, row, row_count};
        row += row_count;
      }
    }
    while (tile < get_tiles(experts_) + experts_.tile_count) *tile++ = {};
  }

  const Experts& experts_;
  int* const next_rows_;
};

// A task is one pair.
class GatherRows {
 public:
  static i64 count_tasks(const Params& p) { return count_pairs(p.experts); }

  GatherRows(const Params& p, Arena&) : p_(p) {}

  void run(i64 pair) const {
    const int row = get_rows(p_.experts)[pair], top = p_.experts.top;
    if (row == kNoRow) return;
    const int size = get_element_bytes(p_.a.dtype);
    const char* from = p_.a.data + (pair / top * p_.a.row + pair % top * p_.a.batch[0]) * size;
    char* to = to_matrix(p_.out).offset_by(row, 0).data;
    const i64 run_length = p_.a.col == 1 ? p_.k : 1;
    for (i64 k = 0; k < p_.k; k += run_length) {
      __builtin_memcpy(to + k * size, from + k * p_.a.col * size, run_length * size);
    }
  }

 private:
  const Params& p_;
};

// Overwrites `gate` with the result that Experts::up describes. A NaN passes each comparison.
MMAOPS_NOINLINE void apply_gate(const Params& p, FloatRows gate, FloatRows up, int row_count,
                                int column_count) {
  const VecF32 limit = splat(p.experts.limit);
  const bool is_silu = p.activation == Activation::kSilu;
  for (int i = 0; i < row_count; ++i) {
    for (int j = 0; j < column_count; j += kLanes) {
      VecF32 x = load_vector(gate[i] + j);
      x = x > limit ? limit : x;
      store(gate[i] + j, is_silu ? multiply_by_sigmoid(x, x * p.experts.alpha) : x);
    }
    if (!is_silu) apply_activation(p.activation, gate.offset_by(i, 0), 1, column_count);
    for (int j = 0; j < column_count; j += kLanes) {
      VecF32 x = load_vector(up[i] + j);
      x = x > limit ? limit : x < -limit ? -limit : x;
      store(gate[i] + j, load_vector(gate[i] + j) * (x + p.experts.up_offset));
    }
  }
}

// A task is one RowTile of up to tile_m rows, by tile_n columns. The last may be a little wider.
class IndexedProduct {
 public:
  static i64 count_tasks(const Params& p) {
    int tile_count = 0;
    const RowTile* tiles = get_tiles(p.experts);
    while (tile_count < p.experts.tile_count && tiles[tile_count].row_count) ++tile_count;
    return tile_count * count_column_blocks(p);
  }

  // The kernel's workspace follows the arena's, and the planner adds its size.
  IndexedProduct(const Params& p, Arena& arena)
      : p_(p),
        gate_(allocate_result(p, arena)),
        up_(allocate_result(p, arena)),
        kernel_workspace_(arena.allocate<char>(0)) {}

  void run(i64 task) const {
    const i64 block_count = count_column_blocks(p_), block = task % block_count;
    const RowTile tile = get_tiles(p_.experts)[task / block_count];
    const i64 n = block * p_.tile_n;
    Params p = select_block(tile, n);
    p.n = block + 1 < block_count ? p_.tile_n : p_.n - n;
    if (p_.experts.up.dtype == DType::kNone) return multiply(p);

    const Matrix out = to_matrix(p.out);
    p.activation = Activation::kNone;
    multiply_into(p, gate_);
    advance_weight(p, p_.experts.up.data - p_.b.data);
    p.bias = select_bias(p_.experts.up_bias, tile.expert, n);
    multiply_into(p, up_);
    apply_gate(p_, gate_, up_, tile.row_count, p.n);
    store_block(gate_, tile.row_count, p.n, out);
  }

 private:
  static FloatRows allocate_result(const Params& p, Arena& arena) {
    const i64 stride = get_padded_stride(p.tile_n + kPanelColumns);
    return {arena.allocate<float>(p.tile_m * stride), stride};
  }

  // No block is narrower than a panel, in which the integer family would give other bits.
  static i64 count_column_blocks(const Params& p) {
    return max<i64>(1, ceil_div(p.n - kPanelColumns + 1, p.tile_n));
  }

  static View offset_view(View view, i64 row, i64 column) {
    if (view.data) view.data = to_matrix(view).offset_by(row, column).data;
    return view;
  }

  static View select_bias(const View& biases, int expert, i64 n) {
    View bias = offset_view(biases, expert, n);
    bias.row = 0;
    return bias;
  }

  static void advance_weight(Params& p, i64 bytes) {
    Buffer* const sections[] = {&p.b,    &p.scales, &p.zeros, &p.super_scales, &p.super_offsets,
                                &p.order};
    for (Buffer* section : sections) section->data += section->data ? bytes : 0;
  }

  // The product of a tile's rows and its expert's columns from `n` on.
  Params select_block(const RowTile& tile, i64 n) const {
    Params p = p_;
    p.m = p.tile_m = tile.row_count, p.tile_n = p.experts.cpu_kernel_tile_n;
    p.a = offset_view(p.a, tile.first_row, 0);
    p.out = offset_view(p.out, tile.first_row, n);
    p.bias = select_bias(p.bias, tile.expert, n);
    p.workspace.data = kernel_workspace_;
    advance_weight(p, tile.expert * p.experts.expert_bytes);
    p.b.data +=
        n * (p.bits ? round_up(p.k, kTileK) * p.bits / 8 : p.k * get_element_bytes(p.b.dtype));
    const auto skip_columns = [n](Buffer& section, i64 group_count) {
      if (section.data) section.data += n * group_count * get_element_bytes(section.dtype);
    };
    skip_columns(p.scales, p.groups), skip_columns(p.zeros, p.groups);
    skip_columns(p.super_scales, p.super_groups), skip_columns(p.super_offsets, p.super_groups);
    return p;
  }

  void multiply_into(Params& p, FloatRows to) const {
    p.out.data = reinterpret_cast<char*>(to.data);
    p.out.dtype = DType::kFloat32, p.out.row = to.stride;
    multiply(p);
  }

  static void multiply(const Params& p) {
    reinterpret_cast<HostKernel>(p.experts.cpu_kernel)(p, Geometry{}, nullptr);
  }

  const Params& p_;
  const FloatRows gate_, up_;
  char* const kernel_workspace_;
};

// Calls f(first column, column count) for the blocks of one row.
template <class F>
MMAOPS_INLINE void for_each_row_block(const Params& p, const F& f) {
  for (i64 n = 0; n < p.n; n += kRowBlockColumns) f(n, min<i64>(kRowBlockColumns, p.n - n));
}

// A task is one pair. `a` and Experts::up are the two projections' float32 rows.
class ApplyGate {
 public:
  static i64 count_tasks(const Params& p) { return count_pairs(p.experts); }

  ApplyGate(const Params& p, Arena& arena)
      : p_(p),
        gate_{arena.allocate<float>(kRowBlockColumns), 0},
        up_{arena.allocate<float>(kRowBlockColumns), 0} {}

  void run(i64 pair) const {
    const int row = get_rows(p_.experts)[pair];
    if (row == kNoRow) return;
    for_each_row_block(p_, [&](i64 n, int count) {
      load_row(to_matrix(p_.a).offset_by(row, n), count, gate_.data);
      load_row(to_matrix(p_.experts.up).offset_by(row, n), count, up_.data);
      apply_gate(p_, gate_, up_, 1, count);
      store_block(gate_, 1, count, to_matrix(p_.out).offset_by(row, n));
    });
  }

 private:
  const Params& p_;
  const FloatRows gate_, up_;
};

// A task is one of the m rows of the result: the weighted sum of k pairs' rows of `a`, in order.
class CombineRows {
 public:
  static i64 count_tasks(const Params& p) { return p.m; }

  CombineRows(const Params& p, Arena& arena)
      : p_(p), sums_{arena.allocate<float>(kRowBlockColumns), 0} {}

  void run(i64 task) const {
    const Matrix weights = to_matrix(p_.experts.routing_weights);
    for_each_row_block(p_, [&](i64 n, int count) {
      __builtin_memset(sums_.data, 0, round_up(count, kLanes) * sizeof(float));
      for (int choice = 0; choice < p_.k; ++choice) {
        const int row = get_rows(p_.experts)[task * p_.k + choice];
        if (row == kNoRow) continue;
        const VecF32 weight = splat(weights.data ? weights.at(task, choice) : 1);
        combine_block(to_matrix(p_.a).offset_by(row, n), 1, count, sums_,
                      [weight](VecF32 sum, VecF32 x) { return multiply_add(x, weight, sum); });
      }
      store_block(sums_, 1, count, to_matrix(p_.out).offset_by(task, n));
    });
  }

 private:
  const Params& p_;
  const FloatRows sums_;
};

}  // namespace
}  // namespace mmaops::cpu
