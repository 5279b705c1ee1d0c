// The backward pass's workspace. Every chunk takes the room of 64 tokens in it, however few it holds. So short
// sequences run as micro-batches that reuse one workspace.
//
// A packed batch of N sequences has floor(T / 64) + N chunk indices, since the host does not know the lengths. A plain
// batch has B ceil(T / 64). For any K and V, each value head takes the sum of these bytes:
//
//   For each                                       Scalar gate                       Vector gate
//   token of a chunk index, used or not            1024, or 1572 if prepared ahead   2070
//   token of the input                             256                               256, or 512 with grouped heads
//   chunk index, with use_gate_in_kernel           8                                 1024
//   chunk index, in fp16                           2048                              2048
//   split point                                    262144                            262144
//
// Lists and alignment add at most 12 bytes for each chunk index, 24 for each sequence, 72 for each split point and 2
// KB, for all heads together.
#pragma once

#include "engines/hopper/delta_rule/gradients/arguments.cuh"
#include "engines/hopper/delta_rule/setup.cuh"

namespace verglas::hopper::delta_rule {

struct BackwardScratch {
  ParameterSums parameters;
  Segments segments;
  Summaries summaries, d_summaries;
  /// A vector gate's prepared chunks serve both scans.
  void *prepared_chunks, *d_prepared_chunks;
  ChunkState *states, *d_states;
  /// Null in bfloat16.
  ChunkScales *scales = nullptr, *d_scales = nullptr;
  /// The gradient kernel reads a chunk before it writes it. So U shares its memory with `d_q`, and dZ is kept in d_v.
  TensorView u;
  /// With a vector gate and grouped heads: each value head's part of dq and dk.
  TensorView d_q, d_k;

  BackwardScratch(const Setup& setup, WorkspaceAllocator& workspace, DType dtype, const TensorView& cu_seqlens);
};

/// Consecutive sequences.
struct MicroBatch {
  int64_t first;
  Setup setup;

  DeltaRuleBackward::Inputs<TensorView> part_of(DeltaRuleBackward::Inputs<TensorView> in) const;
  DeltaRuleBackward::Outputs<TensorView> part_of(DeltaRuleBackward::Outputs<TensorView> out) const;
};

class MicroBatches {
 public:
  /// Chooses the fewest micro-batches that keep the workspace within its budget. Sequences are split only if that fits
  /// too.
  MicroBatches(const DeltaRule& op, const delta::Sizes& sizes, bool packed, DType dtype, int processors);

  int64_t count() const { return gpu::ceil_div(sizes_.sequences, length_); }
  MicroBatch operator[](int64_t index) const;
  int64_t workspace_bytes() const;
  std::string detail() const;

 private:
  DeltaRule op_;
  delta::Sizes sizes_;
  bool packed_;
  DType dtype_;
  int processors_;
  /// The sequences in each micro-batch but the last.
  int64_t length_;
  bool may_split_ = false;
};

}  // namespace verglas::hopper::delta_rule
