// What the kernels of all delta-rule ops decide and bind alike.
#pragma once

#include "engines/hopper/delta_rule/scan/scan.cuh"

namespace verglas::hopper::delta_rule {

/// Why the kernels cannot take the inputs that the ops share, or an empty string.
std::string why_not(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in);
std::string why_misaligned(const Operand& saved_states);
/// The first reason why one of `operands` has no `ChunkMap`.
std::string why_unmapped(std::initializer_list<const Operand*> operands);

inline delta::Sizes as_updates(const DeltaRule& op, delta::Sizes sizes) {
  sizes.tokens *= op.num_householder;
  return sizes;
}

/// Each has a header of its own, in scalar/ or vector/. Only a vector gate has a decaying producer.
enum class ProducerKind : uint8_t { preparing, loading, decaying };

struct ScanLaunch {
  ScanGrid grid;
  ScanShape shape;
};

/// The SMs of a prepare kernel that overlaps the scan, the warpgroups on each, and the chunk indices that an earlier
/// launch prepares.
struct PrepareOverlap {
  int processors, groups, head_start;
};

/// Chooses the producer, and how the scans are divided among blocks.
class Setup {
 public:
  /// Only a forward pass gives `forward_gate`, the dtype of g. Other passes have a vector gate's decaying producer,
  /// whose prepared chunks serve several scans.
  Setup(const DeltaRule& op, const delta::Sizes& sizes, DType dtype, const TensorSpec& cu_seqlens, int processors,
        std::optional<DType> forward_gate = {});
  template <class Inputs>
  Setup(const DeltaRule& op, const Inputs& in, int processors, std::optional<DType> forward_gate = {})
      : Setup(op, as_updates(op, delta::sizes_of(in)), in.q.dtype, in.cu_seqlens, processors, forward_gate) {}

  bool has_vector_gate() const { return delta::has_vector_gate(op.variant); }
  /// A summary scan always loads its chunks.
  bool prepares_ahead() const { return producer != ProducerKind::preparing || schedule.split_points > 0; }
  std::string detail() const;
  /// For a backward pass that scans in both directions: chooses what is best if those run side by side.
  void make_room_for_both_scans();

  /// The length of a workspace array that has an entry for each chunk index and value head.
  int64_t places() const { return schedule.chunk_count * sizes.v_heads; }
  /// Whether a vector gate's decayed chunks take under 32 MB, which is not worth saving.
  bool is_small() const { return places() <= 640; }
  Summaries allocate_summaries(WorkspaceAllocator& workspace) const;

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
  /// With GDP, each update counts as a token.
  delta::Sizes sizes;
  /// That of q.
  DType dtype;
  Schedule schedule;
  int processors;
  ProducerKind producer;
  std::optional<PrepareOverlap> overlap;

 private:
  /// Chooses `overlap` and `slice_tiles_` for an overlap, unless that would be slower.
  bool try_to_overlap();
  ScanGrid grid(int64_t heads, int slices, int segments, int batch) const;

  int key_tiles_, value_tiles_, slice_tiles_;
  /// The segments that a block takes.
  int batch_ = 1;
  /// The heads, counted over all sequences, in that last wave.
  int halved_ = 0;
};

}  // namespace verglas::hopper::delta_rule
