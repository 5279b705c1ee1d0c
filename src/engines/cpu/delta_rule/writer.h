// Takes a chunk's gradients back through the activations, and writes them to the op's outputs.
#pragma once

#include "engines/cpu/delta_rule/gradients.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {

/// Serves the value heads of one key head of one sequence, which must come in order.
class Writer {
 public:
  using Outputs = DeltaRuleBackward::Outputs<TensorView>;

  Writer(WorkspaceAllocator& allocator, const DeltaRule& op, const delta::Sizes& sizes);

  /// Adds the gradients of A_log and dt_bias to rows 0 and 1 of `parameters`, by channel.
  void write(const Head& head, const Chunk& chunk, const Gradients& gradients, const Outputs& out, Matrix parameters);

 private:
  void write_query(const Head& head, const Chunk& chunk, const Gradients& gradients, int row, const Outputs& out);
  void write_update(const Head& head, const Chunk& chunk, const Gradients& gradients, int row, const Outputs& out);
  void write_gate(const Head& head, int64_t token, float* dg, const Outputs& out, Matrix parameters);
  void write_key(const Head& head, float* gradient, Matrix sums, int group, const TensorView& x, const TensorView& dx,
                 int64_t row, int64_t x_head);

  /// The sums over the value heads so far, for every token.
  Matrix q_sums_, k_sums_;
  /// `first_` holds a row along K or V, and `second_` one along K.
  alignas(Vec) float first_[DeltaRule::kMaxValueSize], second_[DeltaRule::kMaxHeadSize];
};

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
