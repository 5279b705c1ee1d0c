// What the chunked kernels of both GPU engines exchange through the workspace.
//
// A sequence is divided into spans of 128 tokens, and a span into two chunks of 64. The scans go chunk by chunk. The
// gradients of B, C and the steps are computed span by span, from the state before the span and the gradient of the
// state after it.
#pragma once

#include "device/mamba2/steps.cuh"

namespace verglas::gpu::mamba2 {

struct alignas(32) Span {
  /// Negative for an index that no kernel works on: an unused one, padding, or a sequence that goes token by token.
  int sequence;
  int batch, begin;
  /// It is 0 only in an empty sequence.
  int16_t size;
  /// A bit for each chunk that a checkpoint follows.
  int16_t checkpointed;
  /// The indices of its sequence's first and last spans.
  int first, last;
  /// Its sequence's slot, and the index of its first checkpoint.
  int slot, checkpoint;

  __device__ bool has_tokens() const { return sequence >= 0 && size > 0; }
  __device__ int chunk_size(int chunk) const { return min(max(size - chunk * kTile, 0), kTile); }

  /// The checkpoint that follows one of its chunks, or -1.
  __device__ int checkpoint_after(int chunk) const {
    return (checkpointed >> chunk & 1) != 0 ? checkpoint + (checkpointed & chunk) : -1;
  }
};

/// Of one chunk of one head. Past the chunk's end a step is 0.
struct alignas(16) Gates {
  /// G, the inclusive prefix sum of the log decays within the chunk, to base 2.
  float log2_decays[kTile];
  /// d.
  float steps[kTile];

  /// Gc.
  __device__ float total() const { return log2_decays[kTile - 1]; }
};

struct Prepared {
  Extents sizes;
  Tensor<1> cu_seqlens;
  Span* spans;
  /// [span, head, chunk].
  Gates* gates;

  __device__ Gates* gates_of(int span, int head) const { return gates + (int64_t{span} * sizes.heads + head) * 2; }

  /// Sequence n's first span index, and its tokens.
  struct Placed : Sequence {
    int first;
    __device__ int spans() const { return max(ceil_div(static_cast<int>(end - begin), kSpan), 1); }
  };
  __device__ Placed sequence(int n) const {
    const Sequence tokens = sequence_at(cu_seqlens, n, sizes.tokens);
    return {tokens, cu_seqlens ? static_cast<int>(tokens.begin) / kSpan + n : n * sizes.spans_per_row};
  }

  /// The offset in saved states of a tile. `slice` counts those of all heads.
  __device__ int64_t saved_tile(int span, int slice, int column_tile) const {
    return ((int64_t{span} * sizes.heads * sizes.row_tiles + slice) * sizes.column_tiles + column_tile) * kTile * kTile;
  }
};

/// The gradients of C and of B mirror each other. Side C multiplies dY by the state before the span, and takes the
/// lower triangle of the token pairs. Side B multiplies X by the state's gradient after it, and takes their transpose.
enum Side : uint8_t { kSideC, kSideB };

/// One side's terms of the gradients of a span's steps, from one slice and some of the state's columns. In the names of
/// docs/mamba2.md, with e and f taken over the whole span:
struct alignas(16) StepTerms {
  /// C: rowsum F within the token's chunk, plus rowsum(C * R). B: colsum F within the token's chunk, without its factor
  /// d.
  float pairs[kSpan];
  /// C: the diagonal of W * (dY X'). B: rowsum(X * V).
  float singles[kSpan];
  /// As `pairs`, for the pairs with a token in each chunk. C has those of the second chunk, and B those of the first.
  float across[kTile];
  /// C: the terms of sum(X * dY), by 16 tokens.
  float skip[kSpan / 16];
  /// The terms of sum(S * E), of which each side has half.
  float overlap[3];
};

/// [span, slice, column part, side].
struct AllStepTerms {
  StepTerms* terms;
  int column_parts;

  __device__ StepTerms* at(const Extents& sizes, int span, int slice, int part = 0) const {
    return terms + ((int64_t{span} * sizes.heads * sizes.row_tiles + slice) * column_parts + part) * 2;
  }
};

}  // namespace verglas::gpu::mamba2
