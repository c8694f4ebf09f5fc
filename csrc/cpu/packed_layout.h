// Where a packed quantized weight keeps its codes, and the activations that they multiply.
//
// A tile is 16 columns by 32 of k, and a strip is all the tiles of 16 columns. Each cache line
// holds a 32-bit word for each column, with codes of consecutive k from the low bits up:
//
//   line 0   | n0: k0..k7  | n1: k0..k7  | ... | n15: k0..k7  |      (4 bits)
//   line 1   | n0: k8..k15 | n1: k8..k15 | ... | n15: k8..k15 |
//
// So a lane is a column, and no reduction crosses lanes. Codes of 4 and 8 bits are stored so. Other
// widths are merged into lines of the next such container width when loaded, and are stored as bit
// planes within each tile, the widest plane first and with the low bits (3 = 2 + 1, 6 = 4 + 2). A
// plane of width w takes w lines. Each of its fields holds w bits of consecutive container lines:
//
//   a 4-bit field of a 2-bit plane's line 0    | 2 bits of line 0 | 2 bits of line 1 |
#pragma once

#include "cpu/elements.h"

namespace mmaops::cpu {
namespace {

static_assert(kTileColumns * sizeof(uint32_t) == kLineBytes && kTileK == 32);

using TileVecF32 = VecF32[kTileVectors];

// --- Codes ---------------------------------------------------------------------------------------

template <int kBits>
constexpr int kTileBytes = kBits * kLineBytes;

template <int kBits>
MMAOPS_INLINE i64 get_strip_bytes(const Params& p) {
  return ceil_div(p.k, kTileK) * kTileBytes<kBits>;
}

// The tile that starts at `k`.
template <int kBits>
MMAOPS_INLINE const char* get_tile(const Params& p, i64 strip, uint64_t k) {
  return p.b.data + strip * get_strip_bytes<kBits>(p) + k / kTileK * kTileBytes<kBits>;
}

template <int kBits>
constexpr int kContainerBits = kBits <= 4 ? 4 : 8;

template <int kBits>
constexpr int kWordK = 32 / kContainerBits<kBits>;  // The codes in a container word.

// Vector `v` of container line `line`, counted from the tile at `tiles`. It merges the planes from
// kFirstBit up; a plane's first bit is also the index of its first line in the tile.
template <int kBits, int kFirstBit = 0, class Index>
MMAOPS_INLINE VecI32 load_container_words(const char* tiles, Index line, int v) {
  constexpr int kContainer = kContainerBits<kBits>;
  if constexpr (kBits == kContainer) {
    const char* from = tiles + line * kLineBytes;
    return load<VecI32>(from + v * sizeof(VecI32));
  } else {
    constexpr int kWidth = 1 << (31 - __builtin_clz(kBits - kFirstBit));
    constexpr int kSharedLines = kContainer / kWidth;
    constexpr uint32_t kMask = UINT32_MAX / ((1 << kContainer) - 1) * ((1 << kWidth) - 1);
    const Index stored = line / kContainer * kBits + kFirstBit + line % kContainer / kSharedLines;
    const VecU32 plane = load<VecU32>(tiles + stored * kLineBytes + v * sizeof(VecU32));
    const int shift = int(line % kSharedLines * kWidth) - kFirstBit;
    VecI32 words = VecI32((shift < 0 ? plane << -shift : plane >> shift) & kMask << kFirstBit);
    if constexpr (kFirstBit + kWidth < kBits) {
      words |= load_container_words<kBits, kFirstBit + kWidth>(tiles, line, v);
    }
    return words;
  }
}

template <int kBits>
MMAOPS_INLINE VecI32 extract_code(VecI32 words, int index) {
  return words >> index * kContainerBits<kBits> & ((1 << kContainerBits<kBits>)-1);
}

// The codes of vector `v` of a strip's columns, at `k` counted from the tile at `tiles`.
template <int kBits>
MMAOPS_INLINE VecI32 load_codes(const char* tiles, uint64_t k, int v) {
  return extract_code<kBits>(load_container_words<kBits>(tiles, k / kWordK<kBits>, v),
                             k % kWordK<kBits>);
}

// The low or the high four bits of each byte.
MMAOPS_INLINE VecU8 get_nibbles(VecI32 words, bool high) {
  return VecU8(high ? VecU16(words) >> 4 : VecU16(words)) & 15;
}

template <int kHalf>
struct ZipBytes {
  static constexpr int get_source_lane(int i) { return 8 * kHalf + i / 2 + i % 2 * 16; }
};

// Returns `count` consecutive container fields as one code per byte, using `buffer` if they are not
// bytes already. It may read and write up to the next multiple of kTileK codes.
template <int kContainer>
MMAOPS_INLINE const uint8_t* expand_fields(const uint8_t* fields, int count, uint8_t* buffer) {
  if constexpr (kContainer == 8) return fields;
  using VecU8x16 = uint8_t __attribute__((vector_size(kTileK / 2)));
  for (i64 i = 0; i < count / 2; i += sizeof(VecU8x16)) {
    const VecU8x16 x = load<VecU8x16>(fields + i), even = x & 15, odd = x >> 4;
    store(buffer + 2 * i, shuffle<ZipBytes<0>>(even, odd));
    store(buffer + 2 * i + sizeof x, shuffle<ZipBytes<1>>(even, odd));
  }
  return buffer;
}

// --- Act-order -----------------------------------------------------------------------------------

// The column of a that multiplies stored column `k`. Params::order is unchecked, so it is clamped.
MMAOPS_INLINE i64 get_source_column(const Params& p, i64 k) {
  if (!p.order.data) return k;
  return min<i64>(load<uint32_t>(p.order.data + k * sizeof(uint32_t)), p.k - 1);
}

// Loads the activations of `row` that multiply stored columns [first_k, first_k + k_count), and
// pads them with zeros to whole tiles.
MMAOPS_NOINLINE void load_padded_row(const Params& p, const Matrix& row, i64 first_k, int k_count,
                                     float* to) {
  for (int k = k_count / kLanes * kLanes; k % kTileK || k < k_count; k += kLanes) {
    store(to + k, VecF32{});
  }
  if (!p.order.data) return load_row(row.offset_by(0, first_k), k_count, to);
  row.dispatch_float_type([&](const auto* a) {
    for (int k = 0; k < k_count; ++k) {
      to[k] = load_scalar(a + get_source_column(p, first_k + k) * row.col);
    }
  });
}

}  // namespace
}  // namespace mmaops::cpu
