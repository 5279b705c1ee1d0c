// The chunked form: how sequences are cut, what the kernels hand each other, and their launchers.
//
// With d(j,i] the product of the decays exp(g) of steps j+1 to i of a chunk, and e = -b * k:
//
//   Qg_i = q_i * d(-1,i]      Eg_i = e_i * d(-1,i]      Kr_j = k_j * d(j,last]      Z = w * V
//   P_ij = sum(q_i * k_j * d(j,i]) for j <= i      A_ij = sum(e_i * k_j * d(j,i]) for j < i      T = inverse(I - A)
//
//   forward:   U = T (Z + Eg S)           S <- diag(d(-1,last]) S + Kr' U              O = Qg S + P U
//   backward:  dZ = T' (P' dO + Kr D)     D <- diag(d(-1,last]) D + Qg' dO + Eg' dZ
//
// `prepare` computes the first two lines for all chunks at once, `sweep` runs the last two along each sequence, and
// `differentiate` turns their results into gradients, again for all chunks at once.
#pragma once

#include "engines/cuda/delta_rule/job.cuh"

namespace verglas::cuda_engine::delta_rule {

/// In steps: two blocks.
constexpr int kChunk = 32;

/// The layout of the factors of one chunk of one head. A tile [kChunk x n] is stored column of blocks by column.
struct Record {
  int planes, key_blocks;

  // In blocks. P, and T - I, have the three blocks on and below the diagonal.
  constexpr int qg(int j, int a) const { return 2 * j + a; }
  constexpr int eg(int j, int a) const { return 2 * (key_blocks + j) + a; }
  constexpr int kr(int j, int a) const { return 2 * (2 * key_blocks + j) + a; }
  constexpr int p(int a, int b) const { return 6 * key_blocks + a + b; }
  constexpr int t(int a, int b) const { return p(a, b) + 3; }

  // In bytes: d(-1,last], then the inverse norms of q and k.
  constexpr int block_bytes() const { return 512 * planes; }
  constexpr int decay() const { return (6 * key_blocks + 6) * block_bytes(); }
  constexpr int norms() const { return decay() + 16 * key_blocks * 4; }
  constexpr int bytes() const { return norms() + 2 * kChunk * 4; }
};

/// An array in the workspace with one item for each chunk of each head.
struct Items {
  char* data = nullptr;
  int64_t item_bytes = 0;

  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ char* operator[](int64_t item) const { return data + item * item_bytes; }
};

/// Chunks are numbered without a pass over the lengths: each packed sequence starts one number further on than its
/// offset alone implies, which leaves room for the tail before it. Some numbers stay unused.
struct Chunks {
  __device__ int64_t first(const Job& job, int64_t sequence, const Span& span) const {
    return job.cu_seqlens ? span.begin / kChunk + sequence : sequence * per_batch;
  }

  /// The steps of a chunk. Empty if the number is unused.
  __device__ Span find(const Job& job, int64_t number) const {
    int64_t sequence = job.cu_seqlens ? 0 : static_cast<uint32_t>(number) / static_cast<uint32_t>(per_batch);
    for (int64_t end = job.sizes.sequences; job.cu_seqlens && end - sequence > 1;) {
      const int64_t middle = (sequence + end) / 2;
      (first(job, middle, job.span(middle)) <= number ? sequence : end) = middle;
    }
    const Span span = job.span(sequence);
    const int64_t begin = span.begin + (number - first(job, sequence, span)) * kChunk;
    return {span.batch, begin, begin < span.begin ? begin : min(begin + kChunk, span.end)};
  }

  __device__ int64_t item(int64_t number, int head) const { return head * count + number; }

  int64_t count, per_batch;
  Record record;
  int value_blocks;
  Items records;
  /// Tiles [kChunk x V]. U takes the place of Z.
  Items z, d_o, d_z;
  /// S' as it enters each chunk and D' as it leaves, V x K.
  Items states, d_states;
  /// For each chunk, its part of the gradients of A_log and dt_bias, in the form that `gpu::sum_parts` takes.
  float* parameter_parts = nullptr;
};

/// One pass of a state along every sequence.
struct Sweep {
  /// Runs D from the end instead of S from the start.
  bool backward = false;
  /// Starts from the identity with v = 0, which gives the segment's transition.
  bool transition = false;
  bool writes_output = false;
  /// Keeps the states, and U or dZ, for `differentiate`.
  bool keeps = false;
  Ends ends{};
};

struct Sweeps {
  Sweep each[2];
  int count = 1;
};

/// How the sweeps are spread over the GPU.
struct SweepShape {
  /// The warps of a block that each own 16 columns of the state: all four, or two, for which the others fetch.
  int carriers;
  /// Chunks held in shared memory.
  int stages;
};

SweepShape shape_sweeps(const DeviceInfo& device, const delta::Sizes& sizes, const Record& record, int sweeps);

void prepare(const Call& call, const Job& job, const Chunks& chunks);
void sweep(const Call& call, const Job& job, const Chunks& chunks, const Sweeps& sweeps, SweepShape shape);
void differentiate(const Call& call, const Job& job, const Chunks& chunks);

/// The columns of `parameter_parts`.
constexpr int64_t parameter_columns(const delta::Sizes& sizes, bool bias_by_channel) {
  return sizes.v_heads * (1 + (bias_by_channel ? sizes.key_size : 1));
}

}  // namespace verglas::cuda_engine::delta_rule
