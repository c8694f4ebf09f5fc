// Loads and stores that convert between float32 and memory of any dtype and stride.
#pragma once

#include MMAOPS_ISA_HEADER

namespace mmaops::cpu {
namespace {

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};
enum class Float8E4M3 : uint8_t {};
enum class Float8E8M0 : uint8_t {};
// One half of a byte, unsigned.
enum class LowNibble : uint8_t {};
enum class HighNibble : uint8_t {};

// Two consecutive k. With kHasPairProduct they share a lane, and are never widened.
struct BFloat16Pair {
  BFloat16 halves[2];
};

// --- One vector ----------------------------------------------------------------------------------

MMAOPS_INLINE VecF32 from_bfloat16(HalfVecU16 x) { return VecF32(VecU32(widen(x)) << 16); }

MMAOPS_INLINE HalfVecU16 to_bfloat16(VecF32 x) {
  const VecU32 bits = VecU32(x), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return narrow(x == x ? VecI32(rounded) >> 16 : 0x7fc0);
}

// An e4m3's bits, moved to the same fields of a float16, represent its value over this factor,
// subnormals included.
constexpr float kE4M3OverFloat16 = 256;
constexpr uint16_t kE4M3Fields = 0xbf80;

// Of the low byte of each lane.
MMAOPS_INLINE VecF32 from_e4m3(VecI32 bits) {
  const VecI32 magnitude = (bits & 0x7f) << 7;
  const VecI32 nan_bit =
      (magnitude + 0x80) & 0x4000;  // All ones carry into the fifth exponent bit.
  const VecF32 value = from_float16(narrow(magnitude | nan_bit)) * kE4M3OverFloat16;
  return VecF32(VecU32(value) | VecU32(bits & 0x80) << 24);
}

MMAOPS_INLINE VecI32 widen_bytes(const void* p) { return widen(static_cast<const uint8_t*>(p)); }

MMAOPS_INLINE VecF32 load_vector(const float* p) { return load<VecF32>(p); }
MMAOPS_INLINE VecF32 load_vector(const Float16* p) { return from_float16(load<HalfVecU16>(p)); }
MMAOPS_INLINE VecF32 load_vector(const BFloat16* p) { return from_bfloat16(load<HalfVecU16>(p)); }
MMAOPS_INLINE VecF32 load_vector(const uint8_t* p) { return to_floats(widen(p)); }
MMAOPS_INLINE VecF32 load_vector(const int8_t* p) { return to_floats(widen(p)); }
// These two are a packed weight's scales, which are not NaN.
MMAOPS_INLINE VecF32 load_vector(const Float8E4M3* p) {
  const HalfVecU16 halves = widen_to_halves(reinterpret_cast<const int8_t*>(p)) << 7;
  return from_float16(halves & kE4M3Fields) * kE4M3OverFloat16;
}
MMAOPS_INLINE VecF32 load_vector(const Float8E8M0* p) {
  return VecF32(max(widen_bytes(p) << 23, VecI32(splat(0x1p-127f))));
}
MMAOPS_INLINE VecF32 load_vector(const LowNibble* p) { return to_floats(widen_bytes(p) & 15); }
MMAOPS_INLINE VecF32 load_vector(const HighNibble* p) { return to_floats(widen_bytes(p) >> 4); }
MMAOPS_INLINE VecU16 load_vector(const BFloat16Pair* p) { return load<VecU16>(p); }
MMAOPS_INLINE VecU16 splat(const BFloat16Pair& x) { return VecU16(VecU32{} + load<uint32_t>(&x)); }

template <class T>
using VectorOf = decltype(load_vector(static_cast<const T*>(nullptr)));

MMAOPS_INLINE void store_vector(float* p, VecF32 x) { store(p, x); }
MMAOPS_INLINE void store_vector(Float16* p, VecF32 x) { store(p, to_float16(x)); }
MMAOPS_INLINE void store_vector(BFloat16* p, VecF32 x) { store(p, to_bfloat16(x)); }

template <class T>
MMAOPS_INLINE float load_scalar(const T* p) {
  return load<T>(p);
}
MMAOPS_INLINE float load_scalar(const Float16* p) {
  return from_float16(HalfVecU16{load<uint16_t>(p)})[0];
}
MMAOPS_INLINE float load_scalar(const BFloat16* p) {
  const uint32_t bits = uint32_t{load<uint16_t>(p)} << 16;
  return load<float>(&bits);
}

// Up to kLanes elements, `stride` apart, and then zeros.
template <class T>
MMAOPS_INLINE VectorOf<T> load_partial(const T* p, i64 stride, int count) {
  T lanes[kLanes] = {};
  MMAOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i == count) break;
    lanes[i] = load<T>(p + i * stride);
  }
  return load_vector(lanes);
}

template <class T>
MMAOPS_INLINE void store_partial(T* p, i64 stride, int count, VecF32 x) {
  T lanes[kLanes];
  store_vector(lanes, x);
  MMAOPS_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i == count) break;
    store(p + i * stride, lanes[i]);
  }
}

// --- Matrices ------------------------------------------------------------------------------------

constexpr int get_element_bytes(DType dtype) {
  if (dtype == DType::kFloat32) return 4;
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 1;
}

// A View at one position of its batch loops.
struct Matrix {
  char* data;  // Null if the operand is absent.
  DType dtype;
  i64 row, col;

  MMAOPS_INLINE Matrix offset_by(i64 i, i64 j) const {
    return {data + (i * row + j * col) * get_element_bytes(dtype), dtype, row, col};
  }
  Matrix transposed() const { return {data, dtype, col, row}; }

  // Calls f with the data as a pointer to its float type.
  template <class F>
  MMAOPS_INLINE auto dispatch_float_type(const F& f) const {
    if (dtype == DType::kBFloat16) return f(reinterpret_cast<BFloat16*>(data));
    if (dtype == DType::kFloat16) return f(reinterpret_cast<Float16*>(data));
    return f(reinterpret_cast<float*>(data));
  }

  // The same for a dtype that may also be uint8 or int8.
  template <class F>
  MMAOPS_INLINE auto dispatch_element_type(const F& f) const {
    if (dtype == DType::kUInt8) return f(reinterpret_cast<uint8_t*>(data));
    if (dtype == DType::kInt8) return f(reinterpret_cast<int8_t*>(data));
    return dispatch_float_type(f);
  }

  // The same for a dtype that may also be an 8-bit float.
  template <class F>
  MMAOPS_INLINE auto dispatch_scale_type(const F& f) const {
    if (dtype < DType::kFloat8E4M3) return dispatch_float_type(f);
    if (dtype == DType::kFloat8E4M3) return f(reinterpret_cast<Float8E4M3*>(data));
    return f(reinterpret_cast<Float8E8M0*>(data));
  }

  // The same for any dtype of a packed weight's group parameters.
  template <class F>
  MMAOPS_INLINE auto dispatch_parameter_type(const F& f) const {
    if (dtype == DType::kUInt8) return f(reinterpret_cast<uint8_t*>(data));
    if (dtype == DType::kInt8) return f(reinterpret_cast<int8_t*>(data));
    if (dtype == DType::kLowNibble) return f(reinterpret_cast<LowNibble*>(data));
    if (dtype == DType::kHighNibble) return f(reinterpret_cast<HighNibble*>(data));
    return dispatch_scale_type(f);
  }

  MMAOPS_INLINE float at(i64 i, i64 j) const {
    return dispatch_element_type([&](auto* p)
                                     MMAOPS_INLINED { return load_scalar(p + i * row + j * col); });
  }
};

Matrix to_matrix(const View& view) { return {view.data, view.dtype, view.row, view.col}; }
Matrix to_matrix(const Buffer& buffer) { return {buffer.data, buffer.dtype, 0, 1}; }

// A row-major float32 matrix in a workspace. Each row has room for whole vectors.
struct FloatRows {
  float* data;
  i64 stride;

  MMAOPS_INLINE float* operator[](i64 i) const { return data + i * stride; }
  MMAOPS_INLINE FloatRows offset_by(i64 i, i64 j) const { return {data + i * stride + j, stride}; }
  Matrix as_matrix() const { return {reinterpret_cast<char*>(data), DType::kFloat32, stride, 1}; }
};

// An odd number of cache lines, so that the rows of a column fall in different cache sets.
constexpr i64 get_padded_stride(i64 floats) {
  constexpr int kLineFloats = kLineBytes / sizeof(float);
  return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
}

// Calls f(i, the vector from element i) along a row. Lanes past its end are zero.
template <class T, class F>
MMAOPS_INLINE void scan_row(const T* from, i64 stride, int count, const F& f) {
  int i = 0;
  if (stride == 1) {
    for (; i + kLanes <= count; i += kLanes) f(i, load_vector(from + i));
  } else if (stride == 0) {
    for (const VecF32 x = splat(load_scalar(from)); i + kLanes <= count; i += kLanes) f(i, x);
  }
  for (; i < count; i += kLanes) f(i, load_partial(from + i * stride, stride, count - i));
}

MMAOPS_NOINLINE void load_row(const Matrix& from, int count, float* to) {
  from.dispatch_float_type([&](const auto* p) {
    scan_row(p, from.col, count, [to](int i, VecF32 x) { store(to + i, x); });
  });
}

// to = f(to, from), over the top left of a matrix.
template <class F>
MMAOPS_NOINLINE void combine_block(const Matrix& matrix, int row_count, int column_count,
                                   FloatRows to, F f) {
  matrix.dispatch_float_type(
      [&, row = matrix.row, col = matrix.col](const auto* from) MMAOPS_INLINED {
        for (int i = 0; i < row_count; ++i) {
          float* x = to[i];
          scan_row(from + i * row, col, column_count,
                   [=](int j, VecF32 y) { store(x + j, f(load_vector(x + j), y)); });
        }
      });
}

MMAOPS_INLINE void add_block(const Matrix& from, int row_count, int column_count, FloatRows to) {
  combine_block(from, row_count, column_count, to, [](VecF32 x, VecF32 y) { return x + y; });
}

MMAOPS_NOINLINE void store_block(FloatRows from, int row_count, int column_count,
                                 const Matrix& matrix) {
  matrix.dispatch_float_type([&, row = matrix.row, col = matrix.col](auto* to) MMAOPS_INLINED {
    for (int i = 0; i < row_count; ++i) {
      int j = 0;
      if (col == 1) {
        for (; j + kLanes <= column_count; j += kLanes) {
          store_vector(to + i * row + j, load_vector(from[i] + j));
        }
        if (0 < j && j < column_count) {  // The last vector overlaps the one before.
          store_vector(to + i * row + column_count - kLanes,
                       load_vector(from[i] + column_count - kLanes));
          continue;
        }
      }
      for (; j < column_count; j += kLanes) {
        store_partial(to + i * row + j * col, col, column_count - j, load_vector(from[i] + j));
      }
    }
  });
}

// Loads up to kLanes contiguous columns of whole vectors.
template <class T>
MMAOPS_INLINE void load_columns(const T* from, i64 stride, int row_count, int column_count,
                                FloatRows to) {
  for (int i = 0; i < row_count; i += kLanes) {
    VecF32 x[kLanes];
    MMAOPS_UNROLL for (int j = 0; j < kLanes; ++j) {
      x[j] = j < column_count ? load_vector(from + j * stride + i) : VecF32{};
      if (i * sizeof(T) % kLineBytes == 0) prefetch(from, ((j + kLanes) * stride + i) * sizeof(T));
    }
    transpose(x);
    MMAOPS_UNROLL for (int j = 0; j < kLanes; ++j) store(to[i + j], x[j]);
  }
}

// Loads the top left of a matrix, along whichever axis is contiguous. Pads rows with zeros to whole
// vectors.
template <class T>
MMAOPS_NOINLINE void load_block(const T* from, i64 row, i64 col, int row_count, int column_count,
                                FloatRows to) {
  int loaded_rows = 0;
  if (row == 1 && col != 1 && row_count >= kLanes) {
    loaded_rows = row_count / kLanes * kLanes;
    for (int j = 0; j < column_count; j += kLanes) {
      load_columns(from + j * col, col, loaded_rows, column_count - j, to.offset_by(0, j));
    }
  }
  // The hardware does not prefetch from one short row to the next.
  constexpr int kPrefetchRows = 4, kShortRowBytes = 2048;
  const int row_bytes = col == 1 ? min<i64>(column_count * sizeof(T), kShortRowBytes) : 0;
  for (int i = loaded_rows; i < row_count; ++i) {
    for (int byte = 0; byte < row_bytes && i + kPrefetchRows < row_count; byte += kLineBytes) {
      prefetch(from + (i + kPrefetchRows) * row, byte);
    }
    scan_row(from + i * row, col, column_count, [x = to[i]](int j, VecF32 y) { store(x + j, y); });
  }
}

MMAOPS_INLINE void load_block(const Matrix& from, int row_count, int column_count, FloatRows to) {
  from.dispatch_float_type(
      [&](const auto* p) { load_block(p, from.row, from.col, row_count, column_count, to); });
}

// --- Pairs ---------------------------------------------------------------------------------------

// Whether a matrix of bfloat16s can be read as a matrix of BFloat16Pairs.
MMAOPS_INLINE bool has_contiguous_pairs(const View& matrix) {
  return matrix.col == 1 && matrix.row % 2 == 0;
}

// Like load_block, with a BFloat16Pair instead of each float. `column_count` counts pairs.
void load_pairs(const Matrix& matrix, int row_count, int column_count, FloatRows to) {
  for (int i = 0; i < row_count; ++i) {
    const auto* from = reinterpret_cast<const BFloat16*>(matrix.offset_by(i, 0).data);
    if (matrix.col == 1) {
      const auto* pairs = reinterpret_cast<const BFloat16Pair*>(from);
      int j = 0;
      for (; j + kLanes <= column_count; j += kLanes) store(to[i] + j, load_vector(pairs + j));
      if (j == column_count) continue;
      store(to[i] + j, j ? VecU16{} : load_partial(pairs, 1, column_count));
      if (j)
        store(to[i] + column_count - kLanes,
              load_vector(pairs + column_count - kLanes));  // Overlaps the last.
    } else {
      auto* halves = reinterpret_cast<BFloat16*>(to[i]);
      store(to[i] + (column_count - 1) / kLanes * kLanes, VecF32{});
      for (int j = 0; j < 2 * column_count; ++j) {
        store(halves + j, load<BFloat16>(from + j * matrix.col));
      }
    }
  }
}

// The same, transposed: `row_count` counts pairs. Either `has_contiguous_pairs` holds for the
// matrix, or its columns are contiguous.
void load_pairs_transposed(const Matrix& matrix, int row_count, int column_count, FloatRows to) {
  if (matrix.row != 1) {  // Moving pairs as float32 preserves their bits.
    return load_block(reinterpret_cast<const float*>(matrix.data), 1, matrix.row / 2, row_count,
                      column_count, to);
  }
  const auto* from = reinterpret_cast<const BFloat16*>(matrix.data);
  for (int i = 0; i < row_count; ++i) {
    const BFloat16* even = from + 2 * i * matrix.col;
    const auto pack_pair = [](VecF32 low, VecF32 high) { return VecU32(low) >> 16 | VecU32(high); };
    int j = 0;
    for (; j + kLanes <= column_count; j += kLanes) {
      prefetch(even + j, (4 + j / kLanes % 2) * matrix.col * sizeof(BFloat16));
      store(to[i] + j, pack_pair(load_vector(even + j), load_vector(even + matrix.col + j)));
    }
    if (j == column_count) continue;
    store(to[i] + j, pack_pair(load_partial(even + j, 1, column_count - j),
                               load_partial(even + matrix.col + j, 1, column_count - j)));
  }
}

}  // namespace
}  // namespace mmaops::cpu
