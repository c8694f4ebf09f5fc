// The decoder of any table of 16 entries.
//
// A byte permute looks four codes up among eight bytes. So each byte of the decoded values takes
// three: one for each half of the table, and one that selects by the codes' top bits.
//
// Config::Table is [term][byte of Decoded][16 entries], from runtime/gpu/lookup_tables.py. Where 16
// bits cannot hold an entry, as in NF4, a second term holds the remainder: a rounded table would
// err in the same direction all along k.
#pragma once

#include "gpu/decoders/decoder.h"

namespace mmaops::gpu {

// kUnitBits is the float32 that an entry of 1 stands for.
template <u32 kUnitBits, u32... kEntryWords>
struct LookupTable {
  static constexpr int kWordCount = sizeof...(kEntryWords);

  MMAOPS_DEVICE static float get_unit() { return bit_cast<float>(u32{kUnitBits}); }

  MMAOPS_DEVICE static u32 get_word(int index) {
    constexpr u32 kWords[] = {kEntryWords...};
    return kWords[index];
  }
};

template <class C>
struct TableDecoder : CodeDecoder<C, 4> {
  using Mma = typename C::Mma;
  using Decoded = typename Mma::DecodedType;
  using Table = typename C::Table;
  static constexpr int kBytes = kSize<Decoded>, kTerms = Table::kWordCount / (4 * kBytes);

  MMAOPS_DEVICE static float get_unit() { return Table::get_unit(); }

  struct Row {
    float scale;
  };

  MMAOPS_DEVICE static void load_rows(const Group (&groups)[Mma::kRows], Row (&rows)[Mma::kRows]) {
#pragma unroll
    for (int i = 0; i < Mma::kRows; ++i) rows[i] = {groups[i].scale};
  }

  template <int kWords>
  MMAOPS_DEVICE static auto decode(const Words<kWords>& stored, const Row (&)[Mma::kRows],
                                   int term) {
    typename Mma::template Fragment<Decoded> fragment;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      const int half = i % 2;
      Words<kBytes> bytes;
#pragma unroll
      for (int j = 0; j < kBytes; ++j) bytes[j] = look_up(stored[i / 2], half, term * kBytes + j);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int pair = i / 2 * 4 + (Mma::kIsNvidia ? 2 * half + j : half + 2 * j);
        fragment.set(pair * kBytes / 2, interleave(bytes, j));
      }
    }
    return fragment;
  }

 private:
  MMAOPS_DEVICE static u32 permute(u32 low, u32 high, u32 selector) {
    return arch::select_bytes<Mma::kIsNvidia ? 4 : 8>(low, high, selector);
  }

  // One byte of the entries of two pairs: the first pair's in bytes 0 and 2, the other's in 1
  // and 3. A selector is a nibble on NVIDIA, which gives pairs 2 * half and 2 * half + 1; and a
  // byte on AMD, which gives pairs half and half + 2.
  MMAOPS_DEVICE static u32 look_up(u32 word, int half, int table) {
    u32 indices, halves;
    if constexpr (Mma::kIsNvidia) {
      word = arch::permute_bytes(word, 0, 0x3120);
      indices = (word & 0x77777777) >> 16 * half;
      halves = arch::and_or(word >> 1, 0x44444444, 0x32103210) >> 16 * half;
    } else {
      indices = word >> 4 * half & 0x07070707;
      halves = arch::and_or(word >> (4 * half + 1), 0x04040404, 0x03020100);
    }
    const auto look_up_eight = [&](int first) {  // The instruction takes one constant.
      return permute(arch::hide_constant(Table::get_word(first)), Table::get_word(first + 1),
                     indices);
    };
    return permute(look_up_eight(4 * table), look_up_eight(4 * table + 2), halves);
  }

  // The values of the first or second pair.
  MMAOPS_DEVICE static Words<kBytes / 2> interleave(const Words<kBytes>& bytes, int pair) {
    const u32 selector = pair ? 0x7351 : 0x6240;
    const u32 low = arch::permute_bytes(bytes[0], bytes[1], selector);
    if constexpr (kBytes == 2) {
      return {low};
    } else {
      const u32 high = arch::permute_bytes(bytes[2], bytes[3], selector);
      return {arch::permute_bytes(low, high, 0x5410), arch::permute_bytes(low, high, 0x7632)};
    }
  }
};

}  // namespace mmaops::gpu
