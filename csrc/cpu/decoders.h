// One decoder per weight element: the only code that knows what value a code stands for. Every
// kernel that reads codes is instantiated for each entry of `Decoders`, at the end of this file.
//
// A decoder derives from DecoderDefaults and defines:
//
//   kName           its element's `cpu_decoder` in torch_mmaops/weights/encoding.py
//   kBits           the width of a code, from 1 to 8
//   decode(codes)   the value of the code in each 32-bit lane, before zero point and scale
//
// The codes of a plain layout are unchecked bytes, so `decode` must mask any index into memory.
#pragma once

#include "cpu/integer_fragments.h"
#include "cpu/table_search.h"

namespace mmaops::cpu {
namespace {

// How PanelProduct converts a vector of words to values, in units of the decoder's kWordUnit.
enum class WordDecoding {
  kByCode,  // With `decode`.
  kWhole,   // `decode_words(words, f)` calls f(index, values) for each code of a word, in order.
  kStaged,  // The same, of the StagedWords that `stage_words` has stored some time before.
};

struct DecoderDefaults {
  using PlainCode = uint8_t;                   // What the plain layout stores for each code.
  static constexpr int kDefaultZeroPoint = 0;  // Of a weight that stores no zero points.
  static constexpr bool kHasPackedLayout = true, kHasPlainLayout = false;
  // If its values are evenly spaced, a decoder names their parts and defines kIntegerEncoding, and
  // a packed weight runs through IntegerProduct. Otherwise it runs through PanelProduct.
  using IntegerParts = void;
  static constexpr WordDecoding kWordDecoding = WordDecoding::kByCode;
  static constexpr float kWordUnit = 1;
  static constexpr bool kHasTable = false;  // Whether it defines kSortedTable, for the quantizer.
  static constexpr bool kIsCommon = false;  // Whether it merits more instances of the main loop.
};

// An unsigned code that is its own value.
template <int kWidth>
struct IntegerDecoder : DecoderDefaults {
  static constexpr char kName[] = {'i', 'n', 't', '0' + kWidth, '\0'};
  static constexpr int kBits = kWidth;
  static constexpr int kDefaultZeroPoint = 1 << (kBits - 1);
  static MMAOPS_INLINE VecF32 decode(VecI32 codes) { return to_floats(codes); }

  using IntegerParts = IdentityParts<kBits>;
  static constexpr bool kIsCommon = kBits == 4 || kBits == 8;
  static constexpr IntegerEncoding kIntegerEncoding = {
      1, kDefaultZeroPoint, (1 << kBits) - 1, kDefaultZeroPoint, get_operand_offset(kBits)};
};

struct E4M3Decoder : DecoderDefaults {
  static constexpr const char* kName = "e4m3";
  static constexpr int kBits = 8;
  static MMAOPS_INLINE VecF32 decode(VecI32 codes) { return from_e4m3(codes); }

  // Converts two codes of each word at once to float16. A packed weight has no NaN codes.
  static constexpr float kWordUnit = kE4M3OverFloat16;
  static constexpr WordDecoding kWordDecoding = WordDecoding::kStaged;
  struct StagedWords {
    Float16 codes[2][2][kLanes];  // [k % 2][k / 2]
  };

  static MMAOPS_INLINE void stage_words(VecI32 words, StagedWords& staged) {
    using VecU64 = uint64_t __attribute__((vector_size(sizeof words)));
    const VecU64 pairs = VecU64(shuffle<Unzip<8>>(VecU16(words), VecU16(words)));
    // Codes 0 and 1 of every column, and then codes 2 and 3.
    const VecU16 codes = VecU16(shuffle<Unzip<kLanes / 2>>(pairs, pairs));
    store(staged.codes[0], scale_byte(codes, false) & kE4M3Fields);
    store(staged.codes[1], scale_byte(codes, true) & kE4M3Fields);
  }

  template <class F>
  static MMAOPS_INLINE void decode_words(const StagedWords& staged, const F& f) {
    MMAOPS_UNROLL for (int i = 0; i < 4; ++i) f(i, load_vector(staged.codes[i % 2][i / 2]));
  }

  static constexpr bool kHasPlainLayout = true;
};

// A 4-bit index into `Table::kValues`.
template <class Table>
struct TableDecoder : DecoderDefaults {
  static constexpr const char* kName = Table::kName;
  static constexpr SortedTable kSortedTable{Table::kValues};
  static constexpr bool kHasTable = true;
  static constexpr int kBits = 4;
  static MMAOPS_INLINE VecF32 decode(VecI32 codes) { return lookup_floats(Table::kValues, codes); }

  static constexpr WordDecoding kWordDecoding = WordDecoding::kWhole;
  template <class F>
  static MMAOPS_INLINE void decode_words(VecI32 words, const F& f) {
    if constexpr (kHasFastFloatLookup) {
      MMAOPS_UNROLL for (int i = 0; i < 8; ++i) f(i, decode(words >> 4 * i));
    } else {
      // After this, interleaving the values' four bytes leaves each column in its own lane.
      const VecI32 bytes = VecI32(shuffle<TransposeBytes>(VecU8(words), VecU8(words)));
      VecF32 even[4], odd[4];
      lookup_byte_planes(get_nibbles(bytes, false), even);
      lookup_byte_planes(get_nibbles(bytes, true), odd);
      MMAOPS_UNROLL for (int i = 0; i < 4; ++i) f(2 * i, even[i]), f(2 * i + 1, odd[i]);
    }
  }

 private:
  template <int kByte>
  struct BytePlane {
    static constexpr uint8_t get_byte(int code) {
      return __builtin_bit_cast(uint32_t, Table::kValues[code]) >> 8 * kByte;
    }
  };

  static MMAOPS_INLINE void lookup_byte_planes(VecU8 codes, VecF32 (&values)[4]) {
    const VecU8 planes[] = {lookup_bytes(kByteTable<BytePlane<0>>, codes),
                            lookup_bytes(kByteTable<BytePlane<1>>, codes),
                            lookup_bytes(kByteTable<BytePlane<2>>, codes),
                            lookup_bytes(kByteTable<BytePlane<3>>, codes)};
    const auto merge_half = [&](auto half) MMAOPS_INLINED {
      using ZipBytes = Zip<half.value, 4 * kLanes>;
      const VecU16 low = VecU16(shuffle<ZipBytes>(planes[0], planes[1]));
      const VecU16 high = VecU16(shuffle<ZipBytes>(planes[2], planes[3]));
      values[2 * half] = VecF32(shuffle<Zip<0, 2 * kLanes>>(low, high));
      values[2 * half + 1] = VecF32(shuffle<Zip<1, 2 * kLanes>>(low, high));
    };
    merge_half(Constant<0>{}), merge_half(Constant<1>{});
  }
};

// A table whose values are multiples of `Table::kUnit`, with the lowest at most 127 of them.
template <class Table>
struct IntegerTableDecoder : TableDecoder<Table> {
  static constexpr int kZeroPoint = -Table::kMinValue / Table::kUnit;
  static constexpr IntegerEncoding kIntegerEncoding = {Table::kUnit, kZeroPoint, 2 * kZeroPoint, 0,
                                                       get_operand_offset(8)};
  static constexpr uint8_t get_byte(int code) {
    return int(Table::kValues[code] / Table::kUnit) + kZeroPoint - kIntegerEncoding.operand_offset;
  }
  using IntegerParts = LookupParts<IntegerTableDecoder>;
};

struct E2M1Table {
  static constexpr const char* kName = "e2m1";
  static constexpr float kUnit = 0.5, kMinValue = -6;
  static constexpr float kValues[] = {0,   .5,  1,  1.5,  2,  3,  4,  6,
                                      -0., -.5, -1, -1.5, -2, -3, -4, -6};
};

struct Iq4Table {
  static constexpr const char* kName = "iq4";
  static constexpr float kUnit = 1, kMinValue = -127;
  static constexpr float kValues[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
};

using E2M1Decoder = IntegerTableDecoder<E2M1Table>;
using Iq4Decoder = IntegerTableDecoder<Iq4Table>;

struct Nf4Table {
  static constexpr const char* kName = "nf4";
  static constexpr float kValues[] = {-1,
                                      -0.6961928010,
                                      -0.5250730515,
                                      -0.3949174881,
                                      -0.2844413817,
                                      -0.1847734302,
                                      -0.0910500363,
                                      0,
                                      0.0795802996,
                                      0.1609302014,
                                      0.2461123019,
                                      0.3379152417,
                                      0.4407098293,
                                      0.5626170039,
                                      0.7229568362,
                                      1};
};

struct BnbFp4Table {
  static constexpr const char* kName = "bnb_fp4";
  static constexpr float kValues[] = {0,       1. / 192, 2. / 3,  1,         1. / 3,  1. / 2,
                                      1. / 6,  1. / 4,   -0.,     -1. / 192, -2. / 3, -1,
                                      -1. / 3, -1. / 2,  -1. / 6, -1. / 4};
};

// The uint8 or int8 codes of a dequantize pattern in a compiled graph.
template <class Byte>
struct ByteDecoder : DecoderDefaults {
  static constexpr const char* kName = std::is_signed_v<Byte> ? "signed_byte" : "unsigned_byte";
  static constexpr int kBits = 8;
  static MMAOPS_INLINE VecF32 decode(VecI32 codes) { return to_floats(codes); }

  using PlainCode = Byte;
  static constexpr bool kHasPackedLayout = false, kHasPlainLayout = true;
};

template <class Decoder, class Words, class F>
MMAOPS_INLINE void decode_words(const Words& words, const F& f) {
  if constexpr (Decoder::kWordDecoding == WordDecoding::kByCode) {
    MMAOPS_UNROLL for (int i = 0; i < kWordK<Decoder::kBits>; ++i) {
      f(i, Decoder::decode(extract_code<Decoder::kBits>(words, i)));
    }
  } else {
    Decoder::decode_words(words, f);
  }
}

// Writes the values of a strip's codes as [k_count][16 columns]. `first_k` and `k_count` are
// multiples of kMinGroupSize.
template <class Decoder>
void decode_strip(const Params& p, i64 strip, i64 first_k, int k_count, FloatRows to) {
  constexpr int kBits = Decoder::kBits, kCount = kWordK<kBits>;
  static_assert(Decoder::kWordUnit == 1);
  const char* tiles = get_tile<kBits>(p, strip, 0);
  for (int k = 0; k < k_count; k += kCount) {
    for (int v = 0; v < kTileVectors; ++v) {
      const VecI32 words = load_container_words<kBits>(tiles, uint64_t(first_k + k) / kCount, v);
      decode_words<Decoder>(
          words, [&](int i, VecF32 x) MMAOPS_INLINED { store(to[k + i] + v * kLanes, x); });
    }
  }
}

using StripDecoder = void (*)(const Params&, i64, i64, int, FloatRows);

template <class... Decoder>
struct DecoderList {};

using Decoders = DecoderList<IntegerDecoder<2>, IntegerDecoder<3>, IntegerDecoder<4>,
                             IntegerDecoder<5>, IntegerDecoder<6>, IntegerDecoder<8>, E4M3Decoder,
                             E2M1Decoder, Iq4Decoder, TableDecoder<Nf4Table>,
                             TableDecoder<BnbFp4Table>, ByteDecoder<uint8_t>, ByteDecoder<int8_t>>;

}  // namespace
}  // namespace mmaops::cpu
