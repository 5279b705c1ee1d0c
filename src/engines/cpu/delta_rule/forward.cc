// The forward pass: each thread takes one head of one sequence through its chunks.
#include "engines/cpu/delta_rule/tasks.h"
#include "ops/places.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {
namespace {

using Outputs = DeltaRule::Outputs<TensorView>;

struct Scratch {
  Scratch(WorkspaceAllocator& allocator, const DeltaRule& op, const delta::Sizes& sizes)
      : chunk(allocator, sizes),
        transposed(op.state_v_first && delta::is_decode(sizes) && !op.batch_invariant),
        lines(transposed ? sizes.value_size : sizes.key_size),
        width(transposed ? sizes.key_size : sizes.value_size),
        state(allocator, lines, width) {}

  Chunk chunk;
  /// A decode call keeps V-first states as they are stored.
  bool transposed;
  int64_t lines, width;
  Matrix state;
};

void run_head(const Head& head, const DeltaRule::Inputs<TensorView>& in, const Outputs& out, Scratch& scratch) {
  const DeltaRule& op = head.params.op;
  Chunk& chunk = scratch.chunk;
  const Matrix state = scratch.state;
  const auto oriented = [&](const TensorView& states) {
    return scratch.transposed ? states : delta::key_first(states, op);
  };
  const int64_t per_token = head.params.steps.per_token();
  const Places places(op, in, in.q.shape[1], out.final_state, head.sequence);
  if (places.is_padding()) {
    if (head.index == 0) host::clear_tokens(out.o, {head.batch, head.begin / per_token, head.end / per_token});
    return;
  }
  const auto store = [&](const Places::Place& place) {
    write_state(state, oriented(place.states), place.slot, head.index);
  };
  const Places::Place initial = places.initial();
  read_state(state, oriented(initial.states), initial.slot, head.index, scratch.lines, scratch.width);
  for (int64_t done = 0; head.begin + done < head.end;) {
    // A draft needs the state after each token. Checkpoints fall on the ends of chunks as it is.
    chunk.prepare(head, done, in.num_accepted_tokens ? per_token - done % per_token : kChunk);
    if (scratch.transposed) {
      chunk.recur_transposed(state);
    } else {
      chunk.solve(state, true);
      chunk.advance(state);
    }
    for (int i = 0; i < chunk.rows; ++i) {
      const delta::Step& step = chunk.steps[i];
      if (step.out_head >= 0) write_row(chunk.o()[i], out.o, head.batch, step.token, step.out_head);
    }
    done += chunk.rows;
    if (done % per_token == 0) store(places.after(done / per_token));
  }
  store(places.final());
}

}  // namespace

Decision configure_forward(const Problem& problem) { return launch_by_head<DeltaRule, Scratch>(problem, run_head); }

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
