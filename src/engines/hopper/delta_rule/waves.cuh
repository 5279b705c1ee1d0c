// The backward pass's workspace. A chunk has a whole slot in it however few tokens it holds, so short sequences go in
// waves, which have the workspace in turn.
#pragma once

#include "engines/hopper/delta_rule/gradients/arguments.cuh"
#include "engines/hopper/delta_rule/setup.cuh"

namespace verglas::hopper::delta_rule {

struct WaveScratch {
  ParameterSums parameters;
  Segments segments;
  Summaries summaries, d_summaries;
  /// A vector gate's records serve both sweeps.
  void *records, *d_records;
  ChunkState *states, *d_states;
  /// Null in bfloat16.
  ChunkScales *scales = nullptr, *d_scales = nullptr;
  /// The gradient kernel reads a chunk before it writes it. So U shares its memory with `d_q`, and dZ is kept in d_v.
  TensorView u;
  /// With a vector gate and grouped heads: each value head's part of dq and dk.
  TensorView d_q, d_k;

  WaveScratch(const Setup& setup, Carver& workspace, DType dtype, const TensorView& cu_seqlens);
};

/// Consecutive sequences.
struct Wave {
  int64_t first;
  Setup setup;

  DeltaRuleBackward::Inputs<TensorView> part_of(DeltaRuleBackward::Inputs<TensorView> in) const;
  DeltaRuleBackward::Outputs<TensorView> part_of(DeltaRuleBackward::Outputs<TensorView> out) const;
};

class Waves {
 public:
  /// As few as keep the workspace within its budget, with cuts if those fit too.
  Waves(const DeltaRule& op, const delta::Sizes& sizes, bool packed, DType dtype, int processors);

  int64_t count() const { return gpu::ceil_div(sizes_.sequences, length_); }
  Wave operator[](int64_t index) const;
  int64_t workspace_bytes() const;
  std::string detail() const;

 private:
  DeltaRule op_;
  delta::Sizes sizes_;
  bool packed_;
  DType dtype_;
  int processors_;
  /// The sequences in each wave but the last.
  int64_t length_;
  bool may_cut_ = false;
};

}  // namespace verglas::hopper::delta_rule
