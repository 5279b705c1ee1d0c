// The chunked kernels: what they pass to each other, and their launchers. They compute the WY representation of
// docs/delta_rule.md, with chunks of 32 steps. A step is one update of the state, so GDP has several for each token.
//
// d(j,i] is the product of the decays exp(g) of steps j+1 to i of a chunk. These kernels store E, and so A, negated,
// which lets every MMA add: e = -b * k, T = inverse(I - A) and U = T (Z + Eg S).
//
// A vector gate's decays are applied to the operands. With a scalar gate, q and k reach the tensor cores as they are
// stored, and all factors are applied to the MMAs' results: rounding scaled keys would erase what tells similar keys
// apart.
//
// `prepare` computes what does not depend on the state, for all chunks in parallel. `scan` carries the state or its
// gradient along each sequence. `differentiate` turns the scans' results into gradients, again for all chunks in
// parallel.
#pragma once

#include "device/chunk_numbering.cuh"
#include "device/delta_rule/params.cuh"

namespace verglas::cuda_engine::delta_rule {

using namespace gpu::delta_rule;
using gpu::unrolled;

/// In steps: two blocks.
constexpr int kChunk = 32;

/// The vectors of a prepared chunk that have one float for each step. The first two are inverse norms, and the last two
/// are d(-1,i] and d(i,last] of a scalar gate.
enum PerStep : uint8_t { kQNorm, kKNorm, kRead, kErase, kCarry, kBefore, kAfter, kPerSteps };

/// The layout of one prepared chunk of one head, as byte offsets. It holds Qg = diag(read) Q, Eg = diag(erase) E and Kr
/// = diag(carry) K as their two factors. Block (a,j) of a [kChunk x n] tile is number 2 j + a, and block (a,b) of a
/// triangle is number a + b.
struct PreparedChunk {
  int planes, key_blocks;
  /// Then K is also E.
  bool scalar_gate = false;

  constexpr int block_bytes() const { return 512 * planes; }
  constexpr int tile_bytes() const { return 2 * key_blocks * block_bytes(); }

  constexpr int q() const { return 0; }
  constexpr int e() const { return tile_bytes(); }
  constexpr int p() const { return 2 * tile_bytes(); }
  /// T - I, always in two planes.
  constexpr int t() const { return p() + 3 * block_bytes(); }
  /// d(-1,last], for each channel.
  constexpr int decay() const { return t() + 3 * 1024; }
  constexpr int steps(PerStep which) const { return decay() + 4 * (16 * key_blocks + which * kChunk); }
  constexpr int k() const { return scalar_gate ? e() : steps(kPerSteps); }
  constexpr int bytes() const { return steps(kPerSteps) + (scalar_gate ? 0 : tile_bytes()); }
};

/// The triangles that a scalar gate's gradient needs beyond the prepared chunk, each in two planes: d(j,i], P and A.
enum Pairs : uint8_t { kPairDecays, kPairReads, kPairErases, kPairKinds };
constexpr int kPairBytes = 3 * 1024;

/// An array in the workspace with one item for each chunk of each head.
struct Items {
  char* data = nullptr;
  int64_t item_bytes = 0;

  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ char* operator[](int64_t item) const { return data + item * item_bytes; }
};

/// The numbers of the chunks of `length` steps of all sequences. Some stay unused.
struct ChunkNumbering {
  ChunkNumbering() = default;
  ChunkNumbering(const delta::Sizes& sizes, int64_t steps, bool packed, int64_t length)
      : count(gpu::chunk_count(packed, steps, sizes.sequences, length)), per_batch(gpu::ceil_div(steps, length)) {}

  __device__ int64_t first(const Params& params, int64_t sequence, const Span& span, int64_t length = kChunk) const {
    return gpu::chunk_index(static_cast<bool>(params.cu_seqlens), span.begin, sequence, per_batch, length);
  }

  __device__ int64_t sequence_of(const Params& params, int64_t number, int64_t length = kChunk) const {
    int64_t sequence = params.cu_seqlens ? 0 : static_cast<uint32_t>(number) / static_cast<uint32_t>(per_batch);
    for (int64_t end = params.sizes.sequences; params.cu_seqlens && end - sequence > 1;) {
      const int64_t middle = (sequence + end) / 2;
      (first(params, middle, params.span(middle), length) <= number ? sequence : end) = middle;
    }
    return sequence;
  }

  int64_t count = 0, per_batch = 0;
};

struct Chunks : ChunkNumbering {
  /// The steps of a chunk. Empty if the number is unused.
  __device__ Span find(const Params& params, int64_t number) const {
    const int64_t sequence = sequence_of(params, number);
    const Span span = params.span(sequence);
    const int64_t begin = span.begin + (number - first(params, sequence, span)) * kChunk;
    return {span.batch, begin, begin < span.begin ? begin : min(begin + kChunk, span.end)};
  }

  __device__ int64_t item(int64_t number, int head) const { return head * count + number; }

  PreparedChunk prepared{};
  int value_blocks = 0;
  Items prepared_chunks{}, pairs{};
  /// Tiles [kChunk x V]. U takes the place of Z.
  Items z{}, d_o{}, d_z{};
  /// S' as it enters each chunk and D' as it leaves, V x K.
  Items states{}, d_states{};
  /// For each chunk, its part of the gradients of A_log and dt_bias, in the form that `gpu::sum_parts` takes.
  float* parameter_parts = nullptr;
};

void prepare(const Call& call, const Params& params, const Chunks& chunks);
void differentiate(const Call& call, const Params& params, const Chunks& chunks);

/// The columns of `parameter_parts`.
constexpr int64_t parameter_columns(const delta::Sizes& sizes, bool bias_by_channel) {
  return sizes.v_heads * (1 + (bias_by_channel ? sizes.key_size : 1));
}

}  // namespace verglas::cuda_engine::delta_rule
