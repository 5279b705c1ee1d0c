// Configures the delta rule's kernels, and lays out their workspace.
#include "device/sum_parts.h"
#include "engines/cuda/delta_rule/sweeps.cuh"
#include "engines/cuda/engine.h"
#include "host/carver.h"

namespace verglas::cuda_engine {
namespace delta_rule {
namespace {

using Inputs = DeltaRule::Inputs<TensorView>;

// The most blocks of 16 columns in a state.
constexpr int64_t kMostSlices = DeltaRule::kMaxValueSize / 16;

using RunSweeps = std::function<void(const Sweeps&)>;

// Each needs the arrays of those before it, and more.
enum class Needs : uint8_t { forward, backward_sweep, gradients };

template <class Operands>
Chunks carve(Carver& carver, const DeltaRule& op, const Operands& in, Needs needs) {
  const delta::Sizes s = delta::sizes_of(in);
  const int64_t steps = s.tokens * delta::Steps(op, s).per_token();
  const int key_blocks = s.key_size <= 64 ? 4 : s.key_size <= 128 ? 8 : 16;
  Chunks chunks{Runs(s, steps, static_cast<bool>(in.cu_seqlens), kChunk)};
  chunks.record = {in.q.dtype == DType::bfloat16 ? 1 : 2, key_blocks, !delta::has_vector_gate(op.variant)};
  chunks.value_blocks = static_cast<int>(gpu::ceil_div(s.value_size, 16));
  const auto take = [&](int64_t item_bytes) {
    return Items{carver.take<char>(chunks.count * s.v_heads * item_bytes), item_bytes};
  };
  const int64_t column_bytes = chunks.value_blocks * chunks.record.block_bytes();
  chunks.records = take(chunks.record.bytes());
  chunks.z = take(2 * column_bytes);
  if (needs >= Needs::backward_sweep) chunks.d_o = take(2 * column_bytes);
  if (needs < Needs::gradients) return chunks;
  if (chunks.record.scalar_gate) chunks.pairs = take(kPairKinds * kPairBytes);
  chunks.d_z = take(2 * column_bytes);
  chunks.states = take(key_blocks * column_bytes);
  chunks.d_states = take(key_blocks * column_bytes);
  if (op.use_gate_in_kernel) {
    chunks.parameter_parts = carver.take<float>(chunks.count * parameter_columns(s, delta::has_bias_by_channel(in)));
  }
  return chunks;
}

Refusal too_many_blocks(int64_t items) {
  return refuse("the call has ", items, " pieces of work, but a launch holds at most ", INT32_MAX / kMostSlices);
}

// A transition has no fold, and checkpoints are counted from the start of a piece.
template <class O>
bool may_cut(const DeltaRule& op) {
  return !std::is_same_v<O, DeltaRuleSummary> && !op.batch_invariant && !op.checkpoint_every_n_tokens;
}

// A chunked kernel for op O. `finish(op, inputs, outputs, call, job, chunks, run_sweeps)` runs what follows `prepare`.
template <class O, class Finish>
Kernel chunked_kernel(Needs needs, int sweeps, Finish finish) {
  const auto configure = [=](const Problem& problem) -> Decision {
    const DeltaRule& op = problem.op<O>();
    const delta::Sizes sizes = delta::sizes_of(problem.inputs<O>());
    Carver measure;
    const Chunks layout = carve(measure, op, problem.inputs<O>(), needs);
    const int64_t items = std::max(layout.count, sizes.sequences) * sizes.v_heads;
    if (items > INT32_MAX / kMostSlices) return too_many_blocks(items);
    const SweepShape shape =
        shape_sweeps(problem.device, sizes, sizes.tokens * delta::Steps(op, sizes).per_token(),
                     static_cast<bool>(problem.inputs<O>().cu_seqlens), layout.record, sweeps, may_cut<O>(op));
    const auto carve_summaries = [=](Carver& carver) {
      return std::array{Summaries(carver, sizes, shape.pieces),
                        Summaries(carver, sizes, sweeps > 1 ? shape.pieces : Pieces{})};
    };
    carve_summaries(measure);
    const auto run = [=](const Call& call) {
      const auto in = call.inputs<O>();
      Carver carver(call.workspace());
      const Chunks chunks = carve(carver, op, in, needs);
      Job job(op, delta::shared_inputs(in));
      if constexpr (requires { in.d_o; }) job.rows[kO] = Rows(in.d_o);
      prepare(call, job, chunks);
      finish(op, in, call.outputs<O>(), call, job, chunks,
             [&, summaries = carve_summaries(carver)](const Sweeps& each) {
               sweep(call, job, chunks, each, shape, summaries);
             });
    };
    return Launch{
        .run = run,
        .workspace_bytes = measure.bytes(),
        .detail = concat("chunks of ", kChunk, ", ", layout.record.planes == 1 ? "bfloat16" : "split bfloat16",
                         " products, ", 16 * shape.carriers, " of V in each block",
                         shape.pieces.length > 0 ? concat(", pieces of ", shape.pieces.length) : "")};
  };
  return {std::string(O::kName), {O::kName}, configure};
}

void finish_forward(const DeltaRule& op, const Inputs& in, const DeltaRule::Outputs<TensorView>& out, const Call& call,
                    Job& job, const Chunks& /*chunks*/, const RunSweeps& run_sweeps) {
  job.rows[kO] = Rows(out.o);
  clear_padding(call, job, kO, kO);
  run_sweeps({.each = {{.writes_output = true, .ends = Ends(op, in, out.final_state)}}});
}

void finish_backward(const DeltaRule& op, const DeltaRuleBackward::Inputs<TensorView>& in,
                     const DeltaRuleBackward::Outputs<TensorView>& out, const Call& call, Job& job,
                     const Chunks& chunks, const RunSweeps& run_sweeps) {
  int kind = kDq;
  for (const TensorView& x : {out.d_q, out.d_k, out.d_v, out.d_g, out.d_b ? out.d_b : out.d_beta, out.d_w})
    job.rows[kind++] = Rows(x);
  clear_padding(call, job, kDq, kDw);
  const Sweep states{.keeps = true, .ends = Ends(op, in.initial_state, {})};
  const Sweep gradients{.backward = true, .keeps = true, .ends = Ends(op, in.d_final_state, out.d_initial_state)};
  run_sweeps({.each = {states, gradients}, .count = 2});
  differentiate(call, job, chunks);
  const int64_t columns = parameter_columns(job.sizes, job.bias_by_channel);
  const TensorView d_bias = job.bias_by_channel ? delta::by_channel(out.d_dt_bias, job.sizes) : out.d_dt_bias;
  if (out.d_A_log || d_bias) {
    gpu::sum_parts(call, chunks.parameter_parts + (out.d_A_log ? 0 : job.sizes.v_heads), chunks.count, columns,
                   {out.d_A_log, d_bias});
  }
}

void finish_summary(const DeltaRule& op, const DeltaRuleSummary::Inputs<TensorView>& /*in*/,
                    const DeltaRuleSummary::Outputs<TensorView>& out, const Call& /*call*/, Job& /*job*/,
                    const Chunks& /*chunks*/, const RunSweeps& run_sweeps) {
  const Sweep transition{.transition = true, .ends = Ends(op, TensorView(), out.transition)};
  run_sweeps({.each = {{.ends = Ends(op, TensorView(), out.state)}, transition}, .count = 2});
}

void finish_summary_backward(const DeltaRule& op, const DeltaRuleSummaryBackward::Inputs<TensorView>& /*in*/,
                             const DeltaRuleSummaryBackward::Outputs<TensorView>& out, const Call& /*call*/,
                             Job& /*job*/, const Chunks& /*chunks*/, const RunSweeps& run_sweeps) {
  run_sweeps({.each = {{.backward = true, .ends = Ends(op, TensorView(), out.d_state)}}});
}

Kernel chunked_forward() {
  Kernel kernel = chunked_kernel<DeltaRule>(Needs::forward, 1, finish_forward);
  kernel.configure = [configure = kernel.configure](const Problem& problem) -> Decision {
    if (problem.inputs<DeltaRule>().num_accepted_tokens) return refuse("it has no state after each speculative token");
    return configure(problem);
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
  kernels.push_back(chunked_kernel<DeltaRuleSummaryBackward>(Needs::backward_sweep, 1, finish_summary_backward));
}

}  // namespace verglas::cuda_engine
