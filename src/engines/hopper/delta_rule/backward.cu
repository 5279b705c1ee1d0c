// The backward pass. A reverse scan finds the gradient of the state at each chunk's end, and then one kernel computes
// the gradients of all chunks in parallel. If the forward pass saved no states, its scan runs again,
// beside the reverse scan if it can.
#include "engines/hopper/delta_rule/gradients/arguments.cuh"
#include "engines/hopper/delta_rule/kernels.h"
#include "engines/hopper/delta_rule/reverse_scan.cuh"
#include "engines/hopper/delta_rule/updates.cuh"
#include "host/workspace_tensor.h"

namespace verglas::hopper::delta_rule {
namespace {

class Backward {
 public:
  Backward(const Setup& setup, const Call& call, WorkspaceAllocator& workspace)
      : setup_(setup),
        call_(call),
        in_(call.inputs<DeltaRuleBackward>()),
        out_(call.outputs<DeltaRuleBackward>()),
        updates_(setup.op, workspace),
        forward_(in_.saved_states, &workspace, setup, static_cast<bool>(in_.initial_state)),
        scans_(setup, workspace, updates_.replace_offsets(in_.cu_seqlens), true, forward_.prepared_chunks) {
    updates_.replace_q_and_g(in_, Updates::Filler::zero);
    updates_.replace_input(in_.d_o, Updates::Row::last, Updates::Filler::zero);
    updates_.replace_output(out_.d_q, Updates::Row::last);
    updates_.replace_output(out_.d_g, Updates::Row::first);
    // A forward scan that ends before the reverse scan starts shares its workspace with all that follows.
    WorkspaceAllocator earlier = workspace;
    if (forward_.extent != SavedStates::Extent::all) plan_forward_scan(earlier);
    if (scans_run_together_) workspace = earlier;
    reverse_ = SavedChunks(workspace, workspace, setup.sizes, setup.schedule, setup.dtype, true,
                           static_cast<bool>(in_.d_final_state));
    allocate_for_gradients(workspace);
    workspace.allocate<std::byte>(std::max<int64_t>(earlier.bytes() - workspace.bytes(), 0));
  }

  std::string detail() const { return forward_.detail("from saved"); }

  void run() const {
    const auto shared = delta::shared_inputs(in_);
    const KeyInputs keys = setup_.bind(shared, scans_.segments());
    updates_.scatter(call_);
    setup_.schedule.launch(
        scans_.segments(),
        PerTokenOutputs(in_.cu_seqlens, {out_.d_q, out_.d_k, out_.d_v, out_.d_g, out_.d_beta, out_.d_b, out_.d_w}),
        call_);
    if (forward_scans_) prepare_forward_scan(keys);
    if (forward_scans_ && !scans_run_together_) run_forward_scan(keys);
    if (!setup_.has_vector_gate()) scans_.prepare(keys, true, call_);
    if (scans_run_together_) run_forward_scan(keys);
    // The gradient kernel reads a chunk before it writes it, so dZ can wait in d_v.
    const ReverseScan reverse{in_.d_o,  in_.d_final_state, out_.d_initial_state,
                              out_.d_v, reverse_,          scans_run_together_};
    reverse.run(setup_, scans_, keys, shared, call_);
    run_gradients(keys);
    if (out_.d_A_log || out_.d_dt_bias) {
      launch_parameter_gradients(keys, parameters_, setup_.schedule.chunk_count, gpu::Tensor<1>(out_.d_A_log),
                                 setup_.by_channel(out_.d_dt_bias), call_);
    }
    updates_.gather(call_);
  }

 private:
  // It is that of a forward pass that saves its states, so the gradients have the same bits either way.
  void plan_forward_scan(WorkspaceAllocator& workspace) {
    DeltaRule saving = setup_.op;
    saving.output_saved_states = true;
    forward_setup_.emplace(saving, setup_.sizes, setup_.dtype, in_.cu_seqlens, setup_.processors, in_.g.dtype);
    if (!in_.saved_states) forward_setup_->make_room_for_both_scans();
    forward_scans_.emplace(*forward_setup_, workspace, scans_);
    // The scans run together unless they share something: the summaries of splits, the idle SMs of an overlap, the
    // chunks that a vector gate's preparing producer writes, or the workspace of its loading one.
    const ProducerKind producer = forward_setup_->producer;
    scans_run_together_ = setup_.schedule.split_points == 0 && !forward_setup_->overlap &&
                          (!setup_.has_vector_gate() || producer == ProducerKind::decaying ||
                           (producer == ProducerKind::loading && setup_.is_small()));
  }

  void allocate_for_gradients(WorkspaceAllocator& workspace) {
    const delta::Sizes& s = setup_.sizes;
    parameters_.channels = setup_.has_vector_gate() ? kHead : 1;
    if (out_.d_A_log || out_.d_dt_bias)
      parameters_.data = workspace.allocate<float2>(setup_.places() * parameters_.channels);
    if (s.key_size > kHead) {
      first_pass_ = {workspace.allocate<FirstPass::Gradients>(setup_.processors),
                     workspace.allocate<float2>(setup_.processors * (s.v_heads / s.k_heads) * 32)};
    }
    if (!setup_.has_vector_gate() || s.v_heads == s.k_heads) return;
    for (TensorView* x : {&d_q_by_value_head_, &d_k_by_value_head_})
      *x = allocate_tensor(workspace, setup_.dtype, {s.batch, s.tokens, s.v_heads, s.key_size});
  }

  bool recomputes_only_states() const { return forward_.extent == SavedStates::Extent::updates; }

  void prepare_forward_scan(const KeyInputs& keys) const {
    // The reverse scan also needs a vector gate's chunks that the forward scan skips.
    const bool skips_some = recomputes_only_states() && setup_.has_vector_gate() && !forward_setup_->prepares_ahead();
    (skips_some ? scans_ : *forward_scans_).prepare(keys, false, call_);
  }

  void run_forward_scan(const KeyInputs& keys) const {
    const bool only_states = recomputes_only_states();
    SavedChunks missing = forward_.chunks;
    if (only_states) missing.mark = nullptr, missing.updates = nullptr, missing.scales = nullptr;
    forward_scans_->run(keys,
                        {.values = ChunkMap(in_.v),
                         .w = ChunkMap(in_.w),
                         .results = {},
                         .writes_results = false,
                         .skips_single_chunks = only_states,
                         .ends = {.first = setup_.state(in_.initial_state)},
                         .saved = missing},
                        false, call_);
  }

  void run_gradients(const KeyInputs& keys) const {
    const bool vector = setup_.has_vector_gate(), is_half = setup_.dtype == DType::float16;
    const int chunk_count = setup_.schedule.chunk_count;
    const GradientArguments args{.d_o = ChunkMap(in_.d_o),
                                 .d_z = ChunkMap(out_.d_v),
                                 .forward = forward_.chunks,
                                 .reverse = reverse_,
                                 .v = gpu::Tensor<4>(in_.v),
                                 .w = gpu::Tensor<4>(in_.w),
                                 .d_v = gpu::Tensor<4>(out_.d_v),
                                 .d_w = gpu::Tensor<4>(out_.d_w),
                                 .v_map = ChunkMap(vector ? in_.v : TensorView{}),
                                 .w_map = ChunkMap(in_.w),
                                 .values = static_cast<int>(setup_.sizes.value_size),
                                 .chunk_count = chunk_count,
                                 .updates = static_cast<int>(setup_.op.num_householder),
                                 .d_q = ChunkMap(d_q_by_value_head_ ? d_q_by_value_head_ : out_.d_q),
                                 .d_k = ChunkMap(d_k_by_value_head_ ? d_k_by_value_head_ : out_.d_k),
                                 .d_vector_g = ChunkMap(vector ? out_.d_g : TensorView{}),
                                 .d_b = ChunkMap(out_.d_b),
                                 .d_g = gpu::Tensor<3>(vector ? TensorView{} : out_.d_g),
                                 .d_beta = gpu::Tensor<3>(out_.d_beta),
                                 .parameters = parameters_,
                                 .first_pass = first_pass_};
    if (!vector)
      return (is_half ? launch_scalar_gradients<gpu::fp16> : launch_scalar_gradients<gpu::bf16>)(keys, args, call_);
    (is_half ? launch_vector_gradients<gpu::fp16> : launch_vector_gradients<gpu::bf16>)(keys, args, call_);
    if (!d_q_by_value_head_) return;
    launch_group_sums(keys, d_q_by_value_head_, out_.d_q, chunk_count, call_);
    launch_group_sums(keys, d_k_by_value_head_, out_.d_k, chunk_count, call_);
  }

  const Setup& setup_;
  const Call& call_;
  DeltaRuleBackward::Inputs<TensorView> in_;
  DeltaRuleBackward::Outputs<TensorView> out_;
  Updates updates_;
  SavedStates forward_;
  Scans scans_;
  std::optional<Setup> forward_setup_;
  std::optional<Scans> forward_scans_;
  bool scans_run_together_ = false;
  SavedChunks reverse_;
  ParameterSums parameters_{};
  FirstPass first_pass_;
  // With a vector gate and grouped heads.
  TensorView d_q_by_value_head_, d_k_by_value_head_;
};

}  // namespace

Decision configure_backward(const Problem& problem) {
  const DeltaRule& op = problem.op<DeltaRuleBackward>();
  const auto in = problem.inputs<DeltaRuleBackward>();
  const auto out = problem.outputs<DeltaRuleBackward>();
  const delta::Sizes sizes = delta::sizes_of(in);
  const bool vector = delta::has_vector_gate(op.variant);
  const Operand none;
  for (const std::string& reason :
       {why_not(op, delta::shared_inputs(in)), why_misaligned(in.saved_states),
        why_unmapped({&in.d_o, &out.d_q, &out.d_k, &out.d_v, vector ? &out.d_g : &none, &out.d_b, &out.d_w})}) {
    if (!reason.empty()) return Refusal{reason};
  }
  if (sizes.q_heads != sizes.k_heads) return refuse("q has more heads than k");
  if (sizes.value_size % 8 != 0) return refuse("V is ", sizes.value_size, ", and it takes multiples of 8");
  Setup setup(op, in, problem.device.processors);
  if (!in.saved_states) setup.make_room_for_both_scans();
  return launch_of<Backward>(problem, setup);
}

}  // namespace verglas::hopper::delta_rule
