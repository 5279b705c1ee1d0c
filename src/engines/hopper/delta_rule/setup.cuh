// What the forward and the backward kernel decide and bind alike.
#pragma once

#include "engines/hopper/delta_rule/scan/sweep.cuh"

namespace verglas::hopper::delta_rule {

/// Why the kernels cannot take the inputs that the two ops share, or an empty string.
std::string why_not(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in);
/// The first reason why one of `operands` has no `ChunkMap`.
std::string why_unmapped(std::initializer_list<const Operand*> operands);

struct SweepLaunch {
  SweepGrid grid;
  SweepShape shape;
};

/// How the sweeps are shared among blocks.
class Setup {
 public:
  /// `sweeps` run at once. Two are those of the backward pass, which pads every head to `kHead`.
  Setup(const DeltaRule& op, const delta::Sizes& sizes, bool packed, int processors, int sweeps, bool may_cut = true);

  bool has_vector_gate() const { return delta::has_vector_gate(op.variant); }
  std::string detail() const;

  /// Entries of an array that has one for each slot and value head.
  int64_t places() const { return schedule.slots * sizes.v_heads; }
  Summaries carve_summaries(Carver& workspace) const;
  /// Null for a feed that has none.
  void* carve_records(Carver& workspace) const;

  KeyInputs bind(const DeltaRule::Inputs<TensorView>& in, const Segments& segments) const;
  StateTensor state(const TensorView& x) const { return StateTensor(delta::key_first(x, op)); }
  /// dt_bias or its gradient, in any of its shapes, by head and channel.
  gpu::Tensor<2> by_channel(const TensorView& x) const { return gpu::Tensor<2>(delta::by_channel(x, sizes)); }

  /// The launch that summarises the pieces of sequences that are cut.
  SweepLaunch summary() const;
  /// The sweeps proper. The blocks of a last round that would leave half the GPU idle are halved, in a launch of their
  /// own.
  std::vector<SweepLaunch> launches() const;

  DeltaRule op;
  delta::Sizes sizes;
  Schedule schedule;
  FeedKind feed;
  /// The fold and the backward pass pad K to `kHead`.
  int key_panels;

 private:
  SweepGrid grid(int64_t heads, int slices, int segments) const;

  int processors_, value_panels_, slice_panels_;
  /// Heads of sequences in that last round.
  int halved_ = 0;
};

}  // namespace verglas::hopper::delta_rule
