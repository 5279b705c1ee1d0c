// The `reference` engine: each op as its definition reads, in float64. It says what is right.
#pragma once

#include "verglas/engine.h"

namespace verglas::reference {

Engine engine();

/// A kernel that takes every valid use of op O, and runs `compute(op, inputs, outputs)`.
template <OpDeclaration O, class Compute>
Kernel kernel_of(Compute compute) {
  const auto configure = [compute](const Problem& problem) -> Decision {
    return Launch{
        .run = [compute, op = problem.op<O>()](const Call& call) { compute(op, call.inputs<O>(), call.outputs<O>()); }};
  };
  return {.name = std::string(O::kName), .chain = {O::kName}, .configure = configure};
}

// Each op family appends its kernels.
void add_causal_conv1d(std::vector<Kernel>& kernels);
void add_b2b_causal_conv1d(std::vector<Kernel>& kernels);
void add_rms_norm(std::vector<Kernel>& kernels);
void add_mamba2(std::vector<Kernel>& kernels);
void add_matmul(std::vector<Kernel>& kernels);
void add_routing(std::vector<Kernel>& kernels);
void add_delta_rule(std::vector<Kernel>& kernels);

}  // namespace verglas::reference
