// RMSNorm of a few rows, on one thread.
#pragma once

#include "cpu/epilogue.h"
#include "cpu/generation/kernels.h"

namespace mmaops::cpu {
namespace {

MMAOPS_INLINE Matrix get_row(const Rows& rows, i64 row, i64 head = 0) {
  const i64 offset = row * rows.row + head * rows.head;
  return {rows.data + offset * get_element_bytes(rows.dtype), rows.dtype, 0, 1};
}

const char* normalize(const NormArguments& p, const Geometry&, const Span*) {
  constexpr int kBlockColumns = 1024;
  for (i64 row = 0; row < p.row_count; ++row) {
    const Matrix x = get_row(p.x, row);
    VecF32 squares = {};
    x.dispatch_float_type([&](const auto* values) {
      scan_row(values, 1, p.column_count,
               [&](int, VecF32 y) { squares = multiply_add(y, y, squares); });
    });
    const float factor = 1 / __builtin_sqrtf(sum_lanes(squares)[0] / p.column_count + p.epsilon);
    for (i64 first = 0; first < p.column_count; first += kBlockColumns) {
      float values[kBlockColumns];
      const int count = min<i64>(kBlockColumns, p.column_count - first);
      load_row(x.offset_by(0, first), count, values);
      combine_block(get_row(p.weight, 0).offset_by(0, first), 1, count, {values, 0},
                    [factor, offset = p.weight_offset](VecF32 y, VecF32 weight) {
                      return y * factor * (weight + offset);
                    });
      store_block({values, 0}, 1, count, get_row(p.out, row).offset_by(0, first));
    }
  }
  return nullptr;
}

}  // namespace
}  // namespace mmaops::cpu
