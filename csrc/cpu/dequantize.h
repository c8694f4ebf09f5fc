// Writes a packed weight as a plain [n, k] matrix, computed in float32 and rounded once.
#pragma once

#include "cpu/plain_layout.h"
#include "cpu/tasks.h"

namespace mmaops::cpu {
namespace {

constexpr int kDequantizeK = 256;  // A strip loader's `k_count` is at most this.

// A strip loader writes [16 columns, k_count] of a strip, from `k`, as float32 rows.
struct DenseStripLoader {
  explicit DenseStripLoader(Arena&) {}

  void load_strip(const Params& p, i64 strip, i64 k, int k_count, FloatRows to) const {
    const Matrix tiles{p.b.data, p.b.dtype, 1, kTileColumns};
    load_block(tiles.offset_by(0, strip * p.k + k), kTileColumns, k_count, to);
  }
};

template <class Decoder>
class CodeStripLoader {
 public:
  explicit CodeStripLoader(Arena& arena)
      : words_{arena.allocate<float>(kTileColumns * kMaxWords), kMaxWords},
        codes_(arena.allocate<uint8_t>(kDequantizeK)) {}

  void load_strip(const Params& p, i64 strip, i64 k, int k_count, FloatRows to) const {
    transpose_words(get_tile<kBits>(p, strip, k), ceil_div(k_count, kTileK) * kContainer);
    const int padded_count = round_up(k_count, kMinGroupSize);
    for_each_group(p.group_size, k, padded_count, [&](i64 index, int begin, int count) {
      const FloatGroup group(p, strip, index, Decoder::kDefaultZeroPoint);
      for (int i = 0; i < kTileColumns; ++i) {
        const auto* fields = reinterpret_cast<const uint8_t*>(words_[i]) + begin * kContainer / 8;
        decode_run<Decoder>(p, expand_fields<kContainer>(fields, count, codes_), count,
                            group.get_column(i), to[i] + begin);
      }
    });
  }

 private:
  static constexpr int kBits = Decoder::kBits, kContainer = kContainerBits<kBits>;
  // For one code per byte. Narrower ones leave room for what `expand_fields` reads past `count`.
  static constexpr int kMaxWords = kDequantizeK / sizeof(uint32_t);

  // Makes each column's container words one row of `words_`. They move as float32, which preserves
  // their bits.
  MMAOPS_INLINE void transpose_words(const char* tiles, int line_count) const {
    const auto transpose_lines = [&](const void* lines) {
      load_block(static_cast<const float*>(lines), 1, kTileColumns, kTileColumns, line_count,
                 words_);
    };
    if constexpr (kBits == kContainer) {
      transpose_lines(tiles);
    } else {
      TileVecI32 merged[kMaxWords];
      for (int line = 0; line < line_count; ++line) {
        for (int v = 0; v < kTileVectors; ++v) {
          merged[line][v] = load_container_words<kBits>(tiles, line, v);
        }
      }
      transpose_lines(merged);
    }
  }

  const FloatRows words_;
  uint8_t* const codes_;
};

// A task is one strip.
template <class StripLoader>
class Dequantize {
 public:
  static i64 count_tasks(const Params& p) { return ceil_div(p.n, kTileColumns); }

  Dequantize(const Params& p, Arena& arena)
      : p_(p), values_{arena.allocate<float>(kTileColumns * kStride), kStride}, loader_(arena) {}

  void run(i64 strip) {
    const int row_count = min<i64>(kTileColumns, p_.n - strip * kTileColumns);
    for (i64 k = 0; k < p_.k; k += kDequantizeK) {
      const int k_count = min<i64>(kDequantizeK, p_.k - k);
      loader_.load_strip(p_, strip, k, k_count, values_);
      for (int i = 0; i < row_count; ++i) {
        const Matrix row = to_matrix(p_.out).offset_by(strip * kTileColumns + i, 0);
        p_.order.data ? scatter_row(values_[i], k, k_count, row)
                      : store_block(values_.offset_by(i, 0), 1, k_count, row.offset_by(0, k));
      }
    }
  }

 private:
  static constexpr int kStride = get_padded_stride(kDequantizeK);

  void scatter_row(const float* from, i64 k, int k_count, const Matrix& row) const {
    row.dispatch_float_type([&](auto* to) {
      std::remove_pointer_t<decltype(to)> rounded[kDequantizeK];
      for (int i = 0; i < k_count; i += kLanes) store_vector(rounded + i, load_vector(from + i));
      for (int i = 0; i < k_count; ++i) to[get_source_column(p_, k + i)] = rounded[i];
    });
  }

  const Params& p_;
  const FloatRows values_;
  const StripLoader loader_;
};

}  // namespace
}  // namespace mmaops::cpu
