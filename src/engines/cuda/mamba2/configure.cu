#include "device/mamba2/kernels.cuh"
#include "engines/cuda/engine.h"
#include "engines/cuda/mamba2/kernels.cuh"

namespace verglas::cuda_engine {
namespace mamba2 {
namespace {

Decision configure_decode(const Problem& problem) {
  if (const auto refusal = refuse_large(problem)) return *refusal;
  if (!is_decode(problem))
    return refuse("a sequence may have more than ", kMostDecodeTokens, " tokens, or its states are saved");
  const gpu::PlannedDecodeCheck check(problem.nodes, mamba::sizes_of(problem.inputs<Mamba2>()).sequences);
  return Launch{.run = [op = problem.op<Mamba2>(), check](const Call& call) { decode(call, op, check.bind(call)); },
                .detail = "in float32",
                .checks_indices = check.is_complete()};
}

Decision configure(const Problem& problem) {
  if (const auto refusal = refuse_large(problem)) return *refusal;
  if (is_decode(problem)) return refuse("a decode call computes in float32");
  return configure_passes(problem,
                          {.scan = run_scan,
                           .differentiate = differentiate,
                           .column_parts = static_cast<int>(mamba::sizes_of(forward_inputs(problem)).column_tiles()),
                           .detail = concat("chunks of ", kTile)});
}

}  // namespace
}  // namespace mamba2

void add_mamba2_decode(std::vector<Kernel>& kernels) {
  kernels.push_back({"mamba2_decode", {Mamba2::kName}, mamba2::configure_decode});
}

void add_mamba2(std::vector<Kernel>& kernels) { gpu::mamba2::add_kernels(kernels, mamba2::configure); }

}  // namespace verglas::cuda_engine
