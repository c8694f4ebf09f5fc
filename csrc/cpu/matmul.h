// The loops that every matmul kernel shares. A task is one tile_m x tile_n block of the result:
//
//   accumulators = 0                 unless the product overwrites them at k = 0
//   for each slice of tile_k, in order:
//     product.prepare_activations    unless this thread's previous task prepared the same slice
//     product.accumulate
//   out = epilogue(accumulators)
#pragma once

#include "cpu/epilogue.h"
#include "cpu/tasks.h"

namespace mmaops::cpu {
namespace {

// Columns that a product may write at once: accumulator rows are padded to a multiple of this.
constexpr int kPanelColumns = 2 * kTileColumns;

// One slice of k of one task.
struct Slice {
  Matrix a;  // From the task's first row, but from column 0.
  Matrix b;  // The whole [n, k] of this batch.
  i64 n, k;  // The first column of the result, and the first k.
  int row_count, column_count, k_count;
  FloatRows accumulators;
  const Epilogue* epilogue;  // What the task applies after its last slice.
};

// Slices of k are whole tiles, so their lengths are even if k is.
bool supports_pairs(i64 k) { return kHasPairProduct && k % 2 == 0 && k >= 2 * kLanes; }

// Whether a dense product multiplies BFloat16Pairs.
MMAOPS_INLINE bool uses_pairs(const Params& p) {
  return p.a.dtype == DType::kBFloat16 && p.b.dtype == DType::kBFloat16 && supports_pairs(p.k);
}

// Removes and returns the lowest digit of `task`, in base `extent`.
MMAOPS_INLINE i64 pop_index(i64& task, i64 extent) {
  if (extent == 1) return 0;
  const i64 index = task % extent;
  task /= extent;
  return index;
}

// A position in the outermost `loop_count` batch loops.
class BatchIndex {
 public:
  static i64 count_batches(const Params& p, int loop_count) {
    return loop_count ? p.batch[loop_count - 1] * count_batches(p, loop_count - 1) : 1;
  }

  BatchIndex(const Params& p, i64 flat_index, int loop_count) : loop_count_(loop_count) {
    for (int loop = loop_count; loop-- > 0;) index_[loop] = pop_index(flat_index, p.batch[loop]);
  }

  // The operand's matrix at this index, from its element (i, j).
  MMAOPS_INLINE Matrix get_matrix(const View& view, i64 i, i64 j) const {
    Matrix matrix = to_matrix(view);
    if (!view.data) return matrix;
    i64 offset = i * view.row + j * view.col;
    for (int loop = 0; loop < loop_count_; ++loop) offset += index_[loop] * view.batch[loop];
    matrix.data += offset * get_element_bytes(view.dtype);
    return matrix;
  }

 private:
  int loop_count_;
  i64 index_[kMaxBatchLoops] = {};
};

template <class Product>
class Matmul {
 public:
  static i64 count_tasks(const Params& p) {
    return BatchIndex::count_batches(p, p.batch_loops) * ceil_div(p.m, p.tile_m) *
           ceil_div(p.n, p.tile_n);
  }

  Matmul(const Params& p, Arena& arena)
      : p_(p),
        row_block_count_(ceil_div(p.m, p.tile_m)),
        column_block_count_(ceil_div(p.n, p.tile_n)),
        product_(p, arena) {
    accumulators_.stride = get_padded_stride(round_up(p.tile_n, kPanelColumns));
    accumulators_.data = arena.allocate<float>(p.tile_m * accumulators_.stride);
  }

  void run(i64 task) {
    // Columns vary fastest, so that consecutive tasks share their rows of a.
    const i64 n = pop_index(task, column_block_count_) * p_.tile_n;
    const i64 m = pop_index(task, row_block_count_) * p_.tile_m;
    const BatchIndex batch(p_, task, p_.batch_loops);
    const int row_count = min<i64>(p_.tile_m, p_.m - m);
    const int column_count = min<i64>(p_.tile_n, p_.n - n);

    const Matrix out = batch.get_matrix(p_.out, m, n);
    FloatRows accumulators = accumulators_;
    if (!Product::kOverwritesAccumulators || p_.k == 0) {
      __builtin_memset(accumulators.data, 0, row_count * accumulators.stride * sizeof(float));
    } else if (out.dtype == DType::kFloat32 && out.col == 1 && column_count % kPanelColumns == 0 &&
               p_.k <= p_.tile_k) {
      // Accumulates in the output: with a short k, a copy would be measurable.
      accumulators = {reinterpret_cast<float*>(out.data), out.row};
    }
    const Matrix a = batch.get_matrix(p_.a, m, 0), b = batch.get_matrix(p_.b, 0, 0);
    const Epilogue epilogue{batch.get_matrix(p_.scale, m, n), batch.get_matrix(p_.bias, m, n),
                            batch.get_matrix(p_.residual, m, n), out, p_.activation};
    Slice slice{a, b, n, 0, row_count, column_count, 0, accumulators, &epilogue};
    for (; slice.k < p_.k; slice.k += p_.tile_k) {
      slice.k_count = min<i64>(p_.tile_k, p_.k - slice.k);
      if (slice.a.data != prepared_.a || slice.k != prepared_.k ||
          row_count != prepared_.row_count) {
        product_.prepare_activations(slice);
        prepared_ = {slice.a.data, slice.k, row_count};
      }
      product_.accumulate(slice);
    }
    epilogue.apply(accumulators, row_count, column_count);
  }

 private:
  const Params& p_;
  const i64 row_block_count_, column_block_count_;
  Product product_;
  FloatRows accumulators_;
  struct {
    const char* a;
    i64 k;
    int row_count;
  } prepared_ = {};
};

// The "product" that an earlier step has left in memory: the sum of k matrices [m, n]. The first is
// `a`, and `b.col` is the stride between them.
struct StoredProduct {
  static constexpr bool kOverwritesAccumulators = true;
  StoredProduct(const Params&, Arena&) {}
  void prepare_activations(const Slice&) {}

  void accumulate(const Slice& s) const {
    Matrix part = s.a.offset_by(0, s.n);
    part.data += s.k * s.b.col * get_element_bytes(part.dtype);
    if (s.k > 0) {
      add_block(part, s.row_count, s.column_count, s.accumulators);
    } else if (part.data != s.accumulators.as_matrix().data) {
      load_block(part, s.row_count, s.column_count, s.accumulators);
    }
  }
};

}  // namespace
}  // namespace mmaops::cpu
