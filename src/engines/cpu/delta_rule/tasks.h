// What the delta-rule kernels share: threads with their own scratch, and the zeros of tokens in no sequence.
#pragma once

#include "engines/cpu/delta_rule/chunk.h"
#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/parallel.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {

/// Runs `tasks` tasks, each with a `Scratch(allocator, op, sizes)` allocated from its thread's part of the workspace.
template <class Scratch>
class Workers {
 public:
  Workers(const Problem& problem, const DeltaRule& op, const delta::Sizes& sizes, int64_t tasks)
      : tasks_(tasks), threads_(static_cast<int>(std::clamp<int64_t>(tasks, 1, problem.device.processors))) {
    WorkspaceAllocator allocator;
    const Scratch measured(allocator, op, sizes);
    thread_bytes_ = allocator.bytes();
  }

  int64_t bytes() const { return threads_ * thread_bytes_; }
  std::string detail() const { return concat(kIsaName, ", chunks of ", kChunk); }

  /// Calls `body(task, scratch)` for each task.
  template <class Body>
  void run(const Params& params, std::byte* workspace, const Body& body) const {
    parallel_for(tasks_, threads_, [&](int64_t task, int thread) {
      [[maybe_unused]] const FlushDenormals flush;
      WorkspaceAllocator allocator(workspace + thread * thread_bytes_);
      Scratch scratch(allocator, params.op, params.sizes);
      body(task, scratch);
    });
  }

 private:
  int64_t tasks_;
  int threads_;
  int64_t thread_bytes_;
};

/// Zeros the rows of x, a [B,T,...] or [B,nT,...] tensor, for tokens from `begin` to `end` of one batch entry.
inline void clear_tokens(const Params& params, TensorView x, int64_t batch, int64_t begin, int64_t end) {
  if (!x || begin >= end) return;
  const int64_t rows_per_token = x.shape[1] / params.sizes.tokens;
  x.data = x.as<std::byte>() + host::offset_of(x, batch, begin * rows_per_token) * size_of(x.dtype);
  x.shape[0] = 1;
  x.shape[1] = (end - begin) * rows_per_token;
  host::fill(x, 0);
}

/// The same for the tokens before the first packed sequence and after the last.
inline void clear_padding(const Params& params, const TensorView& x) {
  const TensorView& offsets = params.in.cu_seqlens;
  if (!offsets) return;
  const auto offset = [&](int64_t n) {
    return std::clamp<int64_t>(host::index_at(offsets, n), 0, params.sizes.tokens);
  };
  clear_tokens(params, x, 0, 0, offset(0));
  clear_tokens(params, x, 0, offset(params.sizes.sequences), params.sizes.tokens);
}

/// A kernel for op O that calls `run_head(head, inputs, outputs, scratch)` for each value head of each sequence.
template <class O, class Scratch, class RunHead>
Launch launch_by_head(const Problem& problem, RunHead run_head) {
  const DeltaRule& op = problem.op<O>();
  const delta::Sizes sizes = delta::sizes_of(problem.inputs<O>());
  const Workers<Scratch> workers(problem, op, sizes, sizes.sequences * sizes.v_heads);
  const auto run = [op, workers, run_head](const Call& call) {
    const auto in = call.inputs<O>();
    const auto out = call.outputs<O>();
    const Params params(op, delta::shared_inputs(in));
    if constexpr (requires { out.o; }) clear_padding(params, out.o);
    workers.run(params, call.workspace(), [&](int64_t task, Scratch& scratch) {
      run_head(Head(params, task / params.sizes.v_heads, task % params.sizes.v_heads), in, out, scratch);
    });
  };
  return {.run = run, .workspace_bytes = workers.bytes(), .detail = workers.detail()};
}

Decision configure_forward(const Problem& problem);
Decision configure_backward(const Problem& problem);
Decision configure_summary(const Problem& problem);
Decision configure_summary_backward(const Problem& problem);

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
