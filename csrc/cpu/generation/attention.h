// Attention of one new token in each sequence, over the filled part of its cache:
//
//   rotate the queries and the key, and append the key and the value     on one thread
//   for each KV head and chunk of positions, and all its query heads:     a task
//     accumulate the softmax and the weighted values, a block at a time
//   merge each head's chunks, in order                                    on one thread
//
// Chunks follow from the number of positions alone, so no result depends on the thread count.
#pragma once

#include "cpu/generation/norm.h"
#include "cpu/tasks.h"

namespace mmaops::cpu {
namespace {

class Attention {
 public:
  explicit Attention(const AttentionArguments& p)
      : p_(p),
        length_(p.position + 1 - p.begin),
        chunk_length_(round_up(ceil_div(length_, kMaxAttentionChunks), kMinChunkLength)),
        chunk_count_(ceil_div(length_, chunk_length_)),
        group_size_(p.head_count / p.kv_head_count),
        vector_count_(ceil_div(p.head_size, kLanes)) {}

  i64 count_tasks() const { return p_.sequence_count * p_.kv_head_count * chunk_count_; }
  i64 count_products() const {
    return 2 * p_.sequence_count * p_.head_count * length_ * p_.head_size;
  }

  void append_token(i64 sequence) const {
    float cos[kMaxHeadSize], sin[kMaxHeadSize], values[kMaxHeadSize];
    if (p_.rotary_size) {
      load_row(get_row(p_.cos, sequence), p_.rotary_size, cos);
      load_row(get_row(p_.sin, sequence), p_.rotary_size, sin);
    }
    const auto load_rotated = [&](const Matrix& from, float* to) {
      load_row(from, p_.head_size, to);
      const int half = p_.rotary_size / 2;
      for (int i = 0; i < half; i += kLanes) {
        const auto get = [&](const float* x) {
          return half - i < kLanes ? load_partial(x + i, 1, half - i) : load_vector(x + i);
        };
        const auto set = [&](float* x, VecF32 y) {
          half - i < kLanes ? store_partial(x + i, 1, half - i, y) : store(x + i, y);
        };
        const VecF32 low = get(to), high = get(to + half);
        set(to, low * get(cos) - high * get(sin));
        set(to + half, high * get(cos + half) + low * get(sin + half));
      }
    };
    for (int head = 0; head < p_.head_count; ++head) {
      load_rotated(get_row(p_.query, sequence, head), get_query(sequence, head));
    }
    for (int head = 0; head < p_.kv_head_count; ++head) {
      load_rotated(get_row(p_.key, sequence, head), values);
      store_block({values, 0}, 1, p_.head_size,
                  get_cache(p_.key_cache, sequence, head, p_.position));
      load_row(get_row(p_.value, sequence, head), p_.head_size, values);
      store_block({values, 0}, 1, p_.head_size,
                  get_cache(p_.value_cache, sequence, head, p_.position));
    }
  }

  void run_task(i64 task) const {
    const i64 chunk = task % chunk_count_, kv_head = task / chunk_count_ % p_.kv_head_count;
    const i64 sequence = task / chunk_count_ / p_.kv_head_count;
    const i64 first_head = kv_head * group_size_, end = min(length_, (chunk + 1) * chunk_length_);
    for (int i = 0; i < group_size_; ++i) {
      const Partial partial = get_partial(sequence, first_head + i, chunk);
      __builtin_memset(partial.values, 0, vector_count_ * sizeof(VecF32));
      *partial.maximum = kLowestScore, *partial.total = 0;
    }
    alignas(kLineBytes) float keys[kBlockLength * kMaxHeadSize];
    alignas(kLineBytes) float values[kBlockLength * kMaxHeadSize];
    const int pass_heads = ceil_div(group_size_, ceil_div(group_size_, kMaxPassHeads));
    for (i64 first = chunk * chunk_length_; first < end; first += kBlockLength) {
      const int count = min<i64>(kBlockLength, end - first);
      const Matrix key_block = get_cache(p_.key_cache, sequence, kv_head, p_.begin + first);
      const Matrix value_block = get_cache(p_.value_cache, sequence, kv_head, p_.begin + first);
      Block block = {
          load_positions(key_block, count, keys), load_positions(value_block, count, values),
          key_block.offset_by(kBlockLength, 0).data, value_block.offset_by(kBlockLength, 0).data};
      for (int i = 0; i < kBlockLength; ++i) block.mask[i] = i < count ? 0 : -__builtin_inff();
      if (p_.mask.data) {
        const Matrix mask = get_row(p_.mask, sequence).offset_by(0, first);
        __builtin_memcpy(block.mask, mask.data, count * sizeof(float));
      }
      for (int head = 0; head < group_size_; head += pass_heads) {
        dispatch_count<kMaxPassHeads>(min(pass_heads, group_size_ - head), [&](auto head_count) {
          run_pass<head_count>(block, sequence, first_head + head, chunk);
        });
      }
    }
  }

  void merge_chunks(i64 sequence, i64 head) const {
    float maximum = kLowestScore, total = 0, factors[kMaxAttentionChunks];
    for (int i = 0; i < chunk_count_; ++i)
      maximum = max(maximum, *get_partial(sequence, head, i).maximum);
    for (int i = 0; i < chunk_count_; ++i) {
      const Partial partial = get_partial(sequence, head, i);
      factors[i] = exp(splat(*partial.maximum - maximum))[0];
      total += factors[i] * *partial.total;
    }
    float out[kMaxHeadSize];
    for (int v = 0; v < vector_count_; ++v) {
      VecF32 sum = {};
      for (int i = 0; i < chunk_count_; ++i) {
        sum = multiply_add(load_vector(get_partial(sequence, head, i).values + v * kLanes),
                           splat(factors[i]), sum);
      }
      store(out + v * kLanes, total == 0 ? sum : sum / total);  // All may be masked.
    }
    store_block({out, 0}, 1, p_.head_size, get_row(p_.out, sequence, head));
  }

 private:
  static constexpr int kBlockLength = 32;  // Its keys and values stay in L1 for every query head.
  static constexpr int kMinChunkLength = 4 * kBlockLength;
  // A register tile is a pass's query heads by 4 keys, or by 4 vectors of the values.
  static constexpr int kMaxPassHeads = min(4, kFloatAccumulators / 4);
  static constexpr float kLowestScore = -__FLT_MAX__;

  // One chunk's sum of exp(score - maximum) times each value, and of that weight alone.
  struct Partial {
    float *values, *maximum, *total;
  };

  struct Block {
    FloatRows keys, values;
    const char *next_keys, *next_values;
    float mask[kBlockLength];
  };

  float* get_query(i64 sequence, i64 head) const {
    return p_.workspace +
           (sequence * p_.head_count + head) * (1 + kMaxAttentionChunks) * p_.workspace_stride;
  }

  Partial get_partial(i64 sequence, i64 head, i64 chunk) const {
    float* values = get_query(sequence, head) + (1 + chunk) * p_.workspace_stride;
    return {values, values + p_.workspace_stride - 1, values + p_.workspace_stride - 2};
  }

  Matrix get_cache(const Rows& cache, i64 sequence, i64 head, i64 position) const {
    Matrix matrix = get_row(cache, sequence, head);
    matrix.row = p_.head_size;
    return matrix.offset_by(position, 0);
  }

  // A whole block of float32 rows in whole vectors: in place if the cache is that, and otherwise
  // in `buffer`, with zeros after `count` rows.
  MMAOPS_INLINE FloatRows load_positions(const Matrix& from, int count, float* buffer) const {
    const FloatRows rows = {buffer, vector_count_ * kLanes};
    if (rows.stride != p_.head_size) {
      load_block(from, count, p_.head_size, rows);
    } else if (from.dtype == DType::kFloat32 && count == kBlockLength) {
      return {reinterpret_cast<float*>(from.data), rows.stride};
    } else {
      load_row(from, count * p_.head_size, buffer);
    }
    __builtin_memset(rows[count], 0, (kBlockLength - count) * rows.stride * sizeof(float));
    return rows;
  }

  template <int kHeads>
  void run_pass(const Block& block, i64 sequence, i64 first_head, i64 chunk) const {
    float scores[kHeads][kBlockLength], factors[kHeads];
    float *queries[kHeads], *sums[kHeads];
    for (int h = 0; h < kHeads; ++h) queries[h] = get_query(sequence, first_head + h);
    compute_scores(queries, block, scores);
    for (int h = 0; h < kHeads; ++h) {
      const Partial partial = get_partial(sequence, first_head + h, chunk);
      factors[h] = update_softmax(scores[h], block.mask, partial);
      sums[h] = partial.values;
    }
    for (int first = 0; first < vector_count_; first += 4) {
      dispatch_count<4>(min(4, vector_count_ - first), [&](auto count) MMAOPS_INLINED {
        accumulate_values<count>(scores, factors, block, first * kLanes, sums);
      });
    }
  }

  // Both loops prefetch the next block a line at a time: a burst would wait for its own misses.
  template <int kHeads>
  MMAOPS_INLINE void compute_scores(float* const (&queries)[kHeads], const Block& block,
                                    float (&scores)[kHeads][kBlockLength]) const {
    const int step_bytes = 4 * kLanes * get_element_bytes(p_.key_cache.dtype);
    const char* next = block.next_keys;
    for (int first = 0; first < kBlockLength; first += 4) {
      VecF32 sums[kHeads][4] = {};
      for (int k = 0; k < vector_count_ * kLanes; k += kLanes, next += step_bytes) {
        prefetch_vectors(next, step_bytes);
        VecF32 x[kHeads];
        MMAOPS_UNROLL for (int h = 0; h < kHeads; ++h) x[h] = load_vector(queries[h] + k);
        MMAOPS_UNROLL for (int i = 0; i < 4; ++i) {
          const VecF32 key = load_vector(block.keys[first + i] + k);
          MMAOPS_UNROLL for (int h = 0; h < kHeads; ++h) {
            sums[h][i] = multiply_add(key, x[h], sums[h][i]);
          }
        }
      }
      MMAOPS_UNROLL for (int h = 0; h < kHeads; ++h) {
        const VecF32 four = sum_four_vectors(sums[h]);
        __builtin_memcpy(scores[h] + first, &four, 4 * sizeof(float));
      }
    }
  }

  // Overwrites `scores` with their weights. Returns the factor that rescales the earlier sums.
  MMAOPS_INLINE float update_softmax(float* scores, const float* mask,
                                     const Partial& partial) const {
    VecF32 logits[kBlockLength / kLanes], maxima = splat(*partial.maximum), totals = {};
    MMAOPS_UNROLL for (int i = 0; i < kBlockLength; i += kLanes) {
      logits[i / kLanes] =
          multiply_add(load_vector(scores + i), splat(p_.scale), load_vector(mask + i));
      maxima = max(maxima, logits[i / kLanes]);
    }
    const float maximum = max_lane(maxima);
    MMAOPS_UNROLL for (int i = 0; i < kBlockLength; i += kLanes) {
      const VecF32 x = logits[i / kLanes] - maximum, weights = x == x ? exp(x) : x;
      store(scores + i, weights);
      totals += weights;
    }
    const float factor =
        maximum == *partial.maximum ? 1 : exp(splat(*partial.maximum - maximum))[0];
    *partial.maximum = maximum, *partial.total = *partial.total * factor + sum_lanes(totals)[0];
    return factor;
  }

  template <int kVectors, int kHeads>
  MMAOPS_INLINE void accumulate_values(const float (&weights)[kHeads][kBlockLength],
                                       const float* factors, const Block& block, int column,
                                       float* const* totals) const {
    const int element_bytes = get_element_bytes(p_.value_cache.dtype);
    const int step_bytes = kVectors * kLanes * element_bytes;
    const char* next = block.next_values + column * kBlockLength * element_bytes;
    VecF32 sums[kHeads][kVectors];
    MMAOPS_UNROLL for (int i = 0; i < kHeads * kVectors; ++i) {
      const int h = i / kVectors, v = i % kVectors;
      sums[h][v] = load_vector(totals[h] + column + v * kLanes) * factors[h];
    }
    for (int i = 0; i < kBlockLength; ++i, next += step_bytes) {
      prefetch_vectors(next, step_bytes);
      MMAOPS_UNROLL for (int v = 0; v < kVectors; ++v) {
        const VecF32 value = load_vector(block.values[i] + column + v * kLanes);
        MMAOPS_UNROLL for (int h = 0; h < kHeads; ++h) {
          sums[h][v] = multiply_add(value, splat(weights[h][i]), sums[h][v]);
        }
      }
    }
    MMAOPS_UNROLL for (int i = 0; i < kHeads * kVectors; ++i) {
      store(totals[i / kVectors] + column + i % kVectors * kLanes,
            sums[i / kVectors][i % kVectors]);
    }
  }

  // Up to 4 vectors of float32.
  static MMAOPS_INLINE void prefetch_vectors(const char* address, int byte_count) {
    MMAOPS_UNROLL for (int byte = 0; byte < 4 * int(sizeof(VecF32)); byte += kLineBytes) {
      if (byte < byte_count) prefetch<2>(address, byte);
    }
  }

  const AttentionArguments& p_;
  const i64 length_, chunk_length_;
  const int chunk_count_, group_size_, vector_count_;
};

const char* attend(const AttentionArguments& p, const Geometry& geometry, const Span*) {
  constexpr int kProductsPerThread = 50'000;
  if (p.begin < 0 || p.begin > p.position || p.position >= p.capacity) {
    return "begin and position must be in order, and within the capacity of the cache";
  }
  if (p.mask.data && p.position - p.begin >= p.mask_length)
    return "mask must cover every position from begin";
  const Attention attention(p);
  for (i64 sequence = 0; sequence < p.sequence_count; ++sequence) attention.append_token(sequence);

  const int thread_count =
      clamp<i64>(attention.count_products() / kProductsPerThread, 1, geometry.threads);
  struct Job {
    const Attention& attention;
    mutable TaskQueue queue;
  } job{attention, TaskQueue(attention.count_tasks(), thread_count)};
  const auto work = [](const void* context, int thread) {
    const Job& job = *static_cast<const Job*>(context);
    job.queue.run_tasks(thread, [&](i64 task) { job.attention.run_task(task); });
  };
  thread_count == 1 ? work(&job, 0) : run_threads(thread_count, work, &job);

  for (i64 i = 0; i < p.sequence_count * p.head_count; ++i)
    attention.merge_chunks(i / p.head_count, i % p.head_count);
  return nullptr;
}

}  // namespace
}  // namespace mmaops::cpu
