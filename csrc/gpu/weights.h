// A lane's share of one K block of the weights, and reading it straight from global memory.
#pragma once

#include "gpu/decoders/integer.h"
#include "gpu/decoders/small_float.h"
#include "gpu/decoders/table.h"
#include "gpu/group_parameters.h"
#include "gpu/operands.h"

namespace mmaops::gpu {

// Held exactly as loaded: to touch a register is to wait for its load.
template <class C>
struct Weights {
  using Mma = typename C::Mma;
  using Decoder = typename C::Decoder;
  using Rows = typename Decoder::Row[Mma::kRows];
  static constexpr bool kPacked = C::kAccessB == Access::kPacked;
  static constexpr int kRuns = C::kBlockK / Mma::kDepth, kSpans = C::kBlockK / C::kSpanK;
  static constexpr int kRunWords = kRunLength * Decoder::kContainerBits / 32;
  static constexpr int kFragmentWords = Mma::kRows * kRunWords;

  // More than 1 if groups are shorter than a multiply: the lanes along k then differ in scale.
  static constexpr int kSpansPerRun = ceil_div(Mma::kDepth, C::kSpanK);

  // Packed, a K block of a tile is [kVectors][lane][16 bytes]. Codes narrower than their container
  // are one such array for each bit plane, widest first; a lane's last vector may be 8 or 4 bytes.
  static constexpr bool kHasPlanes = Decoder::kBits != Decoder::kContainerBits;
  static constexpr int kContainerWords = kRuns * kFragmentWords;
  static constexpr int kStoredWords = kContainerWords * Decoder::kBits / Decoder::kContainerBits;
  static constexpr int kVectors = kStoredWords / 4;
  static constexpr int kLoadBytes = Mma::kLanes * kVectorBytes;
  static constexpr int kBlockBytes = Mma::kLanes * kStoredWords * 4;
  static constexpr int kPaddedK = 128;

  static_assert(C::kBlockK % C::kSpanK == 0 && C::kSpanK % kRunLength == 0);
  static_assert(C::kSpanK % Mma::kDepth == 0 || Mma::kDepth % C::kSpanK == 0);
  static_assert(!kPacked || (kContainerWords % 4 == 0 && kPaddedK % C::kBlockK == 0));
  static_assert(!kHasPlanes || (kPacked && C::kBlockK == kPaddedK), "planes span a whole tile");

  // Packed: fragments, and a lane's entries of a parameter array side by side.
  // Plain: [run][row][a run's words], and a word for each entry.
  Words<kStoredWords> stored[C::kTilesN];
  Words<Mma::kRows> parameters[kParameterCount][C::kTilesN][kSpans];

  // A lane's row within a tile.
  MMAOPS_DEVICE static int get_row(int lane, int row) {
    return kPacked ? Mma::get_n_lane(lane) * Mma::kRows + row
                   : Mma::get_n_lane(lane) + row * Mma::kLanesN;
  }

  // Which of a run's kSpansPerRun spans a lane's elements belong to.
  MMAOPS_DEVICE static int get_lane_span() {
    const u32 lane = u32(arch::thread_index()) % Mma::kLanes;
    return Mma::get_k_lane(lane) * kRunLength / C::kSpanK;
  }

  // Fills stored[tile] of a packed weight. `load(words, offset)` fills `words` from `offset` bytes
  // after the lane's first vector, which is at lane * kVectorBytes of the tile's K block.
  template <int kPlaneBits = Decoder::kContainerBits, class Load>
  MMAOPS_DEVICE void load_codes(int tile, int lane, Load load) {
    if constexpr (Decoder::kBits & kPlaneBits) {
      constexpr int kFirst = get_plane_offset(kPlaneBits),
                    kCount = kContainerWords / get_ratio(kPlaneBits);
      constexpr int kLoadWords = min(kCount, 4);
#pragma unroll
      for (int i = kFirst; i < kFirst + kCount; i += kLoadWords) {
        Words<kLoadWords> words;
        load(words, i * 4 * Mma::kLanes + lane * (4 * kLoadWords - kVectorBytes));
        stored[tile].set(i, words);
      }
    }
    if constexpr (Decoder::kBits % kPlaneBits != 0) load_codes<kPlaneBits / 2>(tile, lane, load);
  }

  // The same from the K block that starts at `offset` in shared memory.
  MMAOPS_DEVICE void load_shared_codes(int tile, int lane, int offset) {
    const int first = offset + lane * kVectorBytes;
    load_codes(tile, lane, [&](auto& words, int distance) {
      words = arch::load_shared<sizeof(words)>(first + distance);
    });
  }

  MMAOPS_DEVICE void read_rows(int tile, int entry, Rows& rows) const {
    decode_rows(tile, rows, [&](const auto& entries, int word) { return entries[entry][word]; });
  }

  // The rows of the span that holds this lane's part of `run`.
  MMAOPS_DEVICE void read_run_rows(int tile, int run, Rows& rows) const {
    const int first = run * Mma::kDepth / C::kSpanK;
    if constexpr (kSpansPerRun == 1 || Decoder::kScalesWeights) {
      read_rows(tile, first / kSpansPerRun, rows);
    } else {
      // By masks: NVRTC turns a select of array elements into a dynamic index, in local memory.
      decode_rows(tile, rows, [&](const auto& entries, int word) {
        u32 selected = 0;
#pragma unroll
        for (int span = 0; span < kSpansPerRun; ++span) {
          selected |= entries[first + span][word] & (get_lane_span() == span ? ~0u : 0);
        }
        return selected;
      });
    }
  }

  MMAOPS_DEVICE auto fragment(int tile, int run, const Rows& rows, int term = 0) const {
    Words<kFragmentWords> words;
#pragma unroll
    for (int i = 0; i < kFragmentWords; ++i)
      words[i] = merge_planes(tile, run * kFragmentWords + i);
    if constexpr (kPacked || C::kMatrixLoads) {
      return Decoder::decode(words, rows, term);
    } else {
      return Decoder::decode(to_packed_order(words), rows, term);
    }
  }

 private:
  // The container words that one word of this plane interleaves.
  MMAOPS_DEVICE static constexpr int get_ratio(int plane_bits) {
    return Decoder::kContainerBits / plane_bits;
  }

  // The total width of the planes before this one, which hold a code's lower bits.
  MMAOPS_DEVICE static constexpr int get_plane_shift(int plane_bits) {
    return Decoder::kBits & -2 * plane_bits;
  }

  // The index of this plane's first word in `stored`.
  MMAOPS_DEVICE static constexpr int get_plane_offset(int plane_bits) {
    return kContainerWords * get_plane_shift(plane_bits) / Decoder::kContainerBits;
  }

  // Word `index` of the K block, as it would be stored with codes of kContainerBits.
  MMAOPS_DEVICE u32 merge_planes(int tile, int index) const {
    if constexpr (!kHasPlanes) {
      return stored[tile][index];
    } else {
      constexpr u32 kEachField = ~0u / ((1u << Decoder::kContainerBits) - 1);
      u32 word = 0;
#pragma unroll
      for (int log2_bits = 2; log2_bits >= 0; --log2_bits) {
        const int bits = 1 << log2_bits, ratio = get_ratio(bits);
        if (!(Decoder::kBits & bits)) continue;
        const u32 plane = stored[tile][get_plane_offset(bits) + index / ratio];
        const u32 fields = plane >> index % ratio * bits & kEachField * ((1u << bits) - 1);
        word |= fields << get_plane_shift(bits);
      }
      return word;
    }
  }

  // `select(entries, word)` picks a word of one span from an array of the first level.
  template <class Select>
  MMAOPS_DEVICE void decode_rows(int tile, Rows& rows, Select select) const {
    if constexpr (Decoder::kScaled) {
      Group groups[Mma::kRows];
#pragma unroll
      for (int row = 0; row < Mma::kRows; ++row) {
        Words<kParameterCount> bits = {};
        for_each_parameter_array<C>([&](auto array) {
          using Array = decltype(array);
          using E = typename Array::Type;
          constexpr int kPerWord = kPacked ? 4 / kSize<E> : 1;
          const auto& entries = parameters[Array::kIndex][tile];
          const int index = row / kPerWord;
          const u32 word = Array::kIsSuper ? entries[0][index] : select(entries, index);
          bits[Array::kIndex] = kPacked ? get_bits<E>(Words<1>{word}, row % kPerWord) : word;
        });
        groups[row] = decode_group<C>(bits);
      }
      Decoder::load_rows(groups, rows);
    }
  }

  // Plain rows' runs in a packed weight's order.
  MMAOPS_DEVICE static Words<kFragmentWords> to_packed_order(const Words<kFragmentWords>& plain) {
    using E = typename Decoder::Stored;
    constexpr int kWordsPerPair = kSize<E> / 2;
    Words<kFragmentWords> packed;
#pragma unroll
    for (int i = 0; i < kFragmentWords; ++i) {
      if constexpr (kWordsPerPair > 0) {
        const int pair = i / kWordsPerPair / Mma::kRows, row = i / kWordsPerPair % Mma::kRows;
        packed[i] = plain[row * kRunWords + pair * kWordsPerPair + i % kWordsPerPair];
      } else if constexpr (Mma::kRows == 1) {
        packed[i] = arch::permute_bytes(plain[i], 0, 0x3120);  // Two pairs of one row, interleaved.
      } else {
        const u32 selector = i % 2 ? 0x7362 : 0x5140;  // One pair of each row.
        packed[i] = arch::permute_bytes(plain[i / 2], plain[kRunWords + i / 2], selector);
      }
    }
    return packed;
  }
};

// Where one tile of a packed weight lies. A tile past the end stands for the last one: its
// accumulators are never stored.
template <class C>
class PackedTile {
  using W = Weights<C>;
  static constexpr int kRows = C::Mma::kTileN;

 public:
  MMAOPS_DEVICE PackedTile(const Params& p, i64 first_row, u32 tile)
      : p_(p), index_(min<u32>(u64(first_row) / kRows + tile, u64(p.n - 1) / kRows)) {}

  MMAOPS_DEVICE static u32 get_k_block_count(const Params& p) {
    return ceil_div<u64>(p.k, W::kPaddedK) * (W::kPaddedK / C::kBlockK);
  }

  MMAOPS_DEVICE const char* get_codes() const {
    return get_address(p_.b.data, get_k_block_count(p_), W::kBlockBytes);
  }

  // The distance in tiles to the one `offset` further on, or to the last.
  MMAOPS_DEVICE u32 clamp_offset(u32 offset) const {
    return min<u32>(offset, u64(p_.n - 1) / kRows - index_);
  }

  // Its [groups][rows] of a parameter array.
  template <class Array>
  MMAOPS_DEVICE const char* get_parameters() const {
    return get_address(Array::get_data(p_), Array::get_group_count(p_),
                       kRows * kSize<typename Array::Type>);
  }

  // Its [rows] of float32.
  MMAOPS_DEVICE const char* get_global_scales() const {
    return get_address(p_.super_scales.data, 1, kRows * 4);
  }

  // Pulls one K block into L2, and ahead of K block 0 the quantization parameters.
  MMAOPS_DEVICE void prefetch(u32 k_block) const {
    constexpr u32 kMaxGroups = 1024;
    if (k_block == 0) {
      for_each_parameter_array<C>([&](auto array) {
        using Array = decltype(array);
        const u32 group_count = min(Array::get_group_count(p_), +kMaxGroups);
        arch::prefetch(get_parameters<Array>(), group_count * kRows * kSize<typename Array::Type>);
      });
    }
    arch::prefetch(get_codes() + u64{k_block} * W::kBlockBytes, W::kBlockBytes);
  }

 private:
  // In a section that has `count` pieces of `bytes` for each tile. The odd tiles of a gated product
  // lie in a second stack of the same format.
  MMAOPS_DEVICE const char* get_address(const char* section, u32 count, int bytes) const {
    if constexpr (C::kGated) section += index_ % 2 * (p_.experts.up.data - p_.b.data);
    return section + u64{index_ >> C::kGated} * count * bytes;
  }

  const Params& p_;
  u32 index_;
};

// The factor that a lane's rows still lack when the main loop ends: the constant units of the
// decoder and the intrinsic, times each row's global scale. Held as loaded, like Weights.
template <class C>
class RowUnits {
  using Mma = typename C::Mma;

 public:
  // For the subgroup's tiles, which start `first_tile` tiles after row `n`.
  MMAOPS_DEVICE void load(const Params& p, i64 n, u32 first_tile, int lane) {
#pragma unroll
    for (int i = 0; i < (C::kHasGlobalScale ? C::kTilesN : 0); ++i) {
      const char* scales = PackedTile<C>(p, n, first_tile + i).get_global_scales();
      global_scales_[i] = arch::load<4 * Mma::kRows>(scales + 4 * Weights<C>::get_row(lane, 0));
    }
  }

  MMAOPS_DEVICE float get_global_scale(int tile, int row) const {
    return C::kHasGlobalScale ? get_float<float>(global_scales_[tile], row) : 1;
  }

  MMAOPS_DEVICE float get(int tile, int row) const {
    return C::Decoder::get_unit() * Mma::kUnit * get_global_scale(tile, row);
  }

 private:
  Words<Mma::kRows> global_scales_[C::kTilesN];
};

// While the previous kernel drains, a GEMM's subgroup pulls its slice's first K blocks into L2.
template <class C>
MMAOPS_DEVICE void prefetch_weights(const Params& p, const TileOffset<C::kBatched>& tile_offset,
                                    int first_tile, int lane) {
  if constexpr (C::kDependent && Weights<C>::kPacked && !C::kIndexed) {
    if (tile_offset.m != 0 || lane != 0) return;
#pragma unroll 1
    for (u32 k_block = arch::workgroup_y(); k_block < p.prefetch_k_blocks; k_block += p.split_k) {
#pragma unroll
      for (int i = 0; i < C::kTilesN; ++i)
        PackedTile<C>(p, tile_offset.n, first_tile + i).prefetch(k_block);
    }
  }
}

// Loads a lane's share of K blocks, for the tiles from row `n` on. All the addressing that can be
// is done once, in the constructor: a load's own is then one instruction.
template <class C>
class WeightReader {
  using W = Weights<C>;
  using Mma = typename C::Mma;
  using Stored = typename C::Decoder::Stored;
  static constexpr int kLines = W::kPacked ? 1 : Mma::kRows;  // A packed lane's rows lie together.

 public:
  MMAOPS_DEVICE WeightReader(const Params& p, const Batch<C::kBatched>& batch, i64 n, int lane)
      : p_(p), lane_(lane), first_k_(Mma::get_k_lane(lane) * kRunLength) {
#pragma unroll
    for (int i = 0; i < C::kTilesN * kLines; ++i) {
      const int tile = i / kLines, row = W::get_row(lane, i % kLines);
      Line& line = lines_[tile][i % kLines];
      const PackedTile<C> packed(p, n, tile);
      const i64 index = min(n + tile * Mma::kTileN + row, p.n - 1);
      if constexpr (W::kPacked) {
        line.stored = packed.get_codes() + lane * kVectorBytes;
      } else {
        line.stored = p.b.data + (batch.offset(p.b) + index * p.b.row) * kSize<Stored>;
      }
      for_each_parameter_array<C>([&](auto array) {
        using Array = decltype(array);
        constexpr int kBytes = kSize<typename Array::Type>;
        line.parameters[Array::kIndex] =
            W::kPacked ? packed.template get_parameters<Array>() + row * kBytes
                       : Array::get_data(p) + index * Array::get_view(p).row * kBytes;
      });
    }
  }

  template <bool kIsMasked>
  MMAOPS_DEVICE void load(W& weights, u32 k_block) const {
#pragma unroll
    for (int tile = 0; tile < C::kTilesN; ++tile) {
      if constexpr (W::kPacked) {
        const char* from = lines_[tile][0].stored + u64{k_block} * W::kBlockBytes;
        weights.load_codes(tile, lane_, [&](auto& words, int offset) {
          if constexpr (sizeof(words) == kVectorBytes) {
            words = arch::load_once(from + offset);
          } else {
            words = arch::load<sizeof(words)>(from + offset);
          }
        });
      } else {
#pragma unroll
        for (int i = 0; i < W::kRuns * kLines; ++i) {
          const i64 k = i64{k_block} * C::kBlockK + first_k_;
          const auto run = load_k_major<Stored, C::kAccessB, kRunLength, kIsMasked>(
              p_, lines_[tile][i % kLines].stored, p_.b.col, k, i / kLines * Mma::kDepth);
          weights.stored[tile].set(i * W::kRunWords, run);
        }
      }
    }
    load_group_parameters(weights, k_block);
  }

  MMAOPS_DEVICE void load_group_parameters(W& weights, u32 k_block) const {
    for_each_parameter_array<C>([&](auto array) {
      using Array = decltype(array);
      constexpr int kBytes = kSize<typename Array::Type>;
      const i64 step = (W::kPacked ? Mma::kTileN : Array::get_view(p_).col) * kBytes;
#pragma unroll
      for (int entry = 0; entry < Array::kEntries; ++entry) {
        const u32 group = Array::get_group(p_, k_block, Array::get_span(entry, lane_));
#pragma unroll
        for (int i = 0; i < C::kTilesN * kLines; ++i) {
          const int tile = i / kLines, row = i % kLines;
          const char* from = lines_[tile][row].parameters[Array::kIndex] + group * step;
          weights.parameters[Array::kIndex][tile][entry].set(
              row, arch::load<Mma::kRows / kLines * kBytes>(from));
        }
      }
    });
  }

 private:
  struct Line {
    const char *stored, *parameters[kParameterCount];
  };

  const Params& p_;
  int lane_, first_k_;
  Line lines_[C::kTilesN][kLines];
};

}  // namespace mmaops::gpu
