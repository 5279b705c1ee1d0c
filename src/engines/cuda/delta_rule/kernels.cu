// Configures the delta rule's kernels, and lays out their workspace.
#include "device/delta_rule/route.h"
#include "device/launch.cuh"
#include "device/sum_parts.h"
#include "engines/cuda/delta_rule/scan.cuh"
#include "engines/cuda/engine.h"
#include "host/workspace_allocator.h"

namespace verglas::cuda_engine {
namespace delta_rule {
namespace {

using Inputs = DeltaRule::Inputs<TensorView>;

// The most blocks of 16 columns in a state.
constexpr int64_t kMostSlices = DeltaRule::kMaxValueSize / 16;

using RunScans = std::function<void(const Scans&)>;

// Each needs the arrays of those before it, and more.
enum class Needs : uint8_t { forward, backward_scan, gradients };

template <class Operands>
Chunks allocate(WorkspaceAllocator& allocator, const DeltaRule& op, const Operands& in, Needs needs) {
  const delta::Sizes s = delta::sizes_of(in);
  const int64_t steps = s.tokens * delta::Steps(op, s).per_token();
  const int key_blocks = s.key_size <= 64 ? 4 : s.key_size <= 128 ? 8 : 16;
  Chunks chunks{ChunkNumbering(s, steps, static_cast<bool>(in.cu_seqlens), kChunk)};
  chunks.prepared = {in.q.dtype == DType::bfloat16 ? 1 : 2, key_blocks, !delta::has_vector_gate(op.variant)};
  chunks.value_blocks = static_cast<int>(gpu::ceil_div(s.value_size, 16));
  const auto take = [&](int64_t item_bytes) {
    return Items{allocator.allocate<char>(chunks.count * s.v_heads * item_bytes), item_bytes};
  };
  const int64_t column_bytes = chunks.value_blocks * chunks.prepared.block_bytes();
  chunks.prepared_chunks = take(chunks.prepared.bytes());
  chunks.z = take(2 * column_bytes);
  if (needs >= Needs::backward_scan) chunks.d_o = take(2 * column_bytes);
  if (needs < Needs::gradients) return chunks;
  if (chunks.prepared.scalar_gate) chunks.pairs = take(kPairKinds * kPairBytes);
  chunks.d_z = take(2 * column_bytes);
  chunks.states = take(key_blocks * column_bytes);
  chunks.d_states = take(key_blocks * column_bytes);
  if (op.use_gate_in_kernel) {
    chunks.parameter_parts =
        allocator.allocate<float>(chunks.count * parameter_columns(s, delta::has_bias_by_channel(in)));
  }
  return chunks;
}

Refusal too_many_blocks(int64_t items) {
  return refuse("the call has ", items, " items of work, but a launch holds at most ", INT32_MAX / kMostSlices);
}

// The merge does not serve a summary's transition, and a scan counts checkpoints from the start of its split.
template <class O>
bool may_split(const DeltaRule& op, const typename O::template Inputs<Operand>& in) {
  if constexpr (std::is_same_v<O, DeltaRule>) {
    if (in.checkpoints || in.checkpoint_offsets) return false;
  }
  return !std::is_same_v<O, DeltaRuleSummary> && !op.batch_invariant;
}

// A chunked kernel for op O. `finish(op, inputs, outputs, call, params, chunks, run_scans)` runs what follows
// `prepare`.
template <class O, class Finish>
Kernel chunked_kernel(Needs needs, int scans, Finish finish) {
  const auto configure = [=](const Problem& problem) -> Decision {
    const DeltaRule& op = problem.op<O>();
    const delta::Sizes sizes = delta::sizes_of(problem.inputs<O>());
    WorkspaceAllocator measure;
    const Chunks layout = allocate(measure, op, problem.inputs<O>(), needs);
    const int64_t items = std::max(layout.count, sizes.sequences) * sizes.v_heads;
    if (items > INT32_MAX / kMostSlices) return too_many_blocks(items);
    const ScanShape shape = shape_scans(problem.device, sizes, sizes.tokens * delta::Steps(op, sizes).per_token(),
                                        static_cast<bool>(problem.inputs<O>().cu_seqlens), layout.prepared, scans,
                                        may_split<O>(op, problem.inputs<O>()));
    const auto allocate_summaries = [=](WorkspaceAllocator& allocator) {
      return std::array{Summaries(allocator, sizes, shape.splits),
                        Summaries(allocator, sizes, scans > 1 ? shape.splits : Splits{})};
    };
    allocate_summaries(measure);
    const auto run = [=](const Call& call) {
      const auto in = call.inputs<O>();
      WorkspaceAllocator allocator(call.workspace());
      const Chunks chunks = allocate(allocator, op, in, needs);
      Params params(op, delta::shared_inputs(in));
      if constexpr (requires { in.d_o; }) params.rows[kO] = Rows(in.d_o);
      prepare(call, params, chunks);
      finish(op, in, call.outputs<O>(), call, params, chunks,
             [&, summaries = allocate_summaries(allocator)](const Scans& each) {
               scan(call, params, chunks, each, shape, summaries);
             });
    };
    return Launch{
        .run = run,
        .workspace_bytes = measure.bytes(),
        .detail = concat("chunks of ", kChunk, ", ", layout.prepared.planes == 1 ? "bfloat16" : "split bfloat16",
                         " MMAs, ", 16 * shape.consumers, " of V in each block",
                         shape.splits.length > 0 ? concat(", splits of ", shape.splits.length) : "")};
  };
  return {std::string(O::kName), {O::kName}, configure};
}

void finish_forward(const DeltaRule& op, const Inputs& in, const DeltaRule::Outputs<TensorView>& out, const Call& call,
                    Params& params, const Chunks& /*chunks*/, const RunScans& run_scans) {
  params.rows[kO] = Rows(out.o);
  clear_padding(call, params, kO, kO);
  run_scans({.each = {{.writes_output = true, .ends = Ends(op, in, out.final_state)}}});
  // This engine saves no states. `hopper` marks its own in their first word, and an old mark must not stay there.
  if (out.saved_states && out.saved_states.elements() > 0) {
    const gpu::DeviceGuard guard(call.device());
    gpu::check(cudaMemsetAsync(out.saved_states.data, 0, sizeof(uint32_t), static_cast<cudaStream_t>(call.stream())),
               "clearing saved_states");
  }
}

void finish_backward(const DeltaRule& op, const DeltaRuleBackward::Inputs<TensorView>& in,
                     const DeltaRuleBackward::Outputs<TensorView>& out, const Call& call, Params& params,
                     const Chunks& chunks, const RunScans& run_scans) {
  int kind = kDq;
  for (const TensorView& x : {out.d_q, out.d_k, out.d_v, out.d_g, out.d_b ? out.d_b : out.d_beta, out.d_w})
    params.rows[kind++] = Rows(x);
  clear_padding(call, params, kDq, kDw);
  const Scan states{.keeps = true, .ends = Ends(op, in.initial_state, {})};
  const Scan gradients{.backward = true, .keeps = true, .ends = Ends(op, in.d_final_state, out.d_initial_state)};
  run_scans({.each = {states, gradients}, .count = 2});
  differentiate(call, params, chunks);
  const int64_t columns = parameter_columns(params.sizes, params.bias_by_channel);
  const TensorView d_bias = params.bias_by_channel ? delta::by_channel(out.d_dt_bias, params.sizes) : out.d_dt_bias;
  if (out.d_A_log || d_bias) {
    gpu::sum_parts(call, chunks.parameter_parts + (out.d_A_log ? 0 : params.sizes.v_heads), chunks.count, columns,
                   {out.d_A_log, d_bias});
  }
}

void finish_summary(const DeltaRule& op, const DeltaRuleSummary::Inputs<TensorView>& /*in*/,
                    const DeltaRuleSummary::Outputs<TensorView>& out, const Call& /*call*/, Params& /*params*/,
                    const Chunks& /*chunks*/, const RunScans& run_scans) {
  const Scan transition{.transition = true, .ends = Ends(op, TensorView(), out.transition)};
  run_scans({.each = {{.ends = Ends(op, TensorView(), out.state)}, transition}, .count = 2});
}

void finish_summary_backward(const DeltaRule& op, const DeltaRuleSummaryBackward::Inputs<TensorView>& /*in*/,
                             const DeltaRuleSummaryBackward::Outputs<TensorView>& out, const Call& /*call*/,
                             Params& /*params*/, const Chunks& /*chunks*/, const RunScans& run_scans) {
  run_scans({.each = {{.backward = true, .ends = Ends(op, TensorView(), out.d_state)}}});
}

Kernel chunked_forward() {
  Kernel kernel = chunked_kernel<DeltaRule>(Needs::forward, 1, finish_forward);
  kernel.configure = [configure = kernel.configure](const Problem& problem) {
    return configure_chunks_or_mixed(problem, configure);
  };
  return kernel;
}

}  // namespace
}  // namespace delta_rule

void add_delta_rule(std::vector<Kernel>& kernels) {
  using namespace delta_rule;
  kernels.push_back(chunked_forward());
  kernels.push_back(chunked_kernel<DeltaRuleBackward>(Needs::gradients, 2, finish_backward));
  kernels.push_back(chunked_kernel<DeltaRuleSummary>(Needs::forward, 2, finish_summary));
  kernels.push_back(chunked_kernel<DeltaRuleSummaryBackward>(Needs::backward_scan, 1, finish_summary_backward));
}

}  // namespace verglas::cuda_engine
