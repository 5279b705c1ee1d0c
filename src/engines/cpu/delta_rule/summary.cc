// The segment summaries: the forward and the backward recurrence of the state alone.
#include "engines/cpu/delta_rule/gradients.h"
#include "engines/cpu/delta_rule/tasks.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {
namespace {

struct Scratch {
  Scratch(WorkspaceAllocator& allocator, const DeltaRule& /*op*/, const delta::Sizes& sizes)
      : chunk(allocator, sizes),
        gradients(allocator, sizes),
        state(allocator, sizes.key_size, sizes.value_size),
        transition(allocator, sizes.key_size, sizes.key_size) {}

  Chunk chunk;
  Gradients gradients;
  Matrix state, transition;
};

void summarise(const Head& head, const DeltaRuleSummary::Inputs<TensorView>& /*in*/,
               const DeltaRuleSummary::Outputs<TensorView>& out, Scratch& scratch) {
  auto& [chunk, gradients, state, transition] = scratch;
  for (int64_t i = 0; i < chunk.key_size; ++i) {
    fill_row(state[i], chunk.value_size, 0);
    fill_row(transition[i], chunk.key_size, 0);
    transition[i][i] = 1;
  }
  for (int64_t number = 0; number < head.chunks(); ++number) {
    chunk.prepare(head, number * kChunk);
    for (const bool with_values : {true, false}) {
      chunk.solve(with_values ? state : transition, false, with_values);
      chunk.advance(with_values ? state : transition, with_values);
    }
  }
  write_state(state, delta::key_first(out.state, head.params.op), head.sequence, head.index);
  write_state(transition, delta::key_first(out.transition, head.params.op), head.sequence, head.index);
}

void summarise_backward(const Head& head, const DeltaRuleSummaryBackward::Inputs<TensorView>& in,
                        const DeltaRuleSummaryBackward::Outputs<TensorView>& out, Scratch& scratch) {
  auto& [chunk, gradients, d_state, transition] = scratch;
  for (int64_t i = 0; i < chunk.key_size; ++i) fill_row(d_state[i], chunk.value_size, 0);
  for (int64_t number = head.chunks() - 1; number >= 0; --number) {
    chunk.prepare(head, number * kChunk);
    gradients.solve(head, chunk, in.d_o, d_state);
    gradients.retreat(chunk, d_state);
  }
  write_state(d_state, delta::key_first(out.d_state, head.params.op), head.sequence, head.index);
}

}  // namespace

Decision configure_summary(const Problem& problem) {
  return launch_by_head<DeltaRuleSummary, Scratch>(problem, summarise);
}

Decision configure_summary_backward(const Problem& problem) {
  return launch_by_head<DeltaRuleSummaryBackward, Scratch>(problem, summarise_backward);
}

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
