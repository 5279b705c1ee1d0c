// How the delta-rule kernels share their heads among threads.
#pragma once

#include "engines/cpu/delta_rule/chunk.h"
#include "engines/cpu/simd/kernels.h"
#include "engines/cpu/simd/workers.h"
#include "host/tokens.h"

namespace verglas::cpu::VERGLAS_ISA::delta_rule {

inline std::string detail() { return concat(kIsaName, ", chunks of ", kChunk); }

/// A kernel for op O that calls `run_head(head, inputs, outputs, scratch)` for each value head of each sequence.
template <class O, class Scratch, class RunHead>
Launch launch_by_head(const Problem& problem, RunHead run_head) {
  const DeltaRule& op = problem.op<O>();
  const delta::Sizes sizes = delta::sizes_of(problem.inputs<O>());
  const Workers<Scratch, DeltaRule, delta::Sizes> workers(problem.device, sizes.sequences * sizes.v_heads, op, sizes);
  const auto run = [op, workers, run_head](const Call& call) {
    const auto in = call.inputs<O>();
    const auto out = call.outputs<O>();
    const Params params(op, delta::shared_inputs(in));
    if constexpr (requires { out.o; }) host::clear_unused_tokens(out.o, in.cu_seqlens, params.sizes.tokens);
    workers.run(call.workspace(), [&](int64_t task, Scratch& scratch) {
      run_head(Head(params, task / params.sizes.v_heads, task % params.sizes.v_heads), in, out, scratch);
    });
  };
  return {.run = run, .workspace_bytes = workers.bytes(), .detail = detail()};
}

Decision configure_forward(const Problem& problem);
Decision configure_backward(const Problem& problem);
Decision configure_summary(const Problem& problem);
Decision configure_summary_backward(const Problem& problem);

}  // namespace verglas::cpu::VERGLAS_ISA::delta_rule
