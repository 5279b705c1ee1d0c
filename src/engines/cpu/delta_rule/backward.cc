// The backward pass. A scan forward keeps the state at the start of each span of chunks. Then, from the last span to
// the first, the states inside the span are rebuilt and used while they are still in the cache.
#include "engines/cpu/delta_rule/tasks.h"
#include "engines/cpu/delta_rule/writer.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {
namespace {

using Inputs = DeltaRuleBackward::Inputs<TensorView>;
using Outputs = DeltaRuleBackward::Outputs<TensorView>;

// In chunks.
constexpr int kSpan = 8;

struct Scratch {
  Scratch(WorkspaceAllocator& allocator, const DeltaRule& op, const delta::Sizes& sizes)
      : gradients(allocator, sizes),
        writer(allocator, op, sizes),
        d_state(allocator, sizes.key_size, sizes.value_size),
        states(allocator, kSpan * sizes.key_size, sizes.value_size),
        kept(allocator, sizes.tokens * delta::Steps(op, sizes).per_token() / (kSpan * kChunk) * sizes.key_size,
             sizes.value_size) {
    for (Chunk& chunk : chunks) chunk = Chunk(allocator, sizes);
  }

  Chunk chunks[kSpan];
  Gradients gradients;
  Writer writer;
  Matrix d_state;
  // States one above the other: those that enter the chunks of one span, and those that enter each span but the last.
  Matrix states, kept;
};

void copy_state(Matrix to, Matrix from, int64_t rows) { std::copy_n(from.data, rows * from.stride, to.data); }

// Leaves the state that enters the last span at the top of `states`.
void keep_states(const Head& head, int64_t last_span, Scratch& scratch) {
  const auto& [op, in, sizes, steps] = head.params;
  const int64_t keys = sizes.key_size;
  read_state(scratch.states, delta::key_first(in.initial_state, op), head.sequence, head.index, keys, sizes.value_size);
  for (int64_t number = 0; number < last_span * kSpan; ++number) {
    if (number % kSpan == 0) copy_state(scratch.kept.from(number / kSpan * keys), scratch.states, keys);
    scratch.chunks[0].prepare(head, number * kChunk);
    scratch.chunks[0].solve(scratch.states, false);
    scratch.chunks[0].advance(scratch.states);
  }
}

void undo_span(const Head& head, int64_t span, const Inputs& in, const Outputs& out, Matrix parameters,
               Scratch& scratch) {
  auto& [chunks, gradients, writer, d_state, states, kept] = scratch;
  const int64_t keys = head.params.sizes.key_size, count = std::min<int64_t>(kSpan, head.chunks() - span * kSpan);
  for (int i = 0; i < count; ++i) {
    chunks[i].prepare(head, (span * kSpan + i) * kChunk);
    chunks[i].solve(states.from(i * keys), false);
    if (i + 1 == count) break;
    copy_state(states.from((i + 1) * keys), states.from(i * keys), keys);
    chunks[i].advance(states.from((i + 1) * keys));
  }
  for (int64_t i = count - 1; i >= 0; --i) {
    gradients.solve(head, chunks[i], in.d_o, d_state);
    gradients.differentiate(chunks[i], states.from(i * keys), d_state);
    gradients.retreat(chunks[i], d_state);
    writer.write(head, chunks[i], gradients, out, parameters);
  }
}

void run_head(const Head& head, const Inputs& in, const Outputs& out, Matrix parameters, Scratch& scratch) {
  const DeltaRule& op = head.params.op;
  const int64_t keys = head.params.sizes.key_size, last_span = (head.chunks() + kSpan - 1) / kSpan - 1;
  for (int row = 0; op.use_gate_in_kernel && row < 2; ++row) fill_row(parameters[row], keys, 0);
  keep_states(head, last_span, scratch);
  read_state(scratch.d_state, delta::key_first(in.d_final_state, op), head.sequence, head.index, keys,
             head.params.sizes.value_size);
  for (int64_t span = last_span; span >= 0; --span) {
    if (span < last_span) copy_state(scratch.states, scratch.kept.from(span * keys), keys);
    undo_span(head, span, in, out, parameters, scratch);
  }
  write_state(scratch.d_state, delta::key_first(out.d_initial_state, op), head.sequence, head.index);
}

// Two rows for each head of each sequence, if the gate has parameters.
Matrix parameter_parts(WorkspaceAllocator& allocator, const DeltaRule& op, const delta::Sizes& sizes) {
  return {allocator, op.use_gate_in_kernel ? 2 * sizes.sequences * sizes.v_heads : 0, sizes.key_size};
}

// Sums every other row of `parts` over the sequences, and over the channels if they share the parameter.
void write_parameter(const Params& params, Matrix parts, const TensorView& gradient) {
  const delta::Sizes& sizes = params.sizes;
  const TensorView target = delta::by_channel(gradient, sizes);
  const int64_t width = params.in.g.rank() == 4 ? sizes.key_size : 1;
  for (int64_t head = 0; target && head < sizes.v_heads; ++head) {
    double sum = 0;
    for (int64_t c = 0; c < width; ++c) {
      if (target.strides[1] != 0) sum = 0;
      for (int64_t n = 0; n < sizes.sequences; ++n) sum += parts[2 * (n * sizes.v_heads + head)][c];
      host::put(target, sum, head, c);
    }
  }
}

}  // namespace

Decision configure_backward(const Problem& problem) {
  const DeltaRule& op = problem.op<DeltaRuleBackward>();
  const delta::Sizes sizes = delta::sizes_of(problem.inputs<DeltaRuleBackward>());
  const Workers<Scratch, DeltaRule, delta::Sizes> workers(problem.device, sizes.sequences * sizes.k_heads, op, sizes);
  WorkspaceAllocator shared;
  parameter_parts(shared, op, sizes);
  const auto run = [op, workers](const Call& call) {
    const auto in = call.inputs<DeltaRuleBackward>();
    const auto out = call.outputs<DeltaRuleBackward>();
    const Params params(op, delta::shared_inputs(in));
    WorkspaceAllocator allocator(call.workspace() + workers.bytes());
    const Matrix parts = parameter_parts(allocator, op, params.sizes);
    for (const TensorView& x : {out.d_q, out.d_k, out.d_v, out.d_g, out.d_beta, out.d_b, out.d_w})
      host::clear_unused_tokens(x, in.cu_seqlens, params.sizes.tokens);
    workers.run(call.workspace(), [&](int64_t task, Scratch& scratch) {
      const int64_t group = params.steps.k_group(), heads = params.sizes.v_heads;
      for (int64_t i = task * group; i < (task + 1) * group; ++i) {
        run_head(Head(params, i / heads, i % heads), in, out, parts.from(op.use_gate_in_kernel ? 2 * i : 0), scratch);
      }
    });
    write_parameter(params, parts, out.d_A_log);
    write_parameter(params, parts.from(1), out.d_dt_bias);
  };
  return Launch{.run = run, .workspace_bytes = workers.bytes() + shared.bytes(), .detail = detail()};
}

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
