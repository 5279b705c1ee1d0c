// Which part of the work a block of the tiled decode kernel has.
#pragma once

#include "device/delta_rule/decode/arguments.cuh"

namespace verglas::gpu::delta_rule::decode {

/// Where a thread works.
struct Place {
  Place() = default;
  __device__ explicit Place(const Shape& s, uint32_t tile = blockIdx.x) : thread(static_cast<int>(threadIdx.x)) {
    const uint32_t state = tile / s.tiling.slices;
    sequence = state / s.heads, head = state - sequence * s.heads;
    q_head = static_cast<uint32_t>(head) / s.q_group, k_head = static_cast<uint32_t>(head) / s.k_group;
    first_column = (tile - state * s.tiling.slices) * s.tiling.columns;
    columns = min(s.tiling.columns, s.values - first_column);
  }

  __device__ bool has_value() const { return thread < columns; }
  __device__ bool warp_has_keys() const { return thread < kMostKeys; }
  __device__ bool warp_has_values() const { return thread / 32 * 32 < columns; }
  /// The thread's value among all the head's. Threads past the last repeat it, so that their loads need no condition.
  __device__ int column() const { return first_column + min(thread, columns - 1); }
  /// Likewise.
  __device__ int key(const Shape& s) const { return min(thread, s.keys - 1); }

  int sequence, head, q_head, k_head;
  /// The block's values.
  int first_column, columns;
  /// Among those that read a token.
  int thread;
};

/// What a block finds in the index operands.
struct Task {
  int batch, begin, end;
  /// Negative for padding.
  int slot;
  /// Whether it starts from that slot's state.
  bool resumes;

  __device__ bool has_work() const { return slot >= 0 && begin < end; }
  bool operator==(const Task&) const = default;
};

/// With packing, two tasks follow the sequences: the tokens before the first offset, and those after the last.
/// `column` is that of `state_indices`.
template <Via V>
__device__ Task find_task(const Arguments& a, int n, int column = 0) {
  const auto token = [&](int2 offset) { return min(max(a.cu_seqlens.value(offset), 0), a.tokens); };
  if (n >= a.sequences) {
    const bool before = n == a.sequences;
    const int edge = token(a.cu_seqlens.fetch<V>(before ? 0 : a.sequences, 0, 0));
    return {.begin = before ? 0 : edge, .end = before ? edge : a.tokens, .slot = -1};
  }
  const int2 begin = a.cu_seqlens.fetch<V>(n, 0, 0), end = a.cu_seqlens.fetch<V>(n + 1, 0, a.tokens);
  const int2 index = a.state_indices.fetch<V>(n, column, n);
  const bool resumes = a.has_initial_state.flag<V>(n);
  const int slot = a.slot(index);
  return {a.cu_seqlens ? 0 : n, token(begin), token(end), slot, resumes && slot >= 0};
}

}  // namespace verglas::gpu::delta_rule::decode
