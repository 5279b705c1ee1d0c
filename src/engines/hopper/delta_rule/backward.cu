// The backward pass, from the inputs alone: both sweeps at once, then the gradients of all chunks at once.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/gradients/arguments.cuh"
#include "engines/hopper/delta_rule/kernels.h"
#include "engines/hopper/delta_rule/sweeps.cuh"
#include "host/carved_tensor.h"

namespace verglas::hopper::delta_rule {
namespace {

using Inputs = DeltaRuleBackward::Inputs<TensorView>;
using Outputs = DeltaRuleBackward::Outputs<TensorView>;

// Bytes for each token and value head. Cuts never take the workspace past this; only the padding of chunks does.
constexpr int64_t kWorkspaceBudget = 3500;

struct Scratch {
  Segments segments;
  Summaries summaries, d_summaries;
  /// A vector gate's records serve both sweeps.
  void *records, *d_records;
  ChunkState *states, *d_states;
  /// The gradient kernel reads a chunk before it writes it. So U shares its memory with `d_q`, and dZ is kept in d_v.
  TensorView u;
  /// With a vector gate and grouped heads: each value head's part of dq and dk.
  TensorView d_q, d_k;
  ParameterSums parameters;

  Scratch(const Setup& setup, Carver& workspace, DType dtype, const TensorView& cu_seqlens) {
    const bool vector = setup.has_vector_gate();
    segments = setup.schedule.carve(workspace, cu_seqlens, true);
    summaries = setup.carve_summaries(workspace);
    d_summaries = setup.carve_summaries(workspace);
    records = setup.carve_records(workspace);
    d_records = vector ? records : setup.carve_records(workspace);
    states = workspace.take<ChunkState>(setup.places());
    d_states = workspace.take<ChunkState>(setup.places());
    const delta::Sizes& s = setup.sizes;
    u = carve_tensor(workspace, dtype, {s.batch, s.tokens, s.v_heads, kHead});
    if (vector && s.v_heads > s.k_heads) d_q = u, d_k = carve_tensor(workspace, dtype, u.shape);
    u.shape[3] = s.value_size;
    parameters.channels = vector ? kHead : 1;
    parameters.data =
        setup.op.use_gate_in_kernel ? workspace.take<float2>(setup.places() * parameters.channels) : nullptr;
  }
};

int64_t workspace_bytes(const Setup& setup, DType dtype) {
  Carver workspace;
  [[maybe_unused]] const Scratch measured(setup, workspace, dtype, {});
  return workspace.bytes();
}

Setup choose_setup(const DeltaRule& op, const delta::Sizes& sizes, bool packed, DType dtype, int processors) {
  const Setup cut(op, sizes, packed, processors, 2), whole(op, sizes, packed, processors, 2, false);
  const int64_t budget = kWorkspaceBudget * sizes.batch * sizes.tokens * sizes.v_heads;
  return workspace_bytes(cut, dtype) > budget && workspace_bytes(whole, dtype) <= budget ? whole : cut;
}

// In a decode call each sequence is one nearly empty chunk. For a scalar gate in bfloat16, ours take about half the
// memory of those of `cuda`. A vector gate doubles ours, small heads halve only theirs, and float16 doubles theirs.
bool cuda_has_smaller_chunks(const DeltaRule& op, const delta::Sizes& sizes, DType dtype) {
  const bool vector = delta::has_vector_gate(op.variant), small = std::max(sizes.key_size, sizes.value_size) <= kChunk;
  return dtype == DType::bfloat16 ? vector || small : vector && small;
}

void sweep_both_ways(const Setup& setup, const KeyInputs& keys, const Inputs& in, const Outputs& out,
                     const Scratch& scratch, const Call& call) {
  const SweepArguments forward{.values = ChunkMap(in.v),
                               .w = ChunkMap(in.w),
                               .results = ChunkMap(scratch.u),
                               .ends = {.first = setup.state(in.initial_state)},
                               .summaries = scratch.summaries,
                               .chunk_states = scratch.states,
                               .records = scratch.records};
  const SweepArguments reverse{
      .values = ChunkMap(in.d_o),
      .w = {},
      .results = ChunkMap(out.d_v),
      .ends = {.first = setup.state(in.d_final_state), .last = setup.state(out.d_initial_state)},
      .summaries = scratch.d_summaries,
      .chunk_states = scratch.d_states,
      .records = scratch.d_records};
  run_sweeps(setup, in.q.dtype, keys, forward, &reverse, call);
}

template <class T>
void run_gradients(const Setup& setup, const KeyInputs& keys, const Inputs& in, const Outputs& out,
                   const Scratch& scratch, const Call& call) {
  const bool vector = setup.has_vector_gate();
  const int slots = setup.schedule.slots;
  const GradientArguments args{.d_o = ChunkMap(in.d_o),
                               .u = ChunkMap(scratch.u),
                               .d_z = ChunkMap(out.d_v),
                               .states = scratch.states,
                               .d_states = scratch.d_states,
                               .v = gpu::Tensor<4>(in.v),
                               .w = gpu::Tensor<4>(in.w),
                               .d_v = gpu::Tensor<4>(out.d_v),
                               .d_w = gpu::Tensor<4>(out.d_w),
                               .values = static_cast<int>(setup.sizes.value_size),
                               .d_q = ChunkMap(scratch.d_q ? scratch.d_q : out.d_q),
                               .d_k = ChunkMap(scratch.d_k ? scratch.d_k : out.d_k),
                               .d_vector_g = ChunkMap(vector ? out.d_g : TensorView{}),
                               .d_b = ChunkMap(out.d_b),
                               .d_g = gpu::Tensor<3>(vector ? TensorView{} : out.d_g),
                               .d_beta = gpu::Tensor<3>(out.d_beta),
                               .parameters = scratch.parameters};
  (vector ? launch_vector_gradients<T> : launch_scalar_gradients<T>)(keys, args, slots, call);
  if (scratch.d_q) {
    launch_group_sums(keys, scratch.d_q, out.d_q, slots, call);
    launch_group_sums(keys, scratch.d_k, out.d_k, slots, call);
  }
  if (out.d_A_log || out.d_dt_bias) {
    launch_parameter_gradients(keys, scratch.parameters, slots, gpu::Tensor<1>(out.d_A_log),
                               setup.by_channel(out.d_dt_bias), call);
  }
}

template <class T>
void run(const Setup& setup, const Call& call) {
  const gpu::DeviceGuard guard(call.device());
  const Inputs in = call.inputs<DeltaRuleBackward>();
  const Outputs out = call.outputs<DeltaRuleBackward>();
  Carver workspace(call.workspace());
  const Scratch scratch(setup, workspace, in.q.dtype, in.cu_seqlens);
  const KeyInputs keys = setup.bind(delta::shared_inputs(in), scratch.segments);
  setup.schedule.launch(scratch.segments, {out.d_q, out.d_k, out.d_v, out.d_g, out.d_beta, out.d_b, out.d_w}, call);
  sweep_both_ways(setup, keys, in, out, scratch, call);
  run_gradients<T>(setup, keys, in, out, scratch, call);
}

}  // namespace

Decision configure_backward(const Problem& problem) {
  const DeltaRule& op = problem.op<DeltaRuleBackward>();
  const auto in = problem.inputs<DeltaRuleBackward>();
  const auto out = problem.outputs<DeltaRuleBackward>();
  const delta::Sizes sizes = delta::sizes_of(in);
  const Operand none;
  if (std::string reason = why_not(op, delta::shared_inputs(in)); !reason.empty()) return Refusal{reason};
  if (delta::is_decode(sizes) && !op.batch_invariant && cuda_has_smaller_chunks(op, sizes, in.q.dtype)) {
    return refuse("this decode call needs less workspace in shorter chunks");
  }
  if (sizes.q_heads != sizes.k_heads) return refuse("q has more heads than k");
  if (in.q.dtype == DType::float16 && in.initial_state) {
    return refuse("behind a steep gate, the gradient of initial_state is too small for its float16 products");
  }
  if (sizes.value_size > kHead || sizes.value_size % 8 != 0) {
    return refuse("V is ", sizes.value_size, ", and it takes multiples of 8 up to ", kHead);
  }
  const Operand* d_g = delta::has_vector_gate(op.variant) ? &out.d_g : &none;
  if (std::string reason = why_unmapped({&in.d_o, &out.d_q, &out.d_k, &out.d_v, d_g, &out.d_b, &out.d_w});
      !reason.empty())
    return Refusal{reason};

  const Setup setup = choose_setup(op, sizes, static_cast<bool>(in.cu_seqlens), in.q.dtype, problem.device.processors);
  const auto typed = in.q.dtype == DType::bfloat16 ? run<gpu::bf16> : run<gpu::fp16>;
  return Launch{.run = std::bind_front(typed, setup),
                .workspace_bytes = workspace_bytes(setup, in.q.dtype),
                .detail = setup.detail()};
}

}  // namespace verglas::hopper::delta_rule
