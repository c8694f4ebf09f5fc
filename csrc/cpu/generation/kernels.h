// The kernels between a decode step's products. Like cpu/kernels.cpp, generation/kernels.cpp is
// compiled once for each instruction set. runtime/cpu/generation.py mirrors the argument structs.
#pragma once

#include "common/host_kernel.h"

namespace mmaops::cpu {

// A matrix with contiguous rows: a row for each sequence, or for one head of each.
struct Rows {
  char* data;     // Null if the operand is absent.
  i64 row, head;  // Strides, in elements.
  DType dtype;
};

// out = x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset), along each row.
struct NormArguments {
  Rows x, weight, out;
  i64 row_count, column_count;
  float epsilon, weight_offset;
};

constexpr int kMaxHeadSize = 256;
constexpr int kMaxAttentionChunks = 64;  // Of one head's positions. Each is a task.

// Grouped-query attention of one new token in each sequence. The rotary embedding turns element i
// of the query and the key with element i + rotary_size / 2. The key and the value are then written
// at `position` of the caches, and positions from `begin` to there are attended to.
struct AttentionArguments {
  Rows query, key, value, cos, sin, out;
  Rows key_cache, value_cache;  // [sequence][head][capacity][head_size]
  Rows mask;                    // float32 [sequence][position - begin], added to the scores.
  float* workspace;             // [sequence][head][1 + kMaxAttentionChunks][workspace_stride]
  i64 workspace_stride;         // head_size in whole cache lines, and one more line.
  i64 begin, position, capacity, mask_length;
  i64 sequence_count, head_count, kv_head_count, head_size, rotary_size;
  float scale;
};

struct GenerationKernels {
  HostKernelOf<NormArguments> normalize;
  HostKernelOf<AttentionArguments> attend;
};

// Only those of the machine's architecture are linked.
namespace generation {
extern const GenerationKernels portable, avx2, avx512, zen4, neon;
}

}  // namespace mmaops::cpu
