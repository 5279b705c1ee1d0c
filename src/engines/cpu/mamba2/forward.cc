// The forward pass and the summaries: each thread takes a task of heads through its chunks.
#include "engines/cpu/mamba2/chunk.h"
#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/workers.h"
#include "host/tokens.h"
#include "ops/places.h"

namespace verglas::cpu::VERGLAS_ISA {
namespace mamba2 {
namespace {

constexpr int64_t kMostHeads = 8;

struct Scratch {
  Scratch(WorkspaceAllocator& allocator, const mamba::Sizes& sizes, int64_t heads)
      : chunk(allocator, sizes), states(allocator, heads * sizes.head_size, sizes.state_size) {}

  Chunk chunk;
  Matrix states;
};

void run_chunk(const Task& task, const TensorView& y, Chunk& chunk, Matrix states) {
  const bool recurs = chunk.rows <= kMostDecodeTokens;
  chunk.read(chunk.c, task.in.C, task.group);
  if (!recurs) chunk.prepare_y();
  task.each_head(states, [&](int64_t head, Matrix state) {
    chunk.select_head(task, head);
    if (recurs) {
      chunk.recur(state);
    } else {
      chunk.compute_y(state);
      chunk.advance(state, chunk.x, chunk.weights, chunk.b);
    }
    chunk.apply_gate(chunk.y, task.in.z, head);
    chunk.write(chunk.y, y, head);
  });
}

void run_task(const Task& task, const Mamba2::Outputs<TensorView>& out, Scratch& scratch) {
  const Places places(task.op, task.in, task.sizes.tokens, out.final_state, task.sequence);
  if (places.is_padding()) {
    if (task.first_head == 0) host::clear_tokens(out.y, task.tokens);
    return;
  }
  const auto store = [&](const Places::Place& place) { task.write_states(scratch.states, place.states, place.slot); };
  const auto load_before = [&](int64_t token) {
    if (const auto place = places.before(token)) task.read_states(scratch.states, place->states, place->slot);
  };
  load_before(0);
  for (int64_t done = 0; done < task.length();) {
    if (done > 0) load_before(done);
    // A draft needs the state after each token. Checkpoints fall on the ends of chunks as it is.
    scratch.chunk.select(task, done, places.has_drafts() ? 1 : kChunk);
    if (scratch.chunk.starts_anew) task.clear_states(scratch.states);
    run_chunk(task, out.y, scratch.chunk, scratch.states);
    store(places.after(done += scratch.chunk.rows));
  }
  store(places.final());
}

// In reverse, x holds d_y and B holds C.
void summarize(const Task& task, bool reverse, const TensorView& log_decay, const TensorView& result,
               Scratch& scratch) {
  Chunk& chunk = scratch.chunk;
  task.clear_states(scratch.states);
  double sums[kMostHeads] = {};
  for (int64_t i = 0; i < task.chunks(); ++i) {
    chunk.select(task, (reverse ? task.chunks() - 1 - i : i) * kChunk);
    task.each_head(scratch.states, [&](int64_t head, Matrix state) {
      chunk.select_head(task, head);
      chunk.apply_gate(chunk.x, task.in.z, head);
      chunk.advance(state, chunk.x, reverse ? chunk.from_start : chunk.weights, chunk.b);
      sums[head - task.first_head] += chunk.log_decays[chunk.rows - 1];
    });
  }
  for (int64_t i = 0; i < task.heads; ++i) host::put(log_decay, sums[i], task.sequence, task.first_head + i);
  task.write_states(scratch.states, result, task.sequence);
}

void run_task(const Task& task, const Mamba2Summary::Outputs<TensorView>& out, Scratch& scratch) {
  summarize(task, false, out.log_decay, out.state, scratch);
}

void run_task(const Task& task, const Mamba2SummaryBackward::Outputs<TensorView>& out, Scratch& scratch) {
  summarize(task, true, out.log_decay, out.d_state, scratch);
}

template <class O>
Decision configure(const Problem& problem) {
  const mamba::Sizes s = mamba::sizes_of(mamba::forward_inputs(problem.inputs<O>()));
  // The results do not depend on the size of a task. Each thread gets a few, and a decode step has nothing to share.
  const int64_t most = s.tokens <= kMostDecodeTokens ? 1 : kMostHeads;
  const int64_t heads = std::clamp<int64_t>(s.sequences * s.heads / 2 / problem.device.processors, 1, most);
  const Workers<Scratch, mamba::Sizes, int64_t> workers(problem.device, Task::count(s, heads), s, heads);
  const auto run = [op = problem.op<O>(), s, heads, workers](const Call& call) {
    const Inputs in = mamba::forward_inputs(call.inputs<O>());
    const auto out = call.outputs<O>();
    if constexpr (requires { out.y; }) host::clear_unused_tokens(out.y, in.cu_seqlens, s.tokens);
    workers.run(call.workspace(),
                [&](int64_t index, Scratch& scratch) { run_task(Task(op, in, index, heads), out, scratch); });
  };
  return Launch{.run = run, .workspace_bytes = workers.bytes(), .detail = concat(kIsaName, ", chunks of ", kChunk)};
}

}  // namespace
}  // namespace mamba2

void add_mamba2(std::vector<Kernel>& kernels) {
  kernels.push_back({"mamba2", {Mamba2::kName}, mamba2::configure<Mamba2>});
  kernels.push_back({"mamba2_backward", {Mamba2Backward::kName}, mamba2::configure_backward});
  kernels.push_back({"mamba2_summary", {Mamba2Summary::kName}, mamba2::configure<Mamba2Summary>});
  kernels.push_back(
      {"mamba2_summary_backward", {Mamba2SummaryBackward::kName}, mamba2::configure<Mamba2SummaryBackward>});
}

}  // namespace verglas::cpu::VERGLAS_ISA
