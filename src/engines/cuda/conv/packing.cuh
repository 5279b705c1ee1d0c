// Where the sequences of a convolution lie.
#pragma once

#include "engines/cuda/conv/operands.cuh"
#include "host/workspace_allocator.h"

namespace verglas::cuda_engine::convolution {

/// The sequence that a state enters, and the one that it leaves. They differ only under `seq_idx`.
struct Ends {
  gpu::Sequence head, tail;

  __device__ bool same() const { return head.begin == tail.begin; }
};

/// The workspace that describes packed sequences. What a problem does not need is null.
struct Tables {
  /// [B,T], for `Reach`.
  int16_t* reach = nullptr;
  /// [B], under `seq_idx`.
  Ends* ends = nullptr;
};

struct Packing {
  Sizes sizes;
  Tensor<1> cu_seqlens;
  Tensor<2> seq_idx;
  gpu::Slots slots;
  Tables tables;

  __device__ gpu::Sequence sequence(int64_t n) const { return gpu::sequence_at(cu_seqlens, n, sizes.tokens); }
  __device__ Ends ends(int64_t n) const {
    return tables.ends != nullptr ? tables.ends[n] : Ends{sequence(n), sequence(n)};
  }

  /// A decode kernel has a task for each sequence, and with `cu_seqlens` two for the tokens before and after them all.
  __host__ __device__ int64_t decode_tasks() const { return sizes.states + (cu_seqlens ? 2 : 0); }
  __device__ gpu::Sequence tokens_of(int64_t task) const {
    if (task < sizes.states) return sequence(task);
    if (task == sizes.states) return {0, 0, sequence(0).begin};
    return {0, sequence(sizes.states - 1).end, sizes.tokens};
  }
};

/// Launches the kernels that fill the tables. With `skip_heads`, the first W-1 tokens after a state are left out.
Reach prepare_reach(const Call& call, const Packing& packing, bool skip_heads);

}  // namespace verglas::cuda_engine::convolution
