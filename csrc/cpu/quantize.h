// The quantizer's kernel: a task is one row.
#pragma once

#include "cpu/integer_search.h"
#include "cpu/table_search.h"
#include "cpu/tasks.h"

namespace mmaops::cpu {
namespace {

// Quantizes the rows of `a`, over the power of two in `super_scales` if there is one, to codes in
// `b`, `scales` and, unless absent, `zeros`. A group that is not finite gets a NaN scale. tile_k is
// the size of a group. Without `kTable`, the codes are integers of Params::bits.
template <const SortedTable*... kTable>
class Quantize {
 public:
  static i64 count_tasks(const Params& p) { return p.n; }

  Quantize(const Params& p, Arena& arena)
      : p_(p), x_(arena.allocate<float>(round_up(p.tile_k, kLanes))) {}

  void run(i64 n) {
    for (i64 k = 0, group = 0; k < p_.k; k += p_.tile_k, ++group) {
      const int count = min<i64>(p_.tile_k, p_.k - k);
      load_row(to_matrix(p_.a).offset_by(n, k), count, x_);
      if (p_.super_scales.data) {
        const float factor = 1 / load<float>(p_.super_scales.data);
        for (int i = 0; i < count; i += kLanes) store(x_ + i, load_vector(x_ + i) * factor);
      }
      float scale = __builtin_nanf("");
      if (is_finite(count)) {
        using Search = std::conditional_t<sizeof...(kTable) == 0, IntegerSearch, TableSearch>;
        const Search search(p_, x_, count, *kTable...);
        search.store_codes(get_bytes(p_.b, n, k));
        if (p_.zeros.data) *get_bytes(p_.zeros, n, group) = search.get_zero_point();
        scale = search.get_scale();
      }
      store_scale(scale, to_matrix(p_.scales).offset_by(n, group));
    }
  }

 private:
  static uint8_t* get_bytes(const View& view, i64 i, i64 j) {
    return reinterpret_cast<uint8_t*>(to_matrix(view).offset_by(i, j).data);
  }

  // `scale` is NaN, or else exact in that dtype.
  static void store_scale(float scale, const Matrix& to) {
    float lanes[kLanes] = {scale};
    if (to.dtype == DType::kFloat8E8M0) {
      *to.data = load<uint32_t>(&scale) >> 23;
    } else if (to.dtype == DType::kFloat8E4M3) {
      *to.data = scale == scale ? to_float16(splat(scale / kE4M3OverFloat16))[0] >> 7 : 0x7f;
    } else {
      store_block({lanes, 0}, 1, 1, to);
    }
  }

  bool is_finite(int count) const {
    VecI32 finite = ~VecI32{};
    for (int i = 0; i < count; i += kLanes) finite &= abs(load_vector(x_ + i)) <= __FLT_MAX__;
    return !any(~finite);
  }

  const Params& p_;
  float* const x_;
};

}  // namespace
}  // namespace mmaops::cpu
