// GDP is GDN over the n updates of each token, where the first has the token's gate, the last has its query and its
// output, and the others neither decay nor read. The kernels take it in that form.
#pragma once

#include "host/workspace_allocator.h"
#include "verglas/engine.h"
#include "verglas/ops/delta_rule.h"

namespace verglas::hopper::delta_rule {

/// Replaces views that have a row for each token by views of the workspace that have one for each update. With one
/// update for each token, it does nothing.
class Updates {
 public:
  enum class Row : uint8_t { first, last };
  /// What an input has at a token's other updates. With `any`, they are not written.
  enum class Filler : uint8_t { any, zero, minus_infinity };

  Updates(const DeltaRule& op, WorkspaceAllocator& workspace) : op_(op), workspace_(workspace) {}

  template <class Inputs>
  void replace_q_and_g(Inputs& in, Filler q_filler) {
    replace_input(in.q, Row::last, q_filler);
    replace_input(in.g, Row::first, op_.use_gate_in_kernel ? Filler::minus_infinity : Filler::zero);
  }
  void replace_input(TensorView& x, Row row, Filler filler);
  void replace_output(TensorView& x, Row row);
  /// Returns the new ones too.
  const TensorView& replace_offsets(TensorView& cu_seqlens);

  /// These launch the copies into the new inputs, and out of the new outputs.
  void scatter(const Call& call) const;
  void gather(const Call& call) const;

  struct Copy {
    TensorView by_token, by_update;
    Row row;
    Filler filler;
  };

 private:
  void replace(TensorView& x, Row row, Filler filler, std::vector<Copy>& copies);

  const DeltaRule& op_;
  WorkspaceAllocator& workspace_;
  std::vector<Copy> inputs_, outputs_;
  TensorView offsets_, scaled_offsets_;
};

}  // namespace verglas::hopper::delta_rule
