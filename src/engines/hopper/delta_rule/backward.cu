// The backward pass. The forward pass saves nothing, so one launch scans the state forwards and its gradient backwards.
// A second launch then computes the gradients of all chunks in parallel.
#include "device/launch.cuh"
#include "engines/hopper/delta_rule/gradients/initial_state.cuh"
#include "engines/hopper/delta_rule/kernels.h"
#include "engines/hopper/delta_rule/micro_batches.cuh"
#include "engines/hopper/delta_rule/scans.cuh"

namespace verglas::hopper::delta_rule {
namespace {

using Inputs = DeltaRuleBackward::Inputs<TensorView>;
using Outputs = DeltaRuleBackward::Outputs<TensorView>;

void scan_both_ways(const Setup& setup, const KeyInputs& keys, const Inputs& in, const Outputs& out,
                    const BackwardScratch& scratch, const Call& call) {
  const ScanArguments forward{.values = ChunkMap(in.v),
                              .w = ChunkMap(in.w),
                              .results = ChunkMap(scratch.u),
                              .ends = {.first = setup.state(in.initial_state)},
                              .summaries = scratch.summaries,
                              .chunk_states = scratch.states,
                              .chunk_scales = scratch.scales,
                              .prepared_chunks = scratch.prepared_chunks};
  const ScanArguments reverse{
      .values = ChunkMap(in.d_o),
      .w = {},
      .results = ChunkMap(out.d_v),
      .ends = {.first = setup.state(in.d_final_state), .last = setup.state(out.d_initial_state)},
      .summaries = scratch.d_summaries,
      .chunk_states = scratch.d_states,
      .chunk_scales = scratch.d_scales,
      .prepared_chunks = scratch.d_prepared_chunks};
  run_scans(setup, in.q.dtype, keys, forward, &reverse, call);
}

void run_initial_gradient(const Setup& setup, const KeyInputs& keys, const Inputs& in, const Outputs& out,
                          const BackwardScratch& scratch, const Call& call) {
  const InitialGradientArguments args{.q = gpu::Tensor<4>(in.q),
                                      .k = gpu::Tensor<4>(in.k),
                                      .g = gpu::Tensor<4>(in.g),
                                      .b = gpu::Tensor<4>(in.b ? in.b : in.beta),
                                      .d_o = gpu::Tensor<4>(in.d_o),
                                      .d_z = gpu::Tensor<4>(out.d_v),
                                      .d_states = scratch.d_states,
                                      .d_scales = scratch.d_scales,
                                      .result = setup.state(out.d_initial_state)};
  launch_initial_gradient(keys, args, setup.schedule.sequences, call);
}

template <class T>
void run_gradients(const Setup& setup, const KeyInputs& keys, const Inputs& in, const Outputs& out,
                   const BackwardScratch& scratch, const Call& call) {
  const bool vector = setup.has_vector_gate();
  const int chunk_count = setup.schedule.chunk_count;
  const GradientArguments args{.d_o = ChunkMap(in.d_o),
                               .u = ChunkMap(scratch.u),
                               .d_z = ChunkMap(out.d_v),
                               .states = scratch.states,
                               .d_states = scratch.d_states,
                               .scales = scratch.scales,
                               .d_scales = scratch.d_scales,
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
  (vector ? launch_vector_gradients<T> : launch_scalar_gradients<T>)(keys, args, chunk_count, call);
  if (scratch.d_q) {
    launch_group_sums(keys, scratch.d_q, out.d_q, chunk_count, call);
    launch_group_sums(keys, scratch.d_k, out.d_k, chunk_count, call);
  }
}

template <class T>
void run(const MicroBatches& micro_batches, const Call& call) {
  const gpu::DeviceGuard guard(call.device());
  const Inputs all_in = call.inputs<DeltaRuleBackward>();
  const Outputs all_out = call.outputs<DeltaRuleBackward>();
  const PerTokenOutputs zeroed(all_in.cu_seqlens, {all_out.d_q, all_out.d_k, all_out.d_v, all_out.d_g, all_out.d_beta,
                                                   all_out.d_b, all_out.d_w});
  for (int64_t index = 0; index < micro_batches.count(); ++index) {
    const MicroBatch micro_batch = micro_batches[index];
    const Setup& setup = micro_batch.setup;
    const Inputs in = micro_batch.part_of(all_in);
    const Outputs out = micro_batch.part_of(all_out);
    WorkspaceAllocator workspace(call.workspace());
    const BackwardScratch scratch(setup, workspace, in.q.dtype, in.cu_seqlens);
    const KeyInputs keys = setup.bind(delta::shared_inputs(in), scratch.segments);
    setup.schedule.launch(scratch.segments, index == 0 ? zeroed : PerTokenOutputs{}, call);
    scan_both_ways(setup, keys, in, out, scratch, call);
    if (std::is_same_v<T, gpu::fp16> && out.d_initial_state) run_initial_gradient(setup, keys, in, out, scratch, call);
    run_gradients<T>(setup, keys, in, out, scratch, call);
    if (out.d_A_log || out.d_dt_bias) {
      launch_parameter_gradients(keys, scratch.parameters, setup.schedule.chunk_count, index > 0,
                                 gpu::Tensor<1>(out.d_A_log), setup.by_channel(out.d_dt_bias), call);
    }
  }
}

}  // namespace

Decision configure_backward(const Problem& problem) {
  const DeltaRule& op = problem.op<DeltaRuleBackward>();
  const auto in = problem.inputs<DeltaRuleBackward>();
  const auto out = problem.outputs<DeltaRuleBackward>();
  const delta::Sizes sizes = delta::sizes_of(in);
  const Operand none;
  if (std::string reason = why_not(op, delta::shared_inputs(in)); !reason.empty()) return Refusal{reason};
  if (sizes.q_heads != sizes.k_heads) return refuse("q has more heads than k");
  if (sizes.value_size > kHead || sizes.value_size % 8 != 0) {
    return refuse("V is ", sizes.value_size, ", and it takes multiples of 8 up to ", kHead);
  }
  const Operand* d_g = delta::has_vector_gate(op.variant) ? &out.d_g : &none;
  if (std::string reason = why_unmapped({&in.d_o, &out.d_q, &out.d_k, &out.d_v, d_g, &out.d_b, &out.d_w});
      !reason.empty())
    return Refusal{reason};

  const MicroBatches micro_batches(op, sizes, static_cast<bool>(in.cu_seqlens), in.q.dtype, problem.device.processors);
  const auto typed = in.q.dtype == DType::bfloat16 ? run<gpu::bf16> : run<gpu::fp16>;
  return Launch{.run = std::bind_front(typed, micro_batches),
                .workspace_bytes = micro_batches.workspace_bytes(),
                .detail = micro_batches.detail()};
}

}  // namespace verglas::hopper::delta_rule
