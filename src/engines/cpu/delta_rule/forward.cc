// The forward pass: each thread takes one head of one sequence through its chunks.
#include "engines/cpu/delta_rule/tasks.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {
namespace {

using Outputs = DeltaRule::Outputs<TensorView>;

struct Scratch {
  Scratch(Carver& carver, const DeltaRule& /*op*/, const delta::Sizes& sizes)
      : chunk(carver, sizes), state(carver, sizes.key_size, sizes.value_size) {}

  Chunk chunk;
  Matrix state;
};

void run_head(const Head& head, const DeltaRule::Inputs<TensorView>& in, const Outputs& out, Scratch& scratch) {
  const DeltaRule& op = head.job.op;
  auto& [chunk, state] = scratch;
  read_state(state, delta::key_first(in.initial_state, op), head.sequence, head.index, chunk.key_size,
             chunk.value_size);
  for (int64_t number = 0; number < head.chunks(); ++number) {
    chunk.prepare(head, number);
    chunk.solve(state, true);
    chunk.advance(state);
    for (int i = 0; i < chunk.rows; ++i) {
      const delta::Step& step = chunk.steps[i];
      if (step.out_head >= 0) write_row(chunk.o()[i], out.o, head.batch, step.token, step.out_head);
    }
  }
  write_state(state, delta::key_first(out.final_state, op), head.sequence, head.index);
}

}  // namespace

Decision configure_forward(const Problem& problem) { return launch_by_head<DeltaRule, Scratch>(problem, run_head); }

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
