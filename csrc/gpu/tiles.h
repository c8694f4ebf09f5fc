// One K block of an operand in shared memory: how a workgroup fills it, and how a lane reads it.
//
// `issue_load` starts the global load. With kAsyncCopy it writes shared memory directly; otherwise
// it loads into registers, and `store_to_shared` writes them after the current K block's MMAs.
#pragma once

#include "gpu/weights.h"

namespace mmaops::gpu {

// kCount vectors per thread on their way to shared memory.
template <int kCount, bool kAsync>
struct Transfer {
  Vector registers[kAsync ? 1 : kCount];

  MMAOPS_DEVICE void issue_load(int i, int offset, const char* from, bool inside) {
    if constexpr (kAsync) {
      arch::start_async_copy(offset, from, inside);
    } else {
      registers[i] = inside ? arch::load<kVectorBytes>(from) : Vector{};
    }
  }

  MMAOPS_DEVICE void store_to_shared(int i, int offset) const {
    if constexpr (!kAsync) arch::store_shared<kVectorBytes>(offset, registers[i]);
  }
};

// kRows x kBlockK of a plain matrix, zero past its edges. It lies as it does in global memory, in
// *lines* of kWidth vectors, each line's vectors permuted by an XOR. Eight lanes read at once:
//
//   mma.sync, 16-bit    line 0   0 1 2 3 . . . .       MFMA    line 0   0 . . . . . . .
//                       line 1   . . . . 4 5 6 7               line 1   . . . . 1 . . .
//                                                              line 2   . 2 . . . . . .
template <class C, class E, Access kAccess, int kRows>
class PlainTile {
  using Mma = typename C::Mma;
  static constexpr bool kTransposed = kAccess == Access::kMnMajor;
  static constexpr bool kByVectors = kTransposed || kAccess == Access::kKMajor;
  static constexpr int kPerVector = kVectorBytes / kSize<E>;
  static constexpr int kLines = kTransposed ? C::kBlockK : kRows;
  static constexpr int kWidth = (kTransposed ? kRows : C::kBlockK) / kPerVector;
  static constexpr int kLineBytes = kWidth * kVectorBytes;
  static constexpr int kLinesPerLoad = C::kLoaders / kWidth,
                       kCount = ceil_div(kLines, kLinesPerLoad);
  static_assert(C::kLoaders % kWidth == 0, "a tile's loads must divide over the workgroup");

 public:
  static constexpr int kBytes = kLines * kLineBytes;
  static_assert(kBytes == kRows * C::kBlockK * kSize<E>);

  MMAOPS_DEVICE PlainTile(const Params& p, const View& view, i64 batch_offset, i64 first_row,
                          i64 rows, u32 thread)
      : p_(p),
        view_(view),
        line_(thread / kWidth),
        vector_(thread % kWidth),
        rows_(min<i64>(kRows, rows - first_row)),
        first_(view.data + (batch_offset + first_row * view.row) * kSize<E>) {}

  MMAOPS_DEVICE void issue_load(int offset, u32 k_block) {
    const i64 first_k = i64{k_block} * C::kBlockK;
    const int depth = min<i64>(C::kBlockK, p_.k - first_k), along = vector_ * kPerVector;
    // How many lines have this thread's vector inside the matrix.
    const int length = kTransposed ? rows_ : depth, height = kTransposed ? depth : rows_;
    const int lines = along < length ? height : 0;
    const i64 stride = (kTransposed ? view_.col : view_.row) * kSize<E>;
    const char* from = first_ + line_ * stride + vector_ * kVectorBytes +
                       first_k * (kTransposed ? stride : kSize<E>);
    if constexpr (kByVectors) {
#pragma unroll
      for (int i = 0; i < kCount; ++i, from += kLinesPerLoad * stride) {
        const int line = line_ + i * kLinesPerLoad;
        if (has_line(line))
          transfer_.issue_load(i, offset + get_swizzled_offset(line, vector_), from, line < lines);
      }
    } else {
      // Held element by element these would take too many registers, so they complete at once.
#pragma unroll 2
      for (int line = line_; line < kLines; line += kLinesPerLoad) {
        const char* row = first_ + min(line, rows_ - 1) * stride;
        const Vector words =
            load_elements<E, kAccess, kPerVector>(p_, row, view_.col, first_k + along);
        arch::store_shared<kVectorBytes>(offset + get_swizzled_offset(line, vector_), words);
      }
    }
  }

  MMAOPS_DEVICE void store_to_shared(int offset) const {
#pragma unroll
    for (int i = 0; i < (kByVectors ? kCount : 0); ++i) {
      const int line = line_ + i * kLinesPerLoad;
      if (has_line(line)) transfer_.store_to_shared(i, offset + get_swizzled_offset(line, vector_));
    }
  }

  // Four 8 x 8 matrices, kHigh along the rows and the rest along k, as mma.sync's registers.
  template <int kHigh>
  MMAOPS_DEVICE static Vector read_matrices(int offset, u32 lane, u32 first_row, u32 first_k) {
    const u32 row = lane / 8 % kHigh * 8, k = lane / 8 / kHigh * 8;
    if constexpr (kTransposed) {
      offset +=
          first_k * kLineBytes + get_swizzled_offset(k + lane % 8, (first_row + row) / kPerVector);
    } else {
      offset +=
          first_row * kLineBytes + get_swizzled_offset(row + lane % 8, (first_k + k) / kPerVector);
    }
    return arch::load_matrices<kTransposed>(offset);
  }

  // A lane's run of row `first_row + row`. For mma.sync, `row` must be the lane's quad.
  MMAOPS_DEVICE static Run<E> read(int offset, int lane, int first_row, int row, int run) {
    const u32 k = run * Mma::kDepth + Mma::get_k_lane(lane) * kRunLength;
    Run<E> words = {};
    if constexpr (C::kMatrixLoads) {
      words = read_matrices<1>(offset, lane, first_row, run * Mma::kDepth);
    } else if constexpr (kTransposed && Mma::kIsMmaSync) {
      // Matrix j is pair j of each of a quad's four runs.
      const u32 pair = u32(lane) / 8, line = u32(lane) % 8;
      const int line_k = run * Mma::kDepth + line / 2 * kRunLength + 2 * pair + line % 2;
      words = arch::load_matrices<true>(offset +
                                        get_swizzled_offset(line_k, u32(first_row) / kPerVector));
    } else if constexpr (kTransposed) {
      const u32 along = first_row + row;
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        const int at =
            get_swizzled_offset(k + i, along / kPerVector) + along % kPerVector * kSize<E>;
        set_bits<E>(words, i, arch::load_shared<kSize<E>>(offset + at)[0]);
      }
    } else {
      constexpr int kRunBytes = kRunLength * kSize<E>, kStep = min(kRunBytes, kVectorBytes);
      // The XOR repeats every eight lines, so a tile's first row is a plain offset.
      const int base = offset + (Mma::kTileM > 1 ? first_row * kLineBytes : 0);
      const int line = Mma::kTileM > 1 ? row : first_row + row;
#pragma unroll
      for (int at = 0; at < kRunBytes; at += kStep) {
        const u32 byte = k * kSize<E> + at;
        words.set(at / 4,
                  arch::load_shared<kStep>(base + get_swizzled_offset(line, byte / kVectorBytes) +
                                           byte % kVectorBytes));
      }
    }
    return words;
  }

 private:
  MMAOPS_DEVICE static bool has_line(int line) {
    return kLines % kLinesPerLoad == 0 || line < kLines;
  }

  // The XOR takes the bits of the line that differ among lanes that read together, and puts them
  // where those lanes' vectors do not differ. Eight vectors cover the 32 banks.
  MMAOPS_DEVICE static int get_swizzled_offset(u32 line, u32 vector) {
    constexpr int kRotation = kSize<E> % 4;
    constexpr u32 kMask = min(kWidth & -kWidth, 8) - 1;
    const u32 low = line % 8;
    const u32 rotated = low << kRotation | low >> (3 - kRotation),
              by_runs = line % 2 | line / 8 % 4 * 2;
    const u32 bits = kTransposed && !C::kMatrixLoads ? by_runs : rotated;
    return (line * kWidth + (vector ^ (bits & kMask))) * kVectorBytes;
  }

  const Params& p_;
  const View& view_;
  int line_, vector_, rows_;
  const char* first_;
  Transfer<kCount, C::kAsyncCopy && kByVectors> transfer_;
};

// kSegments segments of a packed weight, end to end. Lanes read them in order, so there is no XOR.
template <class C, int kSegments, int kSegmentBytes>
class PackedSegments {
  static constexpr int kWidth = kSegmentBytes / kVectorBytes, kVectors = kSegments * kWidth;
  static constexpr int kCount = ceil_div(kVectors, C::kLoaders);
  // A thread's vectors within one segment share a pointer.
  static constexpr int kLoadsPerPointer = kWidth % C::kLoaders == 0 ? kWidth / C::kLoaders : 1;
  static_assert(kSegmentBytes % kVectorBytes == 0);

 public:
  static constexpr int kBytes = kSegments * kSegmentBytes;

  PackedSegments() = default;

  // `first(segment)` is where the series that this segment is taken from starts.
  template <class First>
  MMAOPS_DEVICE PackedSegments(u32 thread, First first) : thread_(thread) {
#pragma unroll
    for (int i = 0; i < kCount; i += kLoadsPerPointer) {
      const u32 within = (kLoadsPerPointer > 1 ? thread : vector(i)) % kWidth;
      from_[i / kLoadsPerPointer] = first(segment(i)) + within * kVectorBytes;
      arch::keep(from_[i / kLoadsPerPointer]);
    }
  }

  // `index(segment)` is which of its series to take.
  template <class Index>
  MMAOPS_DEVICE void issue_load(int offset, Index index) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const char* from = from_[i / kLoadsPerPointer] + u64{index(segment(i))} * kSegmentBytes;
      if (!has_vector(i)) continue;
      transfer_.issue_load(i, offset + vector(i) * kVectorBytes,
                           from + i % kLoadsPerPointer * C::kLoaders * kVectorBytes, true);
    }
  }

  MMAOPS_DEVICE void store_to_shared(int offset) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (has_vector(i)) transfer_.store_to_shared(i, offset + vector(i) * kVectorBytes);
    }
  }

 private:
  MMAOPS_DEVICE u32 vector(int i) const { return thread_ + i * C::kLoaders; }
  MMAOPS_DEVICE u32 segment(int i) const {
    return kLoadsPerPointer > 1 ? i / kLoadsPerPointer : vector(i) / kWidth;
  }
  MMAOPS_DEVICE bool has_vector(int i) const {
    return kVectors % C::kLoaders == 0 || vector(i) < kVectors;
  }

  u32 thread_;
  const char* from_[kCount / kLoadsPerPointer];
  Transfer<kCount, C::kAsyncCopy> transfer_;
};

// The parameter arrays from kIndex on, for a K block of kTiles packed tiles. Each is stored as
// [tile][span][row], and followed by the next.
template <class C, int kTiles, int kIndex = 0>
class ParameterTiles {
  using W = Weights<C>;
  using Array = ParameterArray<C, kIndex>;
  using Next = ParameterTiles<C, kTiles, kIndex + 1>;
  static constexpr int kSpans = Array::kSpans, kElementBytes = kSize<typename Array::Type>;
  static constexpr int kSegmentBytes = C::Mma::kTileN * kElementBytes;
  using Segments = PackedSegments<C, kTiles * kSpans, kSegmentBytes>;
  static constexpr int kOwnBytes = Array::kIsPresent ? Segments::kBytes : 0;

 public:
  static constexpr int kBytes = kOwnBytes + Next::kBytes;

  MMAOPS_DEVICE ParameterTiles(const Params& p, i64 n, u32 thread) : next_(p, n, thread) {
    if constexpr (Array::kIsPresent) {
      segments_ = Segments(thread, [&](u32 segment) {
        return PackedTile<C>(p, n, segment / kSpans).template get_parameters<Array>();
      });
    }
  }

  MMAOPS_DEVICE void issue_load(int offset, const Params& p, i64 n, u32 k_block, u32 tile_offset) {
    if constexpr (Array::kIsPresent) {
      segments_.issue_load(offset, [&](u32 segment) {
        const u32 tiles = PackedTile<C>(p, n, segment / kSpans).clamp_offset(tile_offset);
        return tiles * Array::get_group_count(p) + Array::get_group(p, k_block, segment % kSpans);
      });
    }
    next_.issue_load(offset + kOwnBytes, p, n, k_block, tile_offset);
  }

  MMAOPS_DEVICE void store_to_shared(int offset) const {
    if constexpr (Array::kIsPresent) segments_.store_to_shared(offset);
    next_.store_to_shared(offset + kOwnBytes);
  }

  // Reads `tile` into the subgroup's tile `n`.
  MMAOPS_DEVICE static void read(W& weights, int n, int offset, int lane, int tile) {
#pragma unroll
    for (int entry = 0; entry < (Array::kIsPresent ? Array::kEntries : 0); ++entry) {
      const int at = (tile * kSpans + Array::get_span(entry, lane)) * kSegmentBytes +
                     W::get_row(lane, 0) * kElementBytes;
      weights.parameters[kIndex][n][entry].set(
          0, arch::load_shared<C::Mma::kRows * kElementBytes>(offset + at));
    }
    Next::read(weights, n, offset + kOwnBytes, lane, tile);
  }

 private:
  Segments segments_;
  Next next_;
};

template <class C, int kTiles>
struct ParameterTiles<C, kTiles, kParameterCount> {
  static constexpr int kBytes = 0;

  MMAOPS_DEVICE ParameterTiles(const Params&, i64, u32) {}
  MMAOPS_DEVICE void issue_load(int, const Params&, i64, u32, u32) {}
  MMAOPS_DEVICE void store_to_shared(int) const {}
  MMAOPS_DEVICE static void read(Weights<C>&, int, int, int, int) {}
};

// A K block of kTiles tiles of the weights. `read` gives a lane the share that WeightReader::load
// would, from tile `first` on.
template <class C, int kTiles, bool kPacked = Weights<C>::kPacked>
class WeightTile {
  using W = Weights<C>;
  using Codes = PackedSegments<C, kTiles, W::kBlockBytes>;
  using Parameters = ParameterTiles<C, kTiles>;

 public:
  static constexpr int kBytes = Codes::kBytes + Parameters::kBytes;

  MMAOPS_DEVICE WeightTile(const Params& p, const TileOffset<C::kBatched>& tile_offset, int thread)
      : p_(p),
        n_(tile_offset.n),
        codes_(thread, [&](u32 tile) { return PackedTile<C>(p, tile_offset.n, tile).get_codes(); }),
        parameters_(p, tile_offset.n, thread) {}

  // With `tile_offset`, it loads the tiles that many further along n.
  MMAOPS_DEVICE void issue_load(int offset, u32 k_block, u32 tile_offset = 0) {
    codes_.issue_load(offset, [&](u32 tile) {
      const u32 tiles = PackedTile<C>(p_, n_, tile).clamp_offset(tile_offset);
      return tiles * PackedTile<C>::get_k_block_count(p_) + k_block;
    });
    parameters_.issue_load(offset + Codes::kBytes, p_, n_, k_block, tile_offset);
  }

  MMAOPS_DEVICE void store_to_shared(int offset) const {
    codes_.store_to_shared(offset);
    parameters_.store_to_shared(offset + Codes::kBytes);
  }

  MMAOPS_DEVICE void read(W& weights, int offset, int lane, int first, u32) const {
#pragma unroll
    for (int n = 0; n < C::kTilesN; ++n) {
      weights.load_shared_codes(n, lane, offset + (first + n) * W::kBlockBytes);
      Parameters::read(weights, n, offset + Codes::kBytes, lane, first + n);
    }
  }

 private:
  const Params& p_;
  i64 n_;
  Codes codes_;
  Parameters parameters_;
};

// Plain weights. Their scales and zero points may have any strides, and are read where they lie.
template <class C, int kTiles>
class WeightTile<C, kTiles, false> {
  using W = Weights<C>;
  using Mma = typename C::Mma;
  using Matrix = PlainTile<C, typename C::Decoder::Stored, C::kAccessB, kTiles * Mma::kTileN>;

 public:
  static constexpr int kBytes = Matrix::kBytes;

  MMAOPS_DEVICE WeightTile(const Params& p, const TileOffset<C::kBatched>& tile_offset, int thread)
      : p_(p),
        tile_offset_(tile_offset),
        matrix_(p, p.b, tile_offset.batch.offset(p.b), tile_offset.n, p.n, thread) {}

  MMAOPS_DEVICE void issue_load(int offset, u32 k_block, u32 = 0) {
    matrix_.issue_load(offset, k_block);
  }
  MMAOPS_DEVICE void store_to_shared(int offset) const { matrix_.store_to_shared(offset); }

  MMAOPS_DEVICE void read(W& weights, int offset, int lane, int first, u32 k_block) const {
    WeightReader<C>(p_, tile_offset_.batch, tile_offset_.n + first * Mma::kTileN, lane)
        .load_group_parameters(weights, k_block);
#pragma unroll
    for (int n = 0; n < C::kTilesN; ++n) {
#pragma unroll
      for (int i = 0; i < W::kRuns * Mma::kRows; ++i) {
        const int tile_row = (first + n) * Mma::kTileN;
        if constexpr (C::kMatrixLoads) {
          weights.stored[n].set(4 * i,
                                Matrix::template read_matrices<2>(offset, lane, tile_row, 16 * i));
        } else {
          const int first_row = tile_row + i % Mma::kRows * Mma::kLanesN;
          weights.stored[n].set(
              i * W::kRunWords,
              Matrix::read(offset, lane, first_row, Mma::get_n_lane(lane), i / Mma::kRows));
        }
      }
    }
  }

 private:
  const Params& p_;
  TileOffset<C::kBatched> tile_offset_;
  Matrix matrix_;
};

}  // namespace mmaops::gpu
