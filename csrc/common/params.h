// The argument struct of every matmul kernel, CPU or GPU. Python fills it once per cache key, and
// the launcher relocates its pointers on each call. No includes: NVRTC and hipRTC compile this too.
#pragma once

namespace mmaops {

using i64 = long long;

enum class DType : int {
  kNone,
  kFloat16,
  kBFloat16,
  kFloat32,
  kUInt8,
  kInt8,
  kInt32,
  kInt64,
  kFloat8E4M3,
  kFloat8E8M0,
  kLowNibble,  // One half of each byte, unsigned.
  kHighNibble
};
enum class Activation : int { kNone, kRelu, kGelu, kGeluTanh, kSilu };

// The operand indices of the raw ops. Only the last two are written. For experts, kA is x, and kB
// and kBias are the up projection's.
enum class Slot : int {
  kA,
  kB,
  kBias,
  kScale,
  kResidual,
  kScales,
  kZeros,
  kIds,
  kRoutingWeights,
  kGate,
  kGateBias,
  kDown,
  kDownBias,
  kOut,
  kWorkspace,
  kNone
};
constexpr int kSlotCount = static_cast<int>(Slot::kNone);

// Batch loops left after merging. A call with more repeats its launch over the shortest ones.
constexpr int kMaxBatchLoops = 6;

// The k that shares a float16 super-scale: a block of GGUF's K-quants.
constexpr int kSuperGroupSize = 256;

// Memory within one slot. In a launch record `data` is a byte offset; a kernel sees the address.
// An absent operand has dtype kNone and a null address.
struct Buffer {
  char* data = nullptr;
  Slot slot = Slot::kNone;
  DType dtype = DType::kNone;
};

// A batch of matrices. Strides count elements, and are 0 along an axis that is broadcast.
struct View : Buffer {
  i64 row = 0;
  i64 col = 0;
  i64 batch[kMaxBatchLoops] = {};
};

// Consecutive rows that one expert multiplies.
struct alignas(16) RowTile {
  int expert, first_row, row_count;
};

// The rest of the arguments of the kernels of `indexed_linear` and `moe`. A *pair* is a token and
// one of its `top` choices, numbered token * top + choice. Intermediate results have a *row* for
// each pair: its own number, or its position when the pairs are sorted by expert.
struct Experts {
  View ids, routing_weights;  // [tokens, top]. A pair whose id is out of range has no row.
  int token_count = 0, top = 0, expert_count = 0;
  i64 expert_bytes =
      0;  // From one expert's packed weight to the next. Params::bias is [experts, n].

  // If sorted: each pair's row as int32, and RowTiles of up to tile_rows, some of them empty.
  Buffer rows, tiles;
  int tile_count = 0, tile_rows = 0;
  bool a_has_rows = false;  // Otherwise `a` is x, with the strides `row` and `batch[0]` of a pair.

  // A gated product's b is the gate, and `up` is a second stack of the same format. Its result is
  // activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), where SiLU's sigmoid
  // takes alpha times its argument.
  View up, up_bias;
  float limit = 0, alpha = 0, up_offset = 0;
  i64 gated_n = 0;  // Set by a GPU kernel, whose own n counts the columns of both stacks.

  unsigned long long cpu_kernel = 0;  // The HostKernel that multiplies one RowTile,
  int cpu_kernel_tile_n = 0;          // and its own tile_n.
};

// out = activation((a @ b^T) * scale + bias) + residual
struct Params {
  i64 m = 0, n = 0, k = 0;

  View a;  // [m, k]
  View b;  // [n, k]. For a packed weight only `data` and `dtype` are set, to its tiles'.

  // A quantized b represents (b - zeros) * scales. Absent zeros are 2^(bits - 1) for a packed
  // weight and 0 for plain codes. Packed, both are [n tiles, groups, tile n]; plain, [n, groups].
  View scales, zeros;
  bool has_offsets = false;  // `zeros` holds offsets, and b represents b * scales + offsets.
  // A packed weight's second level, [n tiles, super_groups, tile n], which multiplies the first.
  // It is float16 for each kSuperGroupSize of k, or float32 once per row: the global scale.
  Buffer super_scales, super_offsets;
  Buffer order;  // Act-order: stored column j of b multiplies column order[j] of a. Untrusted.
  int bits = 0;  // Of a code, or 0 when b is dense.
  i64 group_size = 0, groups = 0;  // Per channel: one group, of k rounded up to whole tiles.
  i64 super_groups = 0;

  View out, scale, bias, residual;  // [m, n]
  Activation activation = Activation::kNone;

  int batch_loops = 0;
  i64 batch[kMaxBatchLoops] = {};  // Extents, outermost first.

  Buffer workspace;
  int split_k = 1;  // Slices of k across workgroups.

  int tile_m = 0, tile_n = 0, tile_k = 0;  // For CPU kernels: one task's share of the problem.

  // Precomputed for GPU kernels, where integer division is slow.
  unsigned group_multiplier = 0, group_shift = 0;  // Divide by the spans in a group.
  unsigned prefetch_k_blocks = 0;  // K blocks of each weight tile to prefetch into L2.

  // If set, `out` is a float32 intermediate, which needs only the accuracy of this dtype.
  DType tolerance_dtype = DType::kNone;
  Experts experts;
};

}  // namespace mmaops
