// The forward pass: one scan, which gives O and the states that the caller asked for. Start reading at scan/kernel.cuh.
#include "device/delta_rule/route.h"
#include "engines/hopper/delta_rule/kernels.h"
#include "engines/hopper/delta_rule/scans.cuh"
#include "engines/hopper/delta_rule/updates.cuh"
#include "host/workspace_tensor.h"
#include "ops/serving.h"

namespace verglas::hopper::delta_rule {
namespace {

class Forward {
 public:
  Forward(const Setup& setup, const Call& call, WorkspaceAllocator& workspace)
      : setup_(setup),
        call_(call),
        in_(call.inputs<DeltaRule>()),
        out_(call.outputs<DeltaRule>()),
        updates_(setup.op, workspace),
        saved_(out_.saved_states, nullptr, setup, static_cast<bool>(in_.initial_state)),
        scans_(setup, workspace, updates_.replace_offsets(in_.cu_seqlens), false, saved_.prepared_chunks) {
    // The rows of O are independent, so those that are not kept may come from any query.
    updates_.replace_q_and_g(in_, Updates::Filler::any);
    updates_.replace_output(out_.o, Updates::Row::last);
    if (!in_.state_pool || setup.schedule.split_points == 0) return;
    const delta::Sizes& s = setup.sizes;
    copies_ =
        allocate_tensor(workspace, DType::float32, {setup.schedule.split_points, s.v_heads, s.key_size, s.value_size});
  }

  std::string detail() const { return saved_.detail("saving"); }

  void run() const {
    const KeyInputs keys = setup_.bind(in_, scans_.segments());
    updates_.scatter(call_);
    setup_.schedule.launch(scans_.segments(), PerTokenOutputs(in_.cu_seqlens, {out_.o}), call_);
    scans_.prepare(keys, false, call_);
    scans_.run(keys,
               {.values = ChunkMap(in_.v),
                .w = ChunkMap(in_.w),
                .results = ChunkMap(out_.o),
                .ends = ends(),
                .saved = saved_.chunks},
               false, call_);
    updates_.gather(call_);
  }

 private:
  Ends ends() const {
    const DeltaRule& op = setup_.op;
    // An interval beyond the last token is never reached.
    const int64_t tokens = std::min(op.checkpoint_every_n_tokens.value_or(0), setup_.sizes.tokens + kChunk);
    return {.first = setup_.state(in_.state_pool ? in_.state_pool : in_.initial_state),
            .last = setup_.state(in_.state_pool ? in_.state_pool : out_.final_state),
            .slots = gpu::Slots(serving_of(op, in_)),
            .copies = StateTensor(copies_),
            .checkpoints = setup_.state(in_.checkpoint_offsets ? in_.state_pool : in_.checkpoints),
            .checkpoint_chunks = static_cast<int>(tokens / kChunk * op.num_householder),
            .checkpoint_count = in_.checkpoints ? in_.checkpoints.shape[0] : 0,
            .in_slots = SlotCheckpoints(serving_of(op, in_)),
            .updates = static_cast<int>(op.num_householder)};
  }

  const Setup& setup_;
  const Call& call_;
  DeltaRule::Inputs<TensorView> in_;
  DeltaRule::Outputs<TensorView> out_;
  Updates updates_;
  SavedStates saved_;
  Scans scans_;
  TensorView copies_;
};

Decision configure_chunks(const Problem& problem) {
  const auto& op = problem.op<DeltaRule>();
  const auto in = problem.inputs<DeltaRule>();
  const auto out = problem.outputs<DeltaRule>();
  const delta::Sizes sizes = delta::sizes_of(in);
  if (in.state_pool && sizes.q_heads > sizes.v_heads)
    return refuse("several heads of q would update one slot of state_pool");
  if (gpu::delta_rule::route_of(op, in) == gpu::delta_rule::Route::tokens)
    return refuse("a decode call computes in float32");
  for (const std::string& reason : {why_not(op, in), why_unmapped({&out.o}), why_misaligned(out.saved_states)}) {
    if (!reason.empty()) return Refusal{reason};
  }
  return launch_of<Forward>(problem, Setup(op, in, problem.device.processors, in.g.dtype));
}

}  // namespace

Decision configure_forward(const Problem& problem) {
  return gpu::delta_rule::configure_chunks_or_mixed(problem, configure_chunks);
}

}  // namespace verglas::hopper::delta_rule
