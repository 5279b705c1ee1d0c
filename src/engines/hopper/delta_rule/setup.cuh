// What the forward and the backward kernel decide and bind alike.
#pragma once

#include "engines/hopper/delta_rule/scan/scan.cuh"

namespace verglas::hopper::delta_rule {

/// Why the kernels cannot take the inputs that the two ops share, or an empty string.
std::string why_not(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in);
/// The first reason why one of `operands` has no `ChunkMap`.
std::string why_unmapped(std::initializer_list<const Operand*> operands);

struct ScanLaunch {
  ScanGrid grid;
  ScanShape shape;
};

/// Chooses the producer, and how the scans are divided among blocks.
class Setup {
 public:
  /// `scans` is 1 in the forward pass and 2 in the backward pass, which pads every head to `kHead`.
  Setup(const DeltaRule& op, const delta::Sizes& sizes, bool packed, int processors, int scans, bool may_split = true);

  bool has_vector_gate() const { return delta::has_vector_gate(op.variant); }
  std::string detail() const;

  /// The length of a workspace array that has an entry for each chunk index and value head.
  int64_t places() const { return schedule.chunk_count * sizes.v_heads; }
  Summaries allocate_summaries(WorkspaceAllocator& workspace) const;
  /// Null for the preparing producer, which needs none.
  void* allocate_prepared_chunks(WorkspaceAllocator& workspace) const;

  KeyInputs bind(const DeltaRule::Inputs<TensorView>& in, const Segments& segments) const;
  StateTensor state(const TensorView& x) const { return StateTensor(delta::key_first(x, op)); }
  /// dt_bias or its gradient, in any of its shapes, by head and channel.
  gpu::Tensor<2> by_channel(const TensorView& x) const { return gpu::Tensor<2>(delta::by_channel(x, sizes)); }

  /// The launch that computes the summary of each split.
  ScanLaunch summary() const;
  /// The launches of the scans themselves. If the last wave would leave half the SMs idle, its blocks each take half of
  /// V, in a second launch.
  std::vector<ScanLaunch> launches() const;

  DeltaRule op;
  delta::Sizes sizes;
  Schedule schedule;
  ProducerKind producer;
  /// The merge and the backward pass pad K to `kHead`.
  int key_tiles;

 private:
  ScanGrid grid(int64_t heads, int slices, int segments) const;

  int processors_, value_tiles_, slice_tiles_;
  /// The heads, counted over all sequences, in that last wave.
  int halved_ = 0;
};

}  // namespace verglas::hopper::delta_rule
