// Unpacks tiles of codes into the b operand of IntegerMma.
#pragma once

#include "cpu/packed_layout.h"

namespace mmaops::cpu {
namespace {

// How the unsigned integers that a decoder unpacks represent its values.
struct IntegerEncoding {
  float unit;              // A value is (integer - default_zero_point) * unit.
  int default_zero_point;  // The middle of the integers' range.
  int max_integer;
  int value_zero_point;  // What to subtract from a value, if the weight stores no zero points.
  int operand_offset;    // IntegerMma multiplies each integer minus this.
};

// An IntegerMma whose operands are bytes takes them as signed.
constexpr int get_operand_offset(int bits) {
  return IntegerMma::kLaneK == 4 && bits == 8 ? 128 : 0;
}

// The parts of a word of unsigned codes that are their own integers.
template <int kBits>
struct IdentityParts {
  static constexpr int kFieldBits = kContainerBits<kBits>;

  // The integers that `extract` returns are 2^get_shift times too large. With more
  // positions, it shifts less.
  static constexpr int get_shift(int part, int position_count) {
    const int shift = part % position_count * kFieldBits;
    return shift + kFieldBits < 16 ? shift : 0;  // The top field would include the sign bit.
  }

  // With 2 bits, the rest of each field is ignored.
  template <int kLaneK, int kPositions>
  static MMAOPS_INLINE VecI32 extract(VecI32 word, int part) {
    constexpr int kMask = (1 << kBits) - 1;
    if constexpr (kLaneK == 4 && kFieldBits == 8) {
      return VecI32(VecU8(word) ^ uint8_t{get_operand_offset(kBits)});
    } else if constexpr (kLaneK == 4) {
      return VecI32(VecU16(word) >> part * kFieldBits) & 0x1010101 * kMask;
    } else {
      const int shift = get_shift(part, kPositions), distance = part * kFieldBits - shift;
      const VecI32 shifted = VecI32(VecU16(word) >> distance);
      const bool is_clean = kBits != 2 && distance + kFieldBits == 16;
      return is_clean ? shifted : shifted & 0x10001 * kMask << shift;
    }
  }
};

// The parts of a word of 4-bit codes, each of which indexes `Table::get_byte`.
template <class Table>
struct LookupParts {
  static constexpr int get_shift(int, int) { return 0; }

  // One byte shuffle serves two 16-bit parts, and the compiler computes it once.
  template <int kLaneK, int>
  static MMAOPS_INLINE VecI32 extract(VecI32 word, int part) {
    const VecI32 bytes = VecI32(lookup_bytes(kByteTable<Table>, get_nibbles(word, part % 2)));
    if constexpr (kLaneK == 4) return bytes;
    return IdentityParts<8>::extract<kLaneK, 1>(bytes, part / 2);
  }
};

// kTileSpan of each tile's k, from kFirstK: the whole tile, or the half that is one group. One mask
// of a word extracts kLaneK codes, so a word has kParts parts. Part j holds codes j, j + kParts,
// ...
template <class Decoder, int kLaneK, int kFirstK, int kSpan>
struct IntegerFragments {
  using Parts = typename Decoder::IntegerParts;
  static constexpr int kBits = Decoder::kBits, kParts = kWordK<kBits> / kLaneK, kTileSpan = kSpan;
  static constexpr int kMaxInteger = Decoder::kIntegerEncoding.max_integer;

  // Calls f(step, fragment) for each kLaneK of those k, counting steps from 0. The
  // step's part is step % kParts.
  template <int kPositions, class F>
  static MMAOPS_INLINE void unpack_tile(const char* const (&strips)[IntegerMma::kStrips], i64 tile,
                                        int prefetch_bytes, const F& f) {
    MMAOPS_UNROLL for (int i = 0; i < kSpan / kWordK<kBits>; ++i) {
      const int line = kFirstK / kWordK<kBits> + i;
      IntegerMma::Fragment words, codes;
      IntegerMma::for_each_vector([&](int strip, int v) MMAOPS_INLINED {
        const char* from = strips[strip] + tile * kTileBytes<kBits>;
        if (v == 0 && line < kBits) prefetch(from + line * kLineBytes, prefetch_bytes);
        if constexpr (kBits == 2) {  // The parts' own masks suffice.
          words[strip][v] = load_container_words<4>(from, line / 2, v) >> line % 2 * kBits;
        } else {
          words[strip][v] = load_container_words<kBits>(from, line, v);
        }
      });
      MMAOPS_UNROLL for (int part = 0; part < kParts; ++part) {
        IntegerMma::for_each_vector([&](int strip, int v) MMAOPS_INLINED {
          codes[strip][v] = Parts::template extract<kLaneK, kPositions>(words[strip][v], part);
        });
        f(i * kParts + part, codes);
      }
    }
  }
};

}  // namespace
}  // namespace mmaops::cpu
