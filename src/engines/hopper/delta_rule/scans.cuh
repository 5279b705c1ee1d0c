// The launches that every op has, with their workspace: the prepare kernel, if the producer loads its chunks; the
// summary scan and its merge, if sequences may be split; and the scan itself.
#pragma once

#include "device/launch.cuh"
#include "engines/hopper/delta_rule/setup.cuh"

namespace verglas::hopper::delta_rule {

/// What a forward scan leaves for the backward pass. Both passes lay it out alike: as much as fits is in the operand
/// `saved_states`, and the rest is computed again, in the backward pass's workspace.
struct SavedStates {
  /// Short sequences pad their chunks too much for all to fit, but they have few states to compute again.
  enum class Extent : uint8_t { nothing, updates, all };

  /// A forward pass has no workspace for it.
  SavedStates(const TensorView& saved_states, WorkspaceAllocator* workspace, const Setup& setup,
              bool has_initial_state);

  /// For `explain()`: `verb` and what is saved.
  std::string detail(std::string_view verb) const;

  Extent extent;
  SavedChunks chunks;
  /// A vector gate's, if they are among what is saved.
  std::optional<void*> prepared_chunks;
};

class Scans {
 public:
  /// `by_chunk` is for a caller whose own kernels take one chunk at a time.
  Scans(const Setup& setup, WorkspaceAllocator& workspace, const TensorView& cu_seqlens, bool by_chunk,
        std::optional<void*> prepared_chunks = {});

  /// Forward scans that share their segments with `later`, and a vector gate's prepared chunks.
  Scans(const Setup& setup, WorkspaceAllocator& workspace, const Scans& later);

  const Segments& segments() const { return segments_; }

  /// A vector gate's chunks serve both directions, and a scalar gate's one.
  void prepare(const KeyInputs& in, bool reverse, const Call& call) const;
  /// It fills in the workspace of `args`.
  void run(const KeyInputs& in, ScanArguments args, bool reverse, const Call& call) const;

 private:
  void allocate_for_producer(WorkspaceAllocator& workspace);
  PrepareWork work(bool reverse) const;
  void prepare_scalar(const KeyInputs& in, const PrepareWork& work, const Splits& splits, const Call& call) const;
  void prepare_vector(const KeyInputs& in, const PrepareWork& work, const Call& call) const;

  const Setup& setup_;
  Segments segments_;
  Summaries summaries_;
  void *prepared_chunks_, *decayed_chunks_ = nullptr;
  /// Whether other scans will read the prepared chunks.
  bool shares_chunks_;
  ReadyFlags ready_;
};

/// A `Pass` is made from a setup, a call and the call's workspace, which it lays out. Its `run()` launches the kernels.
template <class Pass>
Launch launch_of(const Problem& problem, const Setup& setup) {
  const Call::Locate nowhere = [](const Operand& x) { return TensorView(nullptr, x); };
  const Call measuring(problem.nodes, nowhere, problem.device.device, nullptr, {});
  WorkspaceAllocator measured;
  const std::string detail = Pass(setup, measuring, measured).detail();
  const auto run = [setup](const Call& call) {
    const gpu::DeviceGuard guard(call.device());
    WorkspaceAllocator workspace(call.workspace());
    Pass(setup, call, workspace).run();
  };
  return {.run = run, .workspace_bytes = measured.bytes(), .detail = setup.detail() + detail};
}

}  // namespace verglas::hopper::delta_rule
