// Decides whether the forward kernels apply, and how they share out the work.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/forward.cuh"
#include "engines/hopper/engine.h"

namespace verglas::hopper::delta_rule {
namespace {

constexpr int kMostKeys = 2 * kChunk;

std::string why_not(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in, const DeltaRule::Outputs<Operand>& out) {
  const delta::Sizes sizes = delta::sizes_of(in);
  if (delta::has_vector_gate(op.variant) || op.num_householder != 1) return concat("it has no kernel for ", op.label());
  if (in.q.dtype == DType::float32) return "q is float32, and it takes bfloat16 or float16";
  if (sizes.key_size > kMostKeys) return concat("K is ", sizes.key_size, ", and it takes at most ", kMostKeys);
  if (out.o.elements() == 0) return "there are no tokens";
  if (in.state_pool || in.checkpoints) return "it takes neither state_pool nor checkpoints";
  if (delta::is_decode(sizes) && !op.batch_invariant) return "a decode call computes in float32";
  if (sizes.tokens > INT32_MAX / 2 || sizes.sequences * sizes.out_heads() > INT32_MAX / 8) {
    return "it counts tokens and blocks in 32 bits";
  }
  for (const Operand* x : {&in.q, &in.k, &in.v, &out.o}) {
    if (std::string reason = ChunkMap::why_not(*x); !reason.empty()) return reason;
  }
  return {};
}

class Forward {
 public:
  Forward(const DeltaRule& op, const delta::Sizes& sizes, bool packed, int processors)
      : op_(op),
        sizes_(sizes),
        key_panels_(panels(sizes.key_size)),
        value_panels_(panels(sizes.value_size) > 1 ? 2 : 1),
        schedule_(sizes, packed, sizes.out_heads() * slices(), processors, !op.batch_invariant) {
    // Halving the slices repeats the preparers' work, so it pays only on SMs that would be idle.
    if (schedule_.cuts == 0 && sizes.sequences * sizes.out_heads() * panels(sizes.value_size) <= processors) {
      value_panels_ = 1;
    }
  }

  int64_t workspace_bytes() const {
    Carver workspace;
    carve(workspace, {});
    return workspace.bytes();
  }

  std::string detail() const {
    return concat("chunks of ", kChunk, ", ", value_panels_ * kChunk, " of V in each block",
                  schedule_.cuts > 0 ? concat(", up to ", schedule_.cuts, " cuts") : "");
  }

  void operator()(const Call& call) const {
    const gpu::DeviceGuard guard(call.device());
    const auto in = call.inputs<DeltaRule>();
    const auto out = call.outputs<DeltaRule>();
    const auto launch = in.q.dtype == DType::bfloat16 ? launch_gdn_forward<gpu::bf16> : launch_gdn_forward<gpu::fp16>;
    Carver workspace(call.workspace());
    ForwardArguments args = carve(workspace, in.cu_seqlens);
    bind(args, in, out);

    schedule_.launch(args.segments, {out.o}, call);
    if (schedule_.cuts > 0) {
      share_heads(args, sizes_.v_heads, gpu::ceil_div(panels(args.summaries.width()), 2));
      launch(args, {key_panels_, 2, true}, schedule_.cuts, call);
      launch_fold(args.segments, schedule_.cuts, args.summaries, args.initial_state, call);
    }
    share_heads(args, sizes_.out_heads(), slices());
    launch(args, {key_panels_, value_panels_, false}, schedule_.segments(), call);
  }

 private:
  static int panels(int64_t channels) { return static_cast<int>(gpu::ceil_div(channels, kChunk)); }
  int slices() const { return gpu::ceil_div(panels(sizes_.value_size), value_panels_); }

  ForwardArguments carve(Carver& workspace, const TensorView& cu_seqlens) const {
    ForwardArguments args{};
    args.segments = schedule_.carve(workspace, cu_seqlens);
    args.summaries = Summaries::carve(workspace, schedule_.cuts, static_cast<int>(sizes_.v_heads), key_panels_ * kChunk,
                                      slices() * value_panels_ * kChunk);
    return args;
  }

  void bind(ForwardArguments& args, const DeltaRule::Inputs<TensorView>& in,
            const DeltaRule::Outputs<TensorView>& out) const {
    args.q = ChunkMap(in.q);
    args.k = ChunkMap(in.k);
    args.v = ChunkMap(in.v);
    args.o = ChunkMap(out.o);
    args.g = gpu::Tensor<3>(in.g);
    args.beta = gpu::Tensor<3>(in.beta);
    args.activations = {.A_log = gpu::Tensor<1>(in.A_log),
                        .dt_bias = gpu::Tensor<2>(in.dt_bias),
                        .gate = op_.use_gate_in_kernel,
                        .bounded = op_.lower_bound.has_value(),
                        .lower_bound = static_cast<float>(op_.lower_bound.value_or(0)),
                        .beta_range = !op_.use_beta_sigmoid_in_kernel ? 0.0F
                                      : op_.allow_neg_eigval          ? 2.0F
                                                                      : 1.0F};
    args.initial_state = StateTensor(delta::key_first(in.initial_state, op_));
    args.final_state = StateTensor(delta::key_first(out.final_state, op_));
    args.scale = static_cast<float>(delta::scale_of(op_, sizes_));
    args.normalise = op_.use_qk_l2norm_in_kernel;
  }

  void share_heads(ForwardArguments& args, int64_t heads, int slices) const {
    args.slices = slices;
    args.heads = static_cast<int>(heads);
    args.per_q_head = static_cast<int>(heads / sizes_.q_heads);
    args.per_k_head = static_cast<int>(heads / sizes_.k_heads);
    args.per_v_head = static_cast<int>(heads / sizes_.v_heads);
  }

  DeltaRule op_;
  delta::Sizes sizes_;
  int key_panels_, value_panels_;
  Schedule schedule_;
};

Decision configure(const Problem& problem) {
  const auto& op = problem.op<DeltaRule>();
  const auto in = problem.inputs<DeltaRule>();
  if (std::string reason = why_not(op, in, problem.outputs<DeltaRule>()); !reason.empty()) return Refusal{reason};
  const Forward forward(op, delta::sizes_of(in), static_cast<bool>(in.cu_seqlens), problem.device.processors);
  return Launch{.run = forward, .workspace_bytes = forward.workspace_bytes(), .detail = forward.detail()};
}

}  // namespace
}  // namespace verglas::hopper::delta_rule

void verglas::hopper::add_delta_rule(std::vector<Kernel>& kernels) {
  kernels.push_back({.name = "delta_forward", .chain = {DeltaRule::kName}, .configure = delta_rule::configure});
}
