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
// A vector gate's decays go onto the operands. With a scalar gate q and k reach the tensor cores as they are stored,
// and all factors go onto the products: rounding scaled keys would erase what tells similar ones apart.
//
// `prepare` computes the first two lines for all chunks at once, `sweep` runs the last two along each sequence, and
// `differentiate` turns their results into gradients, again for all chunks at once.
#pragma once

#include "engines/cuda/delta_rule/job.cuh"

namespace verglas::cuda_engine::delta_rule {

/// In steps: two blocks.
constexpr int kChunk = 32;

/// What a record has one float of for each step. The first two are inverse norms, and the last two d(-1,i] and
/// d(i,last] of a scalar gate.
enum PerStep : uint8_t { kQNorm, kKNorm, kRead, kErase, kCarry, kBefore, kAfter, kPerSteps };

/// The layout of the factors of one chunk of one head, in bytes: Qg = diag(read) Q, Eg = diag(erase) E, Kr =
/// diag(carry) K. Block (a,j) of a tile [kChunk x n] is number 2 j + a, and block (a,b) of a triangle is number a + b.
struct Record {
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

/// The triangles that a scalar gate's gradient needs beyond the record, each in two planes: d(j,i], P and A.
enum Pairs : uint8_t { kPairDecays, kPairReads, kPairErases, kPairKinds };
constexpr int kPairBytes = 3 * 1024;

/// An array in the workspace with one item for each chunk of each head.
struct Items {
  char* data = nullptr;
  int64_t item_bytes = 0;

  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ char* operator[](int64_t item) const { return data + item * item_bytes; }
};

/// Numbers the runs of `length` steps that each sequence falls into, without a pass over the lengths: a packed sequence
/// starts one number further on than its offset alone implies, which leaves room for the tail before it. Some numbers
/// stay unused.
struct Runs {
  Runs() = default;
  Runs(const delta::Sizes& sizes, int64_t steps, bool packed, int64_t length)
      : per_batch(gpu::ceil_div(steps, length)) {
    count = packed && sizes.sequences > 0 ? steps / length + sizes.sequences : sizes.sequences * per_batch;
  }

  __device__ int64_t first(const Job& job, int64_t sequence, const Span& span, int64_t length = kChunk) const {
    return job.cu_seqlens ? span.begin / length + sequence : sequence * per_batch;
  }

  __device__ int64_t sequence_of(const Job& job, int64_t number, int64_t length = kChunk) const {
    int64_t sequence = job.cu_seqlens ? 0 : static_cast<uint32_t>(number) / static_cast<uint32_t>(per_batch);
    for (int64_t end = job.sizes.sequences; job.cu_seqlens && end - sequence > 1;) {
      const int64_t middle = (sequence + end) / 2;
      (first(job, middle, job.span(middle), length) <= number ? sequence : end) = middle;
    }
    return sequence;
  }

  int64_t count = 0, per_batch = 0;
};

struct Chunks : Runs {
  /// The steps of a chunk. Empty if the number is unused.
  __device__ Span find(const Job& job, int64_t number) const {
    const int64_t sequence = sequence_of(job, number);
    const Span span = job.span(sequence);
    const int64_t begin = span.begin + (number - first(job, sequence, span)) * kChunk;
    return {span.batch, begin, begin < span.begin ? begin : min(begin + kChunk, span.end)};
  }

  __device__ int64_t item(int64_t number, int head) const { return head * count + number; }

  Record record{};
  int value_blocks = 0;
  Items records{}, pairs{};
  /// Tiles [kChunk x V]. U takes the place of Z.
  Items z{}, d_o{}, d_z{};
  /// S' as it enters each chunk and D' as it leaves, V x K.
  Items states{}, d_states{};
  /// For each chunk, its part of the gradients of A_log and dt_bias, in the form that `gpu::sum_parts` takes.
  float* parameter_parts = nullptr;
};

void prepare(const Call& call, const Job& job, const Chunks& chunks);
void differentiate(const Call& call, const Job& job, const Chunks& chunks);

/// The columns of `parameter_parts`.
constexpr int64_t parameter_columns(const delta::Sizes& sizes, bool bias_by_channel) {
  return sizes.v_heads * (1 + (bias_by_channel ? sizes.key_size : 1));
}

}  // namespace verglas::cuda_engine::delta_rule
