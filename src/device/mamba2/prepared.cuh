// What the chunked kernels of both GPU engines exchange through the workspace.
//
// A sequence is divided into spans of 128 tokens, and a span into two chunks of 64. The scans go chunk by chunk. The
// gradients of B, C and the steps are computed span by span, from the state before the span and the gradient of the
// state after it.
#pragma once

#include "device/mamba2/runs.cuh"

namespace verglas::gpu::mamba2 {

struct alignas(32) Span {
  /// Negative for an index that no kernel works on: an unused one, padding, or a sequence that goes token by token.
  int sequence;
  int batch, begin;
  /// It is 0 only in an empty sequence.
  int16_t size;
  /// A bit for each chunk that a checkpoint follows.
  uint8_t checkpointed;
  /// Whether any bit of its `Resets` is set.
  bool has_resets;
  /// The indices of its sequence's first and last spans.
  int first, last;
  /// Its sequence's slot, and the index of its first checkpoint.
  int slot, checkpoint;

  __device__ bool has_tokens() const { return sequence >= 0 && size > 0; }
  __device__ Run tokens() const { return {0, size}; }
  __device__ int chunk_size(int chunk) const { return min(max(size - chunk * kTile, 0), kTile); }

  /// The checkpoint that follows one of its chunks, or -1.
  __device__ int checkpoint_after(int chunk) const {
    return (checkpointed >> chunk & 1) != 0 ? checkpoint + (checkpointed & chunk) : -1;
  }
};

struct Gates;

/// The gates of two consecutive tokens of a chunk.
struct GatePair {
  float2 log2_decays, steps;

  /// The lane's pair, as it is stored, of a run within one chunk. It is zero past the run's end.
  __device__ static GatePair load(const Gates* of_span, Run run);
  /// Turns a warp's log decays into their prefix sums.
  __device__ void sum_log_decays() {
    const float sum = log2_decays.x + log2_decays.y, before = sum_of_other_lanes<32>(sum);
    log2_decays = {before + log2_decays.x, before + sum};
  }

  /// e, and f d.
  __device__ float2 from_start() const { return {fast_exp2(log2_decays.x), fast_exp2(log2_decays.y)}; }
  __device__ float2 to_end(float total) const {
    return {fast_exp2(total - log2_decays.x) * steps.x, fast_exp2(total - log2_decays.y) * steps.y};
  }
};

/// Of one chunk of one head. Past the chunk's end a step is 0.
struct alignas(16) Gates {
  /// G, the inclusive prefix sum of the log decays within the chunk, to base 2. A span that has resets keeps the log
  /// decays themselves, for `gather`.
  float log2_decays[kTile];
  /// d.
  float steps[kTile];

  /// Gc.
  __device__ float total() const { return log2_decays[kTile - 1]; }

  /// Tokens 2 i and 2 i + 1.
  __device__ GatePair pair(int i) const {
    return {reinterpret_cast<const float2*>(log2_decays)[i], reinterpret_cast<const float2*>(steps)[i]};
  }
  __device__ GatePair lane_pair() const { return pair(threadIdx.x % 32); }

  /// A warp sets these to the gates of a run within one chunk of a span that has resets.
  __device__ void gather(const Gates* of_span, Run run) {
    GatePair own = GatePair::load(of_span, run);
    own.sum_log_decays();
    reinterpret_cast<float2*>(log2_decays)[threadIdx.x % 32] = own.log2_decays;
    reinterpret_cast<float2*>(steps)[threadIdx.x % 32] = own.steps;
  }
};

__device__ inline GatePair GatePair::load(const Gates* of_span, Run run) {
  float logs[2] = {}, sizes[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const unsigned token = run.begin + threadIdx.x % 32 * 2 + i;
    const Gates& gates = of_span[token / kTile];
    if (token < run.end) logs[i] = gates.log2_decays[token % kTile], sizes[i] = gates.steps[token % kTile];
  }
  return {{logs[0], logs[1]}, {sizes[0], sizes[1]}};
}

struct Prepared {
  Extents sizes;
  Tensor<1> cu_seqlens;
  Span* spans;
  /// [span, head, chunk].
  Gates* gates;
  /// By span, with `seq_idx`.
  Resets* resets = nullptr;
  /// In a mixed batch, the index of each sequence's first span, and then the number of spans. Only prompts have any.
  /// Without it, spans are numbered as device/chunk_numbering.cuh says.
  int* first_spans = nullptr;

  __device__ Gates* gates_of(int span, int head) const { return gates + (int64_t{span} * sizes.heads + head) * 2; }
  __device__ Runs runs_of(int span, bool has_resets) const { return Runs(has_resets ? resets + span : nullptr); }

  /// The indices from this one on are unwritten.
  __device__ int span_count() const { return first_spans != nullptr ? first_spans[sizes.sequences] : sizes.spans; }
  /// For the grid of a kernel whose blocks loop over spans.
  int likely_spans() const {
    constexpr int kLikelyPrompts = 8;
    return first_spans != nullptr ? std::min(sizes.full_spans() + kLikelyPrompts, sizes.spans) : sizes.spans;
  }

  /// Sequence n's tokens, its first span's index, and how many spans it has.
  struct Placed : Sequence {
    int first, spans;
  };
  __device__ Placed sequence(int n) const {
    const Sequence tokens = sequence_at(cu_seqlens, n, sizes.tokens);
    if (first_spans != nullptr) return {tokens, first_spans[n], first_spans[n + 1] - first_spans[n]};
    return {tokens, cu_seqlens ? static_cast<int>(tokens.begin) / kSpan + n : n * sizes.spans_per_row,
            max(ceil_div(static_cast<int>(tokens.end - tokens.begin), kSpan), 1)};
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
/// docs/mamba2.md, with e and f taken over the whole span. Those of tokens past its end are unwritten.
struct alignas(16) StepTerms {
  /// C: rowsum F within the token's chunk, plus rowsum(C * R). B: colsum F within the token's chunk, without its factor
  /// d.
  float pairs[kSpan];
  /// C: the diagonal of W * (dY X'). B: rowsum(X * V).
  float singles[kSpan];
  /// As `pairs`, for the pairs with a token in each chunk. C has those of the second chunk, and B those of the first.
  float across[kTile];
  /// B: the terms of sum(X * dY), by 16 tokens.
  float skip[kSpan / 16];
  /// The terms of sum(S * E), of which each side has half. They do not count in a span that has resets.
  float overlap[3];

  /// One thread does this for each run in turn.
  __device__ void add_skip(int index, bool is_first_run, float term) {
    if (is_first_run) skip[index] = term;
    if (!is_first_run) atomicAdd(&skip[index], term);
  }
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
