// Chooses the kernels of the causal convolution, and runs them in order.
#include "device/sum_parts.h"
#include "engines/cuda/conv/states.cuh"
#include "engines/cuda/engine.h"
#include "ops/serving.h"

namespace verglas::cuda_engine {
namespace convolution {
namespace {

enum class Order : uint8_t { across_channels, along_time_in_vectors, along_time, wide, any };

Order order_of(const Sizes& s, std::initializer_list<TensorSpec> tensors, bool has_table) {
  const bool along_time = std::ranges::all_of(tensors, [](const TensorSpec& x) { return x.strides[1] == 1; });
  if (s.width > kMostTunedWidth) return along_time && !has_table ? Order::wide : Order::any;
  // The tuned main kernels count tokens in 32 bits.
  if (s.tokens > INT32_MAX / 2) return Order::any;
  if (std::ranges::all_of(tensors, gpu::is_in_vectors)) return Order::across_channels;
  const auto is_in_vectors_along_time = [](const TensorSpec& x) {
    return gpu::starts_on_vectors(x, 1) && x.shape[1] * size_of(x.dtype) % gpu::kVectorBytes == 0;
  };
  if (std::ranges::all_of(tensors, is_in_vectors_along_time)) return Order::along_time_in_vectors;
  return along_time ? Order::along_time : Order::any;
}

MainKernel<ForwardArguments> forward_main_kernel(Order order, const Sizes& s, const TensorSpec& x,
                                                 const DeviceInfo& device) {
  if (order == Order::across_channels) return forward_across_channels(s, x.dtype, device);
  if (order == Order::wide) return forward_wide(s);
  return order == Order::any ? forward_any(s, x)
                             : forward_along_time(s, x.dtype, order == Order::along_time_in_vectors);
}

MainKernel<BackwardArguments> backward_main_kernel(Order order, const Sizes& s, const TensorSpec& x,
                                                   const DeviceInfo& device) {
  if (order == Order::across_channels) return backward_across_channels(s, x.dtype, device);
  if (order == Order::wide) return backward_wide(s);
  if (order == Order::any) return backward_any(s, x, device);
  return backward_along_time(s, x.dtype, order == Order::along_time_in_vectors);
}

// Which tables a problem needs.
struct Needs {
  bool reach, ends;

  Tables allocate(WorkspaceAllocator& memory, const Sizes& s) const {
    return {.reach = reach ? memory.allocate<int16_t>(s.batch * s.tokens) : nullptr,
            .ends = ends ? memory.allocate<Ends>(s.batch) : nullptr};
  }
};

ForwardStates states_of(const CausalConv1d& op, const Call& call, const Tables& tables) {
  const auto in = call.inputs<CausalConv1d>();
  const auto out = call.outputs<CausalConv1d>();
  return {.packing = {conv::sizes_of(op, in), Tensor<1>(in.cu_seqlens), Tensor<2>(in.seq_idx),
                      gpu::Slots(serving_of(op, in)), tables},
          .filter = Filter(op.activation, in),
          .x = Tensor<3>(in.x),
          .y = Tensor<3>(out.y),
          .before = Tensor<3>(conv::states_before(in)),
          .after = Tensor<3>(conv::states_after(in, out)),
          .cache_seqlens = Tensor<1>(in.cache_seqlens)};
}

// Such a call is one launch, which walks each sequence.
bool is_decode(const CausalConv1d::Inputs<Operand>& in, const Sizes& s) {
  if (in.seq_idx || s.states == 0) return false;
  if (!in.cu_seqlens) return s.tokens <= kMostDecodeTokens;
  const int64_t drafts = in.num_accepted_tokens ? s.most_accepted() : in.draft_states ? in.draft_states.shape[1] : 1;
  return has_only_decodes(s.tokens, s.states, drafts);
}

Decision configure_forward(const Problem& problem) {
  const auto& op = problem.op<CausalConv1d>();
  const auto in = problem.inputs<CausalConv1d>();
  const auto out = problem.outputs<CausalConv1d>();
  const Sizes s = conv::sizes_of(op, in);
  const bool vectors = can_walk_vectorised(op, in, out);
  const bool has_other_states = in.checkpoint_offsets || in.draft_states;
  const auto walk_sequences = [=](const Call& call, const ForwardStates& a, Walk walk, const gpu::DecodeCheck& check) {
    DraftWindows drafts{};
    if (has_other_states) {
      const auto views = call.inputs<CausalConv1d>();
      if (const SlotCheckpoints checkpoints(serving_of(op, views)); checkpoints)
        store_checkpoints(call, a, checkpoints);
      drafts = {DraftTree(serving_of(op, views)), Tensor<4>(views.draft_states)};
    }
    vectors ? walk_vectorised(call, a, walk, check) : walk_any(call, a, drafts, walk, check);
  };
  if (is_decode(in, s)) {
    const gpu::PlannedDecodeCheck check(problem.nodes, s.states);
    const auto run = [=](const Call& call) {
      walk_sequences(call, states_of(op, call, {}), Walk::all_tokens, check.bind(call));
    };
    return Launch{
        .run = run, .detail = vectors ? "decode" : "decode, any layout", .checks_indices = check.is_complete()};
  }

  const bool has_states = conv::states_before(in) || out.final_state;
  const Needs needs{.reach = in.cu_seqlens || in.seq_idx || in.state_indices || op.null_slot,
                    .ends = in.seq_idx && has_states};
  const MainKernel<ForwardArguments> main_kernel =
      forward_main_kernel(order_of(s, {in.x, out.y}, needs.reach), s, in.x, problem.device);
  const auto run = [=](const Call& call) {
    WorkspaceAllocator memory(call.workspace());
    const ForwardStates a = states_of(op, call, needs.allocate(memory, s));
    main_kernel.launch(call, {s, a.filter, prepare_reach(call, a.packing, false), a.x, a.y});
    if (has_states) walk_sequences(call, a, Walk::ends, {});
  };
  WorkspaceAllocator measure;
  needs.allocate(measure, s);
  return Launch{.run = run, .workspace_bytes = measure.bytes(), .detail = main_kernel.detail};
}

struct BackwardPlan {
  CausalConv1dBackward op;
  Sizes s;
  MainKernel<BackwardArguments> main_kernel;
  Needs needs;
  int64_t head_parts;

  struct Memory {
    Tables tables;
    float *parts, *scratch, *head_dz;
  };

  int64_t parts() const { return main_kernel.parts + head_parts; }
  int64_t columns() const { return (s.width + 1) * s.channels; }

  Memory allocate(WorkspaceAllocator& memory) const {
    return {needs.allocate(memory, s), memory.allocate<float>(parts() * columns()),
            memory.allocate<float>(op.activation == ConvActivation::none ? 0 : main_kernel.scratch),
            memory.allocate<float>(head_parts * (s.width - 1) * s.channels)};
  }

  void operator()(const Call& call) const {
    const auto in = call.inputs<CausalConv1dBackward>();
    const auto out = call.outputs<CausalConv1dBackward>();
    WorkspaceAllocator allocator(call.workspace());
    const Memory memory = allocate(allocator);
    const Packing packing{s, Tensor<1>(in.cu_seqlens), Tensor<2>(in.seq_idx), {}, memory.tables};
    const BackwardArguments a{.sizes = s,
                              .filter = Filter(op.activation, in),
                              .reach = prepare_reach(call, packing, static_cast<bool>(in.initial_state)),
                              .x = Tensor<3>(in.x),
                              .dy = Tensor<3>(in.d_y),
                              .dx = Tensor<3>(out.d_x),
                              .parts = memory.parts,
                              .scratch = memory.scratch,
                              .sums_weights = op.output_d_weights};
    main_kernel.launch(call, a);
    carry_gradients(call, a,
                    {.packing = packing,
                     .initial = Tensor<3>(in.initial_state),
                     .d_initial = Tensor<3>(out.d_initial_state),
                     .d_final = Tensor<3>(in.d_final_state),
                     .first_part = main_kernel.parts,
                     .parts = head_parts,
                     .dz = memory.head_dz});
    gpu::sum_parts(call, memory.parts, parts(), columns(), {out.d_weight, out.d_bias});
  }
};

Decision configure_backward(const Problem& problem) {
  constexpr int64_t kThreadsPerSm = 2048;
  const auto& op = problem.op<CausalConv1dBackward>();
  const auto in = problem.inputs<CausalConv1dBackward>();
  const Sizes s = conv::sizes_of(op, in);
  const Needs needs{.reach = in.cu_seqlens || in.seq_idx, .ends = in.seq_idx && (in.initial_state || in.d_final_state)};
  const Order order = order_of(s, {in.x, in.d_y, problem.outputs<CausalConv1dBackward>().d_x}, needs.reach);
  const int64_t one_wave = ceil_div(problem.device.processors * kThreadsPerSm, std::max<int64_t>(s.channels, 1));
  const BackwardPlan plan{.op = op,
                          .s = s,
                          .main_kernel = backward_main_kernel(order, s, in.x, problem.device),
                          .needs = needs,
                          .head_parts = in.initial_state ? std::min(s.states, one_wave) : 0};
  WorkspaceAllocator measure;
  plan.allocate(measure);
  return Launch{.run = plan, .workspace_bytes = measure.bytes(), .detail = plan.main_kernel.detail};
}

}  // namespace
}  // namespace convolution

void add_causal_conv1d(std::vector<Kernel>& kernels) {
  kernels.push_back({std::string(CausalConv1d::kName), {CausalConv1d::kName}, convolution::configure_forward});
  kernels.push_back(
      {std::string(CausalConv1dBackward::kName), {CausalConv1dBackward::kName}, convolution::configure_backward});
}

}  // namespace verglas::cuda_engine
