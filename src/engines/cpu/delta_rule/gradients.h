// The gradients of one chunk, in the terms of chunk.h. With D the gradient of the state that leaves the chunk:
//
//   dZ = inverse(I + A)' (P' dO + Kr D)      D <- diag(d(-1,last]) D + Qg' dO - Eg' dZ
//   dQg = dO S'      dEg = -dZ S'      dKr = U D'      dP = dO U'      dA = -dZ U'
#pragma once

#include "engines/cpu/delta_rule/chunk.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {

class Gradients {
 public:
  Gradients(WorkspaceAllocator& allocator, const delta::Sizes& sizes);

  /// Reads dO, and computes dZ from D.
  void solve(const Head& head, const Chunk& chunk, const TensorView& d_o, Matrix d_state) const;
  /// After `solve` here and in the chunk: the gradients of the chunk's q, k, e and log decays.
  void differentiate(const Chunk& chunk, Matrix state, Matrix d_state) const;
  /// After `solve`, moves D to the start of the chunk.
  void retreat(const Chunk& chunk, Matrix d_state) const;

  Matrix minus_dz(const Chunk& chunk) const { return do_dz_.from(chunk.rows); }

  /// dk leaves out the part that comes through e.
  Matrix dq, dk, de, dg;

 private:
  void multiply_by_states(const Chunk& chunk, Matrix state, Matrix d_state) const;
  void undo_decays(const Chunk& chunk, int64_t channel) const;

  /// dO above -dZ.
  Matrix do_dz_;
  /// Products with a state are taken transposed, so that vectors run along the steps and the state is read as stored.
  Matrix factor_, product_;
  /// dP' beside dA'.
  Matrix d_scores_;
  /// The sum over V of S * D.
  float* overlap_;
};

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
