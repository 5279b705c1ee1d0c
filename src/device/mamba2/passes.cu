#include "device/mamba2/kernels.cuh"
#include "device/mamba2/passes.cuh"
#include "host/workspace_tensor.h"
#include "ops/serving.h"

namespace verglas::gpu::mamba2 {
namespace {

template <class Use>
decltype(auto) with_op(const Problem& problem, const Use& use) {
  const std::string_view name = problem.nodes[0].op.name();
  if (name == Mamba2::kName) return use(problem.op<Mamba2>());
  if (name == Mamba2Backward::kName) return use(problem.op<Mamba2Backward>());
  return name == Mamba2Summary::kName ? use(problem.op<Mamba2Summary>()) : use(problem.op<Mamba2SummaryBackward>());
}

// Whether the call may have short sequences that must go token by token: to spare a server's decodes a chunk each, to
// keep a call of only short ones in float32, or to treat a sequence alike in every batch.
template <class T>
bool decodes_short_sequences(const Mamba2& op, const Mamba2::Inputs<T>& in) {
  const mamba::Sizes s = mamba::sizes_of(in);
  if (!s.packed) return s.tokens <= kMostDecodeTokens;
  return in.state_pool || op.batch_invariant || s.tokens <= kMostDecodeTokens * s.sequences;
}

// Backward needs the spans of short sequences too. Their other results are then overwritten.
template <class T>
bool gives_spans_to_prompts_alone(const Mamba2& op, const Mamba2::Inputs<T>& in) {
  return in.cu_seqlens && decodes_short_sequences(op, in) && !op.output_saved;
}

// The workspace of one call.
struct Memory {
  Prepared prepared;
  std::byte* scan;
  /// d_y silu(z).
  TensorView gated{};

  // For forward.
  DecodeList decodes{};
  int processors;

  // For backward.
  TensorView states{}, d_states{};
  AllStepTerms terms{};
  float* parts = nullptr;

  template <class O, class Own>
  Memory(WorkspaceAllocator& workspace, const O& op, const Own& own, const EngineKernels& kernels, int processors)
      : processors(processors) {
    const auto in = mamba::forward_inputs(own);
    const mamba::Sizes s = mamba::sizes_of(in);
    prepared = {.sizes = Extents(s),
                .spans = workspace.allocate<Span>(s.spans()),
                .gates = workspace.allocate<Gates>(s.spans() * s.heads * 2)};
    if constexpr (std::is_same_v<decltype(in.x), TensorView>) prepared.cu_seqlens = Tensor<1>(in.cu_seqlens);
    scan = workspace.allocate<std::byte>(kernels.scan_bytes);
    if (in.seq_idx) prepared.resets = workspace.allocate<Resets>(s.spans());
    if constexpr (std::is_same_v<O, Mamba2>) {
      if (s.packed && decodes_short_sequences(op, in)) decodes = DecodeList::allocate(workspace, s.sequences);
      if (gives_spans_to_prompts_alone(op, in)) prepared.first_spans = workspace.allocate<int>(s.sequences + 1);
    } else if (in.z) {
      gated = allocate_tensor(workspace, in.x.dtype, in.x.shape);
    }
    if constexpr (std::is_same_v<O, Mamba2Backward>) {
      const TensorSpec saved = mamba::saved_states_of(s, in.x);
      if (!own.saved_states) states = allocate_tensor(workspace, saved.dtype, saved.shape);
      d_states = allocate_tensor(workspace, saved.dtype, saved.shape);
      terms = {workspace.allocate<StepTerms>(s.spans() * s.heads * s.row_tiles() * kernels.column_parts * 2),
               kernels.column_parts};
      parts = workspace.allocate<float>(s.spans() * parameter_columns(in.A, in.dt_bias, in.D));
    }
  }
};

void run(const Call& call, const Mamba2& op, const Memory& memory, const EngineKernels& kernels) {
  const auto in = call.inputs<Mamba2>();
  const auto out = call.outputs<Mamba2>();
  if (memory.decodes) sort_sequences(call, memory.prepared, Decodes(serving_of(op, in)), memory.decodes);
  prepare(call, memory.prepared, op, in, {out.y});
  kernels.scan(call, memory.prepared,
               {.values = in.x,
                .keys = in.B,
                .queries = in.C,
                .result = out.y,
                .skip = in.D,
                .gate = in.z,
                .activates_gate = true,
                .initial = in.state_pool ? in.state_pool : in.initial_state,
                .final = in.state_pool ? in.state_pool : out.final_state,
                .saved = out.saved_states,
                .checkpoints = checkpoints_of(in),
                .slots = Slots(serving_of(op, in))},
               memory.scan);
  if (memory.decodes) return decode_listed(call, op, memory.decodes, memory.processors);
  if (decodes_short_sequences(op, in)) decode(call, op);
}

void run(const Call& call, const Mamba2Backward& op, const Memory& memory, const EngineKernels& kernels) {
  const auto in = call.inputs<Mamba2Backward>();
  const auto out = call.outputs<Mamba2Backward>();
  const Prepared& prepared = memory.prepared;
  prepare(call, prepared, op, mamba::forward_inputs(in), {out.d_x, out.d_dt, out.d_B, out.d_C, out.d_z});
  if (in.z) differentiate_gate(call, prepared, in.z, in.d_y, memory.gated, out.d_z);
  if (in.z || !in.saved_states) {
    kernels.scan(call, prepared,
                 {.values = in.x,
                  .keys = in.B,
                  .queries = in.z ? in.C : TensorView{},
                  .result = out.d_z,
                  .skip = in.D,
                  .gate = out.d_z,
                  .initial = in.initial_state,
                  .saved = memory.states},
                 memory.scan);
  }
  const TensorView &d_y = in.z ? memory.gated : in.d_y, &states = in.saved_states ? in.saved_states : memory.states;
  kernels.scan(call, prepared,
               {.reverse = true,
                .values = d_y,
                .keys = in.C,
                .queries = in.B,
                .result = out.d_x,
                .skip = in.D,
                .initial = in.d_final_state,
                .final = out.d_initial_state,
                .saved = memory.d_states},
               memory.scan);
  kernels.differentiate(call, prepared,
                        {{{d_y, in.x, in.C, in.B, states, out.d_C}, {in.x, d_y, in.B, in.C, memory.d_states, out.d_B}}},
                        memory.terms);
  differentiate_steps(call, prepared, op, mamba::forward_inputs(in), d_y, memory.terms, memory.parts, out);
}

template <class O>
void run(const Call& call, const O& op, const Memory& memory, const EngineKernels& kernels) {
  const Inputs in = mamba::forward_inputs(call.inputs<O>());
  const auto [log_decay, state] = call.outputs<O>();
  prepare(call, memory.prepared, op, in, {});
  if (in.z) differentiate_gate(call, memory.prepared, in.z, in.x, memory.gated);
  kernels.scan(call, memory.prepared,
               {.reverse = std::is_same_v<O, Mamba2SummaryBackward>,
                .values = in.z ? memory.gated : in.x,
                .keys = in.B,
                .final = state},
               memory.scan);
  sum_log_decays(call, memory.prepared, log_decay);
}

std::optional<Refusal> refuse_saved_layout(const Node& node) {
  for (const auto* operands : {&node.inputs, &node.outputs}) {
    const auto saved = std::ranges::find(*operands, "saved_states", &Operand::name);
    if (saved != operands->end() && *saved &&
        (!saved->is_contiguous() || saved->alignment < TensorSpec::kFullAlignment))
      return refuse("saved_states is ", *saved, ", but it must be dense and aligned");
  }
  return {};
}

}  // namespace

Mamba2::Inputs<Operand> forward_inputs(const Problem& problem) {
  return with_op(problem, [&]<class O>(const O&) { return mamba::forward_inputs(problem.inputs<O>()); });
}

Mamba2 options_of(const Problem& problem) {
  return with_op(problem, [](const Mamba2& op) { return op; });
}

std::optional<Refusal> refuse_large(const Problem& problem) {
  constexpr int64_t kMost = INT32_MAX - 2 * kSpan, kMostBlocksPerHead = 32;
  const auto in = forward_inputs(problem);
  const mamba::Sizes s = mamba::sizes_of(in);
  const int64_t states =
      std::max(in.state_pool ? in.state_pool.shape[0] : 0, in.checkpoints ? in.checkpoints.shape[0] : 0);
  if (std::max(s.tokens, states) <= kMost && s.spans() + s.tokens / kSpan + 2 <= kMost / kMostBlocksPerHead / s.heads)
    return {};
  return refuse("it counts tokens, slots and blocks in 32 bits");
}

bool is_decode(const Problem& problem) {
  if (problem.nodes[0].op.name() != Mamba2::kName || options_of(problem).output_saved) return false;
  const auto in = problem.inputs<Mamba2>();
  const mamba::Sizes s = mamba::sizes_of(in);
  const Mamba2& op = problem.op<Mamba2>();
  if (s.tokens <= kMostDecodeTokens) return true;
  return s.packed ? takes_all_as_decodes(op, in, {s.sequences, s.tokens}) : serving_of(op, in).has_drafts();
}

bool is_mixed_batch(const Problem& problem) {
  return problem.nodes[0].op.name() == Mamba2::kName &&
         gives_spans_to_prompts_alone(problem.op<Mamba2>(), problem.inputs<Mamba2>());
}

Decision configure_passes(const Problem& problem, const EngineKernels& kernels) {
  if (const auto refusal = refuse_saved_layout(problem.nodes[0])) return *refusal;
  return with_op(problem, [&]<class O>(const O& op) -> Decision {
    const int processors = problem.device.processors;
    WorkspaceAllocator measured;
    const Memory unplaced(measured, op, problem.inputs<O>(), kernels, processors);
    const auto run_passes = [op, kernels, processors](const Call& call) {
      WorkspaceAllocator workspace(call.workspace());
      run(call, op, Memory(workspace, op, call.inputs<O>(), kernels, processors), kernels);
    };
    return Launch{.run = run_passes, .workspace_bytes = measured.bytes(), .detail = kernels.detail};
  });
}

void add_kernels(std::vector<Kernel>& kernels, Decision (*configure)(const Problem&)) {
  for (const std::string_view op :
       {Mamba2::kName, Mamba2Backward::kName, Mamba2Summary::kName, Mamba2SummaryBackward::kName})
    kernels.push_back({std::string(op), {op}, configure});
}

}  // namespace verglas::gpu::mamba2
