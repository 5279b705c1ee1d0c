// The forward pass: each thread takes one head of one sequence through its chunks.
#include "engines/cpu/delta_rule/tasks.h"
#include "ops/places.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {
namespace {

using Outputs = DeltaRule::Outputs<TensorView>;

struct Scratch {
  Scratch(WorkspaceAllocator& allocator, const DeltaRule& op, const delta::Sizes& sizes)
      : chunk(allocator, sizes),
        state(allocator, sizes.key_size, sizes.value_size),
        transposed(allocator, op.state_v_first ? sizes.value_size : 0, sizes.key_size) {}

  Chunk chunk;
  Matrix state, transposed;
};

void run_head(const Head& head, const DeltaRule::Inputs<TensorView>& in, const Outputs& out, Scratch& scratch) {
  const DeltaRule& op = head.params.op;
  const delta::Sizes& s = head.params.sizes;
  Chunk& chunk = scratch.chunk;
  const int64_t per_token = head.params.steps.per_token();
  const Places places(op, in, in.q.shape[1], out.final_state, head.sequence);
  // For a few tokens it does not pay to transpose a V-first state.
  const bool is_short = head.end - head.begin <= kMostDecodeTokens * per_token && !op.batch_invariant;
  const bool transposed = op.state_v_first && (is_short || places.has_drafts());
  const Matrix state = transposed ? scratch.transposed : scratch.state;
  const auto oriented = [&](const TensorView& states) { return transposed ? states : delta::key_first(states, op); };
  if (places.is_padding()) {
    if (head.index == 0) host::clear_tokens(out.o, {head.batch, head.begin / per_token, head.end / per_token});
    return;
  }
  const auto store = [&](const Places::Place& place) {
    write_state(state, oriented(place.states), place.slot, head.index);
  };
  const auto load_before = [&](int64_t token) {
    if (const auto place = places.before(token)) {
      read_state(state, oriented(place->states), place->slot, head.index, transposed ? s.value_size : s.key_size,
                 transposed ? s.key_size : s.value_size);
    }
  };
  load_before(0);
  for (int64_t done = 0; head.begin + done < head.end;) {
    if (done > 0 && done % per_token == 0) load_before(done / per_token);
    // A draft needs the state after each token. Checkpoints fall on the ends of chunks as it is.
    chunk.prepare(head, done, places.has_drafts() ? per_token - done % per_token : kChunk);
    if (transposed) {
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
